"""Limits on the processor time of Python code that a request's own content drives."""

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar

from lookup_base.errors import InputError

MAX_SECONDS = 10.0
_deadline: ContextVar[float | None] = ContextVar("deadline", default=None)


class _TimeIsUp(BaseException):
    """Libraries catch Exception around the callbacks that raise this."""


@contextlib.contextmanager
def time_limit(work: str) -> Iterator[None]:
    """Raise "`work` is past the limit of ..." if `check_time` finds the block too slow."""
    with deadline(MAX_SECONDS, f"{work} is past the limit of {MAX_SECONDS:g} seconds"):
        yield


@contextlib.contextmanager
def deadline(seconds: float, message: str) -> Iterator[None]:
    """Raise an InputError with `message` if `check_time` is called in the block after `seconds`."""
    token = _deadline.set(time.thread_time() + seconds)
    try:
        yield
    except (_TimeIsUp, TimeoutError):
        raise InputError(message) from None
    finally:
        _deadline.reset(token)


def seconds_left() -> float | None:
    """Return None outside any `time_limit`."""
    end = _deadline.get()
    return None if end is None else max(0.0, end - time.thread_time())


def check_time() -> None:
    if seconds_left() == 0:
        raise _TimeIsUp
