"""Signals that end a run, and holding them off while a file is saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import NoReturn

_ENDING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Terminated(KeyboardInterrupt):
    """Unwinds like Ctrl-C, so that caches are saved, but ends a chat too."""


def unwind_on_termination() -> None:
    def terminate(*_: object) -> NoReturn:
        raise Terminated

    for number in _ENDING:
        if signal.getsignal(number) == signal.SIG_DFL:  # `nohup` has its way.
            signal.signal(number, terminate)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver signals after the block. Cut short, a save would be lost or made twice."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    ours = [number for number in (signal.SIGINT, *_ENDING) if callable(signal.getsignal(number))]
    handlers = {
        number: signal.signal(number, lambda got, _: received.append(got)) for number in ours
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[-1])
