"""OpenAI's two routes for answers: one JSON object at the end, or chunks as the events come."""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import AsyncGenerator

from starlette.types import Receive, Scope, Send

from lookup_cli.engine.generation import Generation
from lookup_cli.server.blocking import off_loop
from lookup_cli.server.bodies import Body, ChatBody, TextBody
from lookup_cli.server.choices import ChatChoice, Choice, Json, TextChoice
from lookup_cli.server.errors import ApiError, json_response
from lookup_cli.server.limits import UNREAD_SECONDS
from lookup_cli.server.requests import requests_of
from lookup_cli.server.service import Service
from lookup_cli.server.usage import progress_of, timings_of, usage_of

_QUIET_SECONDS = 10  # Then a comment is sent, or a proxy might give up during a long prompt.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Completion:
    """One HTTP request. `start` hands it to the engine, and calling it sends the response."""

    def __init__(self, service: Service, body: Body, ignored_fields: list[str]) -> None:
        self._service, self._body = service, body
        self._streams, self._is_chat = body.stream, isinstance(body, ChatBody)
        self._loop, self._has_events = asyncio.get_running_loop(), asyncio.Event()
        self._choices: list[Choice] = []
        kind = "chat.completion" + ".chunk" * self._streams if self._is_chat else "text_completion"
        self._head = {
            "id": f"{'chat' * self._is_chat}cmpl-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": service.name,
            **({"ignored_fields": ignored_fields} if ignored_fields else {}),
        }

    async def start(self) -> None:
        with self._service.places_for(self._body.num_choices) as places:
            self._choices = await off_loop(self._start_choices)
            places += [choice.generation for choice in self._choices]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.ensure_future(
            self._stream(send) if self._streams else self._send_whole(scope, receive, send)
        )
        leaving = asyncio.ensure_future(receive())  # After the body, only a disconnect comes.
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()
            for choice in self._choices:
                self._service.end(choice.generation, has_failed=choice.has_failed)

    def _start_choices(self) -> list[Choice]:
        service, loop, has_events = self._service, self._loop, self._has_events

        def notify() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(has_events.set)

        requests = requests_of(self._body, service.model, service.defaults)
        generations = service.start(requests, notify, streams=self._streams)
        return [self._choice(*numbered) for numbered in enumerate(generations)]

    def _choice(self, index: int, generation: Generation) -> Choice:
        body, tokenizer = self._body, self._service.model.tokenizer
        if not isinstance(body, TextBody):
            return ChatChoice(index, generation, tokenizer)
        prompt = body.prompt[index // body.n] if body.echo else ""
        echo = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
        return TextChoice(index, generation, tokenizer, echo)

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        def whole() -> Json:
            choices = [(c.read(streams=False) or {}) | c.caveats() for c in self._choices]
            return {**self._head, "choices": choices, **self._figures()}

        try:
            while not all(choice.generation.is_done for choice in self._choices):
                await self._wait_for_events()
            response = await off_loop(lambda: json_response(whole()))
        except Exception as error:
            response = ApiError.of(error).response()
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(text: str, *, goes_on: bool = True) -> None:
            message = {"type": "http.response.body", "body": text.encode(), "more_body": goes_on}
            async with asyncio.timeout(UNREAD_SECONDS):
                await send(message)

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async with contextlib.aclosing(self._chunks()) as chunks:
                async for chunk in chunks:
                    await write(f"data: {json.dumps(chunk)}\n\n" if chunk else ":\n\n")
        except TimeoutError:
            return  # The client has stopped reading, and its paused request would keep its place.
        except Exception as error:
            await write(f"data: {json.dumps(ApiError.of(error).as_json())}\n\n")
        await write("data: [DONE]\n\n", goes_on=False)

    async def _chunks(self) -> AsyncGenerator[Json | None, None]:
        """None stands for a long silence."""
        with_usage = self._body.stream_options.include_usage
        head = {**self._head, **({"usage": None} if with_usage else {})}
        opening = {"delta": {"role": "assistant", "content": ""}}
        for choice in self._choices if self._is_chat else ():
            yield {**head, "choices": [_empty(choice) | opening]}
        written = time.monotonic()
        while not all(choice.is_finished for choice in self._choices):
            await self._wait_for_events()
            for choice in self._choices:
                async for chunk in self._chunks_of(choice):
                    written = time.monotonic()
                    yield head | chunk
            if time.monotonic() - written >= _QUIET_SECONDS:
                written = time.monotonic()
                yield None
        if with_usage:
            yield {**head, "choices": [], **await off_loop(self._figures)}

    async def _chunks_of(self, choice: Choice) -> AsyncGenerator[Json, None]:
        said, progress = choice.read(streams=True), choice.progress
        if progress and self._body.return_progress:
            choice.progress = None
            nothing: Json = {"delta": {}} if self._is_chat else {"text": ""}
            yield {"choices": [_empty(choice) | nothing], "prompt_progress": progress_of(progress)}
        if said and not choice.is_finished:
            yield {"choices": [said]}
        elif said:
            if said.get("delta"):  # Some clients stop reading at a chunk that has a finish_reason.
                yield {"choices": [said | {"finish_reason": None}]}
                said |= {"delta": {}, "logprobs": None}
            said |= await off_loop(choice.caveats) if choice.answer.structure else {}
            yield {"choices": [said], "timings": timings_of(choice.answer)}

    async def _wait_for_events(self) -> None:
        """Return when the engine has sent something, or when the stream has been quiet for long."""
        timer = self._loop.call_later(_QUIET_SECONDS, self._has_events.set)
        try:
            await self._has_events.wait()
        finally:
            timer.cancel()
        self._has_events.clear()

    def _figures(self) -> Json:
        usage = usage_of(self._choices, self._body.n, self._service.model.tokenizer)
        return {"usage": usage, "timings": timings_of(self._choices[0].answer)}


def _empty(choice: Choice) -> Json:
    return {"index": choice.index, "logprobs": None, "finish_reason": None}
