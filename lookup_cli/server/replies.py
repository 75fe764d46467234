"""The response to an order: one JSON object at the end, or events as the answers come."""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import AsyncGenerator

from starlette.types import Receive, Scope, Send

from lookup_cli.server.bodies import ChatBody
from lookup_cli.server.choices import Choice, Json
from lookup_cli.server.errors import ApiError, json_response
from lookup_cli.server.orders import Order
from lookup_cli.server.service import Service
from lookup_cli.server.usage import timings_of, usage_of

_QUIET_SECONDS = 10  # Then a comment is sent, or a proxy might give up during a long prompt.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Reply:
    def __init__(
        self, service: Service, order: Order, choices: list[Choice], ignored: list[str]
    ) -> None:
        self._service, self._order, self._choices = service, order, choices
        self._streams, self._is_chat = order.body.stream, isinstance(order.body, ChatBody)
        kind = "chat.completion" + ".chunk" * self._streams if self._is_chat else "text_completion"
        self._head = {
            "id": f"{'chat' * self._is_chat}cmpl-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": service.name,
            **({"ignored_fields": ignored} if ignored else {}),
        }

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
            self._service.end(self._choices)

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        def whole() -> Json:
            choices = [(c.read(streams=False) or {}) | c.caveats() for c in self._choices]
            return {**self._head, "choices": choices, **self._figures()}

        try:
            async with contextlib.aclosing(self._news()) as news:
                async for _ in news:
                    if all(choice.sequence.is_done for choice in self._choices):
                        break
            response = await asyncio.to_thread(lambda: json_response(whole()))
        except Exception as error:
            response = ApiError.of(error).response()
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(text: str, *, goes_on: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": goes_on})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async with contextlib.aclosing(self._chunks()) as chunks:
                async for chunk in chunks:
                    await write(f"data: {json.dumps(chunk)}\n\n" if chunk else ":\n\n")
        except Exception as error:
            await write(f"data: {json.dumps(ApiError.of(error).as_json())}\n\n")
        await write("data: [DONE]\n\n", goes_on=False)

    async def _chunks(self) -> AsyncGenerator[Json | None, None]:
        """None stands for a long silence."""
        with_usage = self._order.body.stream_options.include_usage
        head = {**self._head, **({"usage": None} if with_usage else {})}
        opening = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        for choice in self._choices if self._is_chat else ():
            yield {**head, "choices": [{"index": choice.index, "logprobs": None, **opening}]}
        async with contextlib.aclosing(self._news()) as news:
            async for is_silent in news:
                if is_silent:
                    yield None
                for choice in self._choices:
                    if choice.has_news and (said := choice.read(streams=True)):
                        async for chunk in self._chunks_of(choice, said):
                            yield head | chunk
                if all(choice.is_read for choice in self._choices):
                    break
        if with_usage:
            yield {**head, "choices": [], **await asyncio.to_thread(self._figures)}

    async def _chunks_of(self, choice: Choice, said: Json) -> AsyncGenerator[Json, None]:
        if not choice.is_read:
            yield {"choices": [said]}
            return
        if said.get("delta"):  # Some clients stop reading at a chunk that has a finish_reason.
            yield {"choices": [said | {"finish_reason": None}]}
            said |= {"delta": {}, "logprobs": None}
        said |= await asyncio.to_thread(choice.caveats) if choice.answer.structure else {}
        yield {"choices": [said], "timings": timings_of(choice.answer)}

    async def _news(self) -> AsyncGenerator[bool, None]:
        """Yield whenever there may be something to read, and say if it is only time that passed."""
        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def watch() -> None:
            if any(c.has_news if self._streams else c.sequence.is_done for c in self._choices):
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(woken.set)

        with self._service.pump.watched_by(watch):
            yield False
            while True:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(woken.wait(), _QUIET_SECONDS)
                is_silent = not woken.is_set()
                woken.clear()
                yield is_silent

    def _figures(self) -> Json:
        usage = usage_of(self._order, self._choices, self._service.model.tokenizer)
        return {"usage": usage, "timings": timings_of(self._choices[0].answer)}
