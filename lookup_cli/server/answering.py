"""Sending the response to a request for answers, in any API: whole at the end, or as a stream."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from cache_formats.support.errors import InputError
from lookup_cli.protocol.errors import ApiError
from lookup_cli.protocol.reply import Frame, Reply
from lookup_cli.server.http import (
    error_response,
    json_response,
    off_loop,
    release_frames,
    while_connected,
)
from lookup_cli.server.listening import UNREAD_SECONDS
from lookup_cli.server.service import Service

_QUIET_SECONDS = 10  # Then something is sent, or a client might give up during a long prompt.
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class Answering:
    """One HTTP request. `start` hands it to the engine, and calling it sends the response."""

    def __init__(self, service: Service, reply: Reply) -> None:
        self._service, self._reply = service, reply
        self._loop, self._has_events = asyncio.get_running_loop(), asyncio.Event()

    async def start(self) -> ASGIApp:
        """Return what sends the response."""
        reply = self._reply
        with self._service.places_for(reply.body.num_choices) as places:
            try:
                await off_loop(self._start_generations)
            except InputError as error:
                if not (
                    reply.body.stream and (events := reply.streamed_refusal(ApiError.of(error)))
                ):
                    raise
                release_frames(error)
                return Response(events, media_type="text/event-stream")
            places += reply.generations
        return self

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        streams = self._reply.body.stream
        try:
            with contextlib.suppress(ClientDisconnect):
                sending = self._stream(send) if streams else self._send_whole(scope, receive, send)
                await while_connected(receive, sending)
        finally:
            for generation in self._reply.generations:
                self._service.end(generation)

    def _start_generations(self) -> None:
        reply, loop, has_events = self._reply, self._loop, self._has_events

        def notify() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(has_events.set)

        requests = reply.requests()
        self._service.warn_of_hosted(reply.body.ignored)
        reply.begin(self._service.start(requests, notify, streams=reply.body.stream))

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            while not all(generation.is_done for generation in self._reply.generations):
                await self._wait_for_events()
            response = await off_loop(lambda: json_response(self._reply.whole()))
        except Exception as error:
            response = error_response(ApiError.of(error), scope["path"])
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(text: str, *, goes_on: bool = True) -> None:
            message = {"type": "http.response.body", "body": text.encode(), "more_body": goes_on}
            async with asyncio.timeout(UNREAD_SECONDS):
                await send(message)

        headers = [(b"content-type", self._reply.STREAM_TYPE.encode()), *_STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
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
