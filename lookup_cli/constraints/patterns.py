"""Matching a schema's regular expressions in bounded time."""

import functools

import re2
import regex

from lookup_base.time_limits import check_time, seconds_left

_OPTIONS = re2.Options()
_OPTIONS.log_errors = False  # They would quote the request on stderr.


def pattern_matches(pattern: str, text: str) -> bool:
    """RE2 takes linear time. What it lacks, such as look-ahead, gets the time that is left."""
    check_time()
    if linear := _linear(pattern):
        return linear.search(text.encode(errors="replace")) is not None
    return regex.search(pattern, text, timeout=seconds_left(), concurrent=True) is not None


@functools.lru_cache(32)
def _linear(pattern: str) -> "re2._Regexp | None":
    try:
        return re2.compile(pattern.encode(errors="replace"), _OPTIONS)
    except re2.error:
        return None
