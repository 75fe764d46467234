"""Limits on what a user's input may take: processor time, nesting, and bytes."""

import contextlib
import re
import time
from collections.abc import Iterator
from contextvars import ContextVar

from cache_formats.support.errors import InputError, UsageError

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


def nesting(value: object) -> int:
    """Count the levels, without recursion: 1 gives 0, and {"a": [1]} gives 2."""
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [c for item in level for c in (item.values() if isinstance(item, dict) else item)]
    return depth


MIN_SIZE = 1 << 20


def parse_size(flag: str, given: str | int) -> int:
    """Read "512M", "1.5G", "2GiB" or a number of bytes."""
    size = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt]?)(?:i?b)?", str(given).strip().lower())
    if not size:
        raise UsageError(f"{flag}: {given!r} is not a size such as 512M or 2G")
    in_bytes = int(float(size[1]) * 1024 ** " kmgt".index(size[2] or " "))
    if in_bytes < MIN_SIZE:
        raise UsageError(f"{flag}: {given} is below the minimum of 1M")
    return in_bytes
