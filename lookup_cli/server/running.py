"""Serving until a signal comes, and saving what is learned."""

import asyncio
import contextlib
import logging
import socket
import sys
import threading
from collections.abc import Callable, Iterator

import uvicorn

from lookup_base.errors import InputError
from lookup_base.signals import uninterrupted
from lookup_cli.engine.session import Session
from lookup_cli.server.guard import Access
from lookup_cli.server.routes import make_app
from lookup_cli.server.service import Service

_GRACE_SECONDS = 3  # For answers under way, within the ten that `docker stop` allows.
# A step takes Python's lock back after each call into llama.cpp, and waits so long for it each
# time while another thread reads a large request.
_SWITCH_SECONDS = 0.0002


def serve(
    service: Service,
    listener: socket.socket,
    access: Access,
    save_seconds: float,
    on_ready: Callable[[], None],
) -> None:
    # These may quote a request.
    for name in ("lookup.request", "uvicorn"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    sys.setswitchinterval(_SWITCH_SECONDS)
    config = uvicorn.Config(
        make_app(service, access),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=75,  # Longer than clients keep a connection, so that none is cut in use.
        timeout_graceful_shutdown=2 * _GRACE_SECONDS,
    )
    try:
        with _saving(service.session, save_seconds), contextlib.suppress(KeyboardInterrupt):
            on_ready()
            _Server(config, service.pump.refuse_all).run([listener])
    finally:
        with uninterrupted():
            service.pump.close()
            service.session.save()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, after_grace: Callable[[], None]) -> None:
        super().__init__(config)
        self._after_grace = after_grace

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._after_grace)
        await super().shutdown(sockets)


@contextlib.contextmanager
def _saving(session: Session, seconds: float) -> Iterator[None]:
    has_ended = threading.Event()

    def save_now_and_then() -> None:
        while not has_ended.wait(seconds):
            try:
                if session.has_unsaved:
                    session.save()
            except InputError as error:
                logging.getLogger("lookup").warning(f"{error}. It will be tried again.")

    threading.Thread(target=save_now_and_then, name="saving", daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
