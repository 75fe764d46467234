"""Passing one request to a model's process, and its response back as it comes."""

import asyncio
import contextlib
import json

import h11
from starlette.requests import Request
from starlette.types import Send

from lookup_cli.protocol.errors import MESSAGES_PATH, OLLAMA_PATH, ApiError
from lookup_cli.server.listening import UNREAD_SECONDS
from lookup_cli.server.router.worker import Streams

_CREDENTIALS = (b"authorization", b"x-api-key")  # They tell one client's text from another's.
_OF_THE_CONNECTION = (b"connection", b"date", b"transfer-encoding")
_READ_BYTES = 1 << 16


class Relay:
    def __init__(self, name: str, streams: Streams, request: Request) -> None:
        self._name, (self._reader, self._writer), self._scope = name, streams, request.scope
        self._http = h11.Connection(h11.CLIENT)

    async def ask(self, content: bytearray) -> None:
        scope = self._scope
        headers = [(b"host", b"localhost"), (b"content-length", b"%d" % len(content))]
        headers += [header for header in scope["headers"] if header[0] in _CREDENTIALS]
        head = h11.Request(method=scope["method"], target=scope["path"], headers=headers)
        events = head, h11.Data(bytes(content)), h11.EndOfMessage()
        self._writer.writelines(self._http.send(event) or b"" for event in events)
        try:
            await self._writer.drain()
        except ConnectionError:
            raise self._failure() from None

    async def respond(self, send: Send) -> None:
        """A failure before the response has begun is raised, and a later one ends the stream."""
        head = await self._next()
        assert isinstance(head, h11.Response)
        headers = [header for header in head.headers if header[0] not in _OF_THE_CONNECTION]
        start = {"type": "http.response.start", "status": head.status_code, "headers": headers}
        if b"content-length" in dict(headers):
            parts = []
            while isinstance(event := await self._next(), h11.Data):
                parts.append(event.data)
            await send(start)
            return await send({"type": "http.response.body", "body": b"".join(parts)})
        await send(start)
        # A client that has stopped reading would keep the model loaded.
        with contextlib.suppress(TimeoutError):
            await self._stream(send)
        return None

    async def _stream(self, send: Send) -> None:
        async def write(data: bytes, *, goes_on: bool) -> None:
            async with asyncio.timeout(UNREAD_SECONDS):
                await send({"type": "http.response.body", "body": data, "more_body": goes_on})

        sent, last = b"\n", b""
        try:
            while isinstance(event := await self._next(), h11.Data):
                await write(sent := bytes(event.data), goes_on=True)
        except ApiError as error:
            last = b"\n\n" * (not sent.endswith(b"\n")) + _ending(error, self._scope["path"])
        await write(last, goes_on=False)

    async def _next(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(await self._reader.read(_READ_BYTES))
        except (ConnectionError, h11.RemoteProtocolError):
            raise self._failure() from None
        return event

    def _failure(self) -> ApiError:
        return ApiError(f"the process of {self._name} has ended; the next request starts it", 502)


def _ending(error: ApiError, path: str) -> bytes:
    """Return the error as the last event of a stream in the API of `path`."""
    data = error.as_json(path)
    if path.startswith(OLLAMA_PATH):
        return f"{json.dumps(data)}\n".encode()
    if path.endswith("/responses"):
        data |= {"type": "error", "code": "server_error", "message": str(error), "param": None}
    name = "event: error\n" * path.endswith((MESSAGES_PATH, "/responses"))
    return f"{name}data: {json.dumps(data)}\n\n".encode()
