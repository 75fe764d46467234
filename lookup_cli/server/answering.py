"""Sending the response to a request for answers, in any API: whole at the end, or as a stream."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

from starlette.types import Receive, Scope, Send

from lookup_cli.constraints.validation import why_invalid
from lookup_cli.engine.answer import Answer
from lookup_cli.engine.generation import Generation
from lookup_cli.engine.request import Request
from lookup_cli.server.blocking import off_loop
from lookup_cli.server.bodies import Body
from lookup_cli.server.errors import ApiError, json_response
from lookup_cli.server.limits import UNREAD_SECONDS
from lookup_cli.server.service import Service

Json = dict[str, Any]
# One server-sent event. A function stands for one that is slow to make, as by validating a schema.
Frame = str | Callable[[], str]

_QUIET_SECONDS = 10  # Then something is sent, or a client might give up during a long prompt.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def frame(data: Json, *, is_named: bool = False) -> str:
    name = f"event: {data['type']}\n" if is_named else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def caveats_of(answer: Answer, limit: str, stops: str) -> Json:
    """Return why an answer is invalid, with the API's names for what can cut it. This is slow."""
    names, structure = {"length": limit, "stop": stops}, answer.structure
    cause = structure and why_invalid(structure, answer.parts, answer.stop_reason, names)
    return {"invalid": cause} if cause else {}


class Reply:
    """One API's side of one request: it maps the body to requests, and their events back."""

    def __init__(self, service: Service, body: Body, ignored_fields: list[str]) -> None:
        self.service, self.body, self.ignored_fields = service, body, ignored_fields
        self.generations: list[Generation] = []

    def requests(self) -> list[Request]:
        """Return them tokenized. This runs off the event loop, as do `begin` and `whole`."""
        raise NotImplementedError

    def begin(self) -> None:
        """`generations` has been set."""

    def whole(self) -> object:
        raise NotImplementedError

    def opening(self) -> Iterator[Frame]:
        return iter(())

    def news(self) -> Iterator[Frame]:
        """Yield what has come since the last call. A failure is raised."""
        raise NotImplementedError

    def closing(self) -> Iterator[Frame]:
        return iter(())

    def keep_alive(self) -> str:
        return ":\n\n"

    def failure(self, error: ApiError) -> str:
        raise NotImplementedError

    @property
    def caveats(self) -> Json:
        return {"ignored_fields": self.ignored_fields} if self.ignored_fields else {}


class Answering:
    """One HTTP request. `start` hands it to the engine, and calling it sends the response."""

    def __init__(self, reply: Reply) -> None:
        self._reply, self._service = reply, reply.service
        self._loop, self._has_events = asyncio.get_running_loop(), asyncio.Event()

    async def start(self) -> None:
        with self._service.places_for(self._reply.body.num_choices) as places:
            await off_loop(self._start_generations)
            places += self._reply.generations

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.ensure_future(
            self._stream(send)
            if self._reply.body.stream
            else self._send_whole(scope, receive, send)
        )
        leaving = asyncio.ensure_future(receive())  # After the body, only a disconnect comes.
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()
            for generation in self._reply.generations:
                self._service.end(generation)

    def _start_generations(self) -> None:
        reply, loop, has_events = self._reply, self._loop, self._has_events

        def notify() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(has_events.set)

        reply.generations = self._service.start(reply.requests(), notify, streams=reply.body.stream)
        reply.begin()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            while not all(generation.is_done for generation in self._reply.generations):
                await self._wait_for_events()
            response = await off_loop(lambda: json_response(self._reply.whole()))
        except Exception as error:
            response = ApiError.of(error).response(scope["path"])
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(text: str, *, goes_on: bool = True) -> None:
            message = {"type": "http.response.body", "body": text.encode(), "more_body": goes_on}
            async with asyncio.timeout(UNREAD_SECONDS):
                await send(message)

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        last = ""
        try:
            async with contextlib.aclosing(self._frames()) as frames:
                async for found in frames:
                    await write(found if isinstance(found, str) else await off_loop(found))
        except TimeoutError:
            return  # The client has stopped reading, and its paused request would keep its place.
        except Exception as error:
            last = self._reply.failure(ApiError.of(error))
        await write(last, goes_on=False)

    async def _frames(self) -> AsyncGenerator[Frame, None]:
        reply = self._reply
        for found in reply.opening():
            yield found
        written = time.monotonic()
        while not all(generation.answer.stop_reason for generation in reply.generations):
            await self._wait_for_events()
            for found in reply.news():
                written = time.monotonic()
                yield found
            if time.monotonic() - written >= _QUIET_SECONDS:
                written = time.monotonic()
                yield reply.keep_alive()
        for found in reply.closing():
            yield found

    async def _wait_for_events(self) -> None:
        """Return when the engine has sent something, or when the stream has been quiet for long."""
        timer = self._loop.call_later(_QUIET_SECONDS, self._has_events.set)
        try:
            await self._has_events.wait()
        finally:
            timer.cancel()
        self._has_events.clear()
