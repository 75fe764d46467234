"""Serving until a signal comes, or what stands behind the routes fails."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import os
import socket
import threading
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from lookup_cli.base.threads import switch_promptly, uninterrupted
from lookup_cli.server.connections import Connection, report_loop_error
from lookup_cli.server.guard import Access
from lookup_cli.server.inlet import Inlet
from lookup_cli.server.listening import STOP_SECONDS

GRACE_SECONDS = 3  # For answers under way, after a signal.
_EXIT_SECONDS = STOP_SECONDS - 1
_OBJECTS_BETWEEN_COLLECTIONS = 1000
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_log = logging.getLogger("lookup")


class Lifecycle:
    """What stands behind the routes, as the server drives it. The calls come in this order."""

    async def start(self) -> bool:
        """Return whether the server is ready. Requests may come before that."""
        return True

    def tick(self) -> bool:
        """This is called ten times a second. Return whether the server must exit."""
        return False

    def begin_to_stop(self) -> None:
        """Requests under way still have a few seconds."""

    async def stop(self) -> None:
        """All connections are closed."""

    def close(self) -> int:
        """Return the exit status. This runs however the server ends, and is not interrupted."""
        return 0


def serve(
    app: ASGIApp,
    lifecycle: Lifecycle,
    source: socket.socket | Inlet,
    access: Access,
    on_ready: Callable[[], None],
) -> int:
    """Return the exit status. A step or a request's preparation may still be running by then."""
    for name in ("lookup.request", "uvicorn"):  # These logs may quote a request.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    switch_promptly()  # A thread may parse a large request beside the steps.
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        http=Connection,
        ws="none",
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=75,  # Longer than clients keep a connection, so that none is cut in use.
        timeout_graceful_shutdown=GRACE_SECONDS + 1,
    )
    config.load()
    config.ssl = access.tls
    _free_promptly()
    inlet, listeners = (source, []) if isinstance(source, Inlet) else (None, [source])
    try:
        with contextlib.suppress(KeyboardInterrupt):
            _Server(config, lifecycle, inlet, on_ready).run(listeners)
    finally:
        with uninterrupted():
            status = lifecycle.close()
    return status


def _free_promptly() -> None:
    """One object in a cycle may hold megabytes of a request. With the program's own objects set
    aside, collecting is cheap enough to be frequent.
    """
    gc.freeze()
    gc.collect()  # The count of old objects, which holds full collections back, starts anew.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # Having seen large bodies, glibc would keep up to 64 MB of freed memory for each thread's heap.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_TRIM_THRESHOLD, 16 << 20)


class _Server(uvicorn.Server):
    def __init__(
        self,
        config: uvicorn.Config,
        lifecycle: Lifecycle,
        inlet: Inlet | None,
        on_ready: Callable[[], None],
    ) -> None:
        super().__init__(config)
        self._lifecycle, self._inlet, self._on_ready = lifecycle, inlet, on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_exception_handler(report_loop_error)
        await super().startup(sockets)
        if self._inlet:
            self._inlet.open(lambda: Connection(self.config, self.server_state, {}))
        self._starting = asyncio.ensure_future(self._start())

    async def _start(self) -> None:
        if await self._lifecycle.start():
            self._on_ready()

    async def on_tick(self, counter: int) -> bool:
        return self._lifecycle.tick() or await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = max(1, self._inlet.charge.stop_seconds - 1) if self._inlet else _EXIT_SECONDS
        deadline = threading.Timer(seconds, _give_up, [seconds])
        deadline.daemon = True
        deadline.start()
        self._starting.cancel()
        self._lifecycle.begin_to_stop()
        await super().shutdown(sockets)
        await self._lifecycle.stop()


def _give_up(seconds: float) -> None:
    _log.error(f"Saving took over {seconds} seconds, so -lcd stays as it was last saved.")
    os._exit(1)
