"""Freeing models and contexts: when their owners go, and at the latest when the program ends.

ggml's Metal backend aborts at exit if a buffer is still allocated. But a daemon thread may be using
a model at that time, and freeing it then would crash.
"""

import atexit
import contextlib
import os
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from threading import Event
from typing import TypeVar

from cache_formats.support.errors import EngineError
from lookup_cli.base.threads import in_thread

Result = TypeVar("Result")

_PATIENCE_SECONDS = 10
_unfreed: dict[object, Callable[[], object]] = {}  # In the order in which they were made.
_users: list[None] = []  # Appending and popping are atomic, so no finalizer can meet a held lock.
has_ended = Event()


def free_with(owner: object, free: Callable[..., object], *arguments: object) -> None:
    """What is made later is freed earlier at the end, so a context goes before its model."""
    _unfreed[key := object()] = partial(free, *arguments)
    weakref.finalize(owner, _free, key).atexit = False


def _free(key: object) -> None:
    if free := _unfreed.pop(key, None):
        free()


@contextlib.contextmanager
def using_models() -> Iterator[None]:
    """Put this around a call into a model from any thread but the step thread."""
    _users.append(None)
    try:
        if has_ended.is_set():
            raise EngineError("lookup", "the program is ending")
        yield
    finally:
        _users.pop()


def in_model_thread(function: Callable[[], Result]) -> Result:
    """As `in_thread`, for a call that uses a model and may outlast its caller."""
    return in_thread(using_models()(function))


@atexit.register
def _free_all() -> None:
    """The engine is imported later, so its own handler has ended the steps by now."""
    has_ended.set()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _unfreed and _users and time.monotonic() < deadline:
        time.sleep(0.01)
    for key in [] if _users else reversed(list(_unfreed)):
        _free(key)


os.register_at_fork(after_in_child=_unfreed.clear)  # A GPU's buffers stay the parent's.
