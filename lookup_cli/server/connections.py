"""Connections that have no request under way: their deadline, and room for new ones."""

import asyncio
import errno
import functools
import logging
import resource
from typing import Any, ClassVar

from uvicorn.protocols.http.h11_impl import H11Protocol

from cache_formats.support.errors import one_line
from lookup_cli.server.listening import HEADER_SECONDS

_log = logging.getLogger("lookup")


class Connection(H11Protocol):
    """uvicorn itself would wait for a request's headers for ever."""

    _idle: ClassVar[dict["Connection", None]] = {}  # The longest idle is first.
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_headers()
        # The other half of the descriptors is for files, and for a burst of new connections.
        if len(self.connections) > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2 > 0:
            _warn_of_descriptors()
            if (oldest := next(iter(self._idle))) is not self:
                oldest._close()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._await_headers()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not self._is_answering and self in self.connections:
            self._idle[self] = None

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _await_headers(self) -> None:
        if self._is_answering:
            self._stop_waiting()
            if self.cycle.more_body:  # One whose body has stalled can make room too.
                self._idle[self] = None
        elif self._deadline is None:
            self._idle[self] = None
            self._deadline = self.loop.call_later(HEADER_SECONDS, self._close)

    def _stop_waiting(self) -> None:
        self._idle.pop(self, None)
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _close(self) -> None:
        self._stop_waiting()
        self.transport.close()


def report_loop_error(_loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """asyncio would log a traceback for each connection that it cannot accept."""
    error = context.get("exception")
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        _warn_of_descriptors()
    else:
        _log.error(f"{one_line(Exception(context['message']))}: {type(error).__name__}.")


@functools.cache
def _warn_of_descriptors() -> None:
    _log.warning("Connections are near the limit of `ulimit -n`, so idle ones are closed early.")
