"""Reading bodies, within the limits for each and for all of them together."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.requests import Request

from lookup_cli.protocol.errors import ApiError
from lookup_cli.server.limits import BODY_SECONDS, MAX_BODY_BYTES, MAX_HELD_BYTES, SMALL_BODY_BYTES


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


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(f"the body is past the limit of {MAX_BODY_BYTES:,} bytes", 413)
