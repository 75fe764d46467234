"""Serving until a signal comes or the engine dies, and saving what is learned."""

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

from cache_formats.support.errors import InputError
from lookup_cli.base.threads import switch_promptly, uninterrupted
from lookup_cli.kv.disk import flush_all
from lookup_cli.protocol.errors import ApiError, describe_fault
from lookup_cli.server.connections import Connection, report_loop_error
from lookup_cli.server.guard import Access
from lookup_cli.server.routes import make_app
from lookup_cli.server.service import PROGRESS_SECONDS, Service

# After a signal, answers under way get the first of these, and the process ends by the second,
# within the ten seconds that `docker stop` allows.
_GRACE_SECONDS, _EXIT_SECONDS = 3, 9
_TICKS_A_SECOND = 10  # Of uvicorn.
_FLUSH_SECONDS = 3  # For the prompt cache.
_OBJECTS_BETWEEN_COLLECTIONS = 1000
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_log = logging.getLogger("lookup")


def serve(
    service: Service,
    listener: socket.socket,
    access: Access,
    save_seconds: float,
    on_ready: Callable[[], None],
) -> int:
    """Return the exit status. A step or a request's preparation may still be running by then."""
    for name in ("lookup.request", "uvicorn"):  # These logs may quote a request.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    switch_promptly()  # A thread may parse a large request beside the steps.
    config = uvicorn.Config(
        make_app(service, access),
        log_config=None,
        access_log=False,
        lifespan="off",
        http=Connection,
        ws="none",
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=75,  # Longer than clients keep a connection, so that none is cut in use.
        timeout_graceful_shutdown=_GRACE_SECONDS + 1,
    )
    config.load()
    config.ssl = access.tls
    _free_promptly()
    saver = _Saver(service, save_seconds)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            on_ready()
            _Server(config, service, saver).run([listener])
    finally:
        with uninterrupted():
            has_saved = saver.save("What was learned since the last save is lost.")
            flush_all(_FLUSH_SECONDS)
    return 0 if has_saved and service.model.core.is_healthy else 1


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


class _Saver:
    """Saves on a thread of its own, which no failed save ends."""

    def __init__(self, service: Service, seconds: float) -> None:
        self._session, self._seconds = service.session, seconds
        self.is_due = threading.Event()
        threading.Thread(target=self._run, name="saver", daemon=True).start()

    def save(self, consequence: str) -> bool:
        try:
            self._session.save()
        except Exception as error:
            cause = (
                error
                if isinstance(error, InputError)
                else f"Saving failed: {describe_fault(error)}"
            )
            _log.error(f"{cause}. {consequence}")
            return False
        return True

    def _run(self) -> None:
        while True:
            self.is_due.wait(self._seconds)
            self.is_due.clear()
            if self._session.has_unsaved:
                self.save("It will be tried again.")


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service, saver: _Saver) -> None:
        super().__init__(config)
        self._service, self._core, self._saver = service, service.model.core, saver

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_exception_handler(report_loop_error)
        await super().startup(sockets)

    async def on_tick(self, counter: int) -> bool:
        """Return whether to exit. A dead engine ends the process, for a supervisor to restart."""
        if counter % (_TICKS_A_SECOND * PROGRESS_SECONDS) == 0:
            self._service.log_progress()
        if error := self._core.fatal_error:
            cause = error if isinstance(error, InputError) else describe_fault(error)
            _log.error(f"The engine has stopped, so the server exits: {cause}.")
        return bool(error) or await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = threading.Timer(_EXIT_SECONDS, _give_up)
        deadline.daemon = True
        deadline.start()
        self._saver.is_due.set()  # This save has all the time left, and the last one little to add.
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._fail_requests)
        await super().shutdown(sockets)

    def _fail_requests(self) -> None:
        """This repeats, since a request that was being prepared reaches the engine later."""
        self._core.fail_all(ApiError("the server is shutting down", 503))
        asyncio.get_running_loop().call_later(0.1, self._fail_requests)


def _give_up() -> None:
    _log.error(f"Saving took over {_EXIT_SECONDS} seconds, so -lcd stays as it was last saved.")
    os._exit(1)
