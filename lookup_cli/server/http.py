"""Reading bodies within their limits, sending JSON and errors, and keeping the event loop free."""

import asyncio
import contextlib
import json
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive

from lookup_cli.base.json_text import parse_json
from lookup_cli.base.threads import start_thread
from lookup_cli.protocol.errors import ApiError
from lookup_cli.server.listening import (
    BODY_SECONDS,
    MAX_BODY_BYTES,
    MAX_BODY_VALUES,
    MAX_HELD_BYTES,
    SMALL_BODY_BYTES,
)

Result = TypeVar("Result")


async def off_loop(function: Callable[[], Result]) -> Result:
    """Run `function` on a thread of its own.

    In a pool, a few slow requests would make all others wait, and the pool would delay the exit.
    """
    return await asyncio.wrap_future(start_thread(function))


async def while_connected(receive: Receive, work: Awaitable[Result]) -> Result:
    """Cancel `work` if the client leaves. After a request's body, only a disconnect comes."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


class Receiver:
    def __init__(self) -> None:
        self._num_held = 0

    @contextlib.asynccontextmanager
    async def body_of(self, request: Request) -> AsyncIterator[bytearray]:
        """Its bytes count as held until the block ends."""
        _check_size(int(request.headers.get("content-length", 0)))
        content, size = bytearray(), 0
        try:
            try:
                async with asyncio.timeout(BODY_SECONDS):
                    async for part in request.stream():
                        content += part
                        size, self._num_held = len(content), self._num_held + len(part)
                        _check_size(size)
                        if size > SMALL_BODY_BYTES and self._num_held > MAX_HELD_BYTES:
                            cause = "too many large bodies are being read at once"
                            raise ApiError(cause, 429, code="queue_full")
            except TimeoutError:
                raise ApiError(f"the body took over {BODY_SECONDS} seconds to come", 408) from None
            yield content
        finally:
            self._num_held -= size
            content.clear()


def parsed(content: bytearray) -> Any:
    # No other thread runs while JSON is parsed, and each value takes about 100 bytes.
    if sum(map(content.count, b",[{")) > MAX_BODY_VALUES:
        raise ApiError(f"the body is past the limit of {MAX_BODY_VALUES:,} commas and brackets")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ApiError("the body is not UTF-8") from None
    return parse_json(text, "the body")


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(f"the body is past the limit of {MAX_BODY_BYTES:,} bytes", 413)


_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """The JSON is in ASCII, since a request's text may hold what UTF-8 cannot."""
    return Response(json.dumps(value), status, headers, "application/json")


def error_response(error: ApiError, path: str = "") -> Response:
    return json_response(error.as_json(path), error.status, _HEADERS.get(error.status))


def release_frames(error: BaseException | None) -> None:
    """An error's frames hold the request, and often the error too, in a cycle."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__, error = None, error.__context__
