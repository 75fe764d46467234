"""Matching a schema's regular expressions in bounded time."""

import functools
import math
import re

import re2
import regex

from lookup_base.errors import InputError
from lookup_base.time_limits import check_time, seconds_left

MAX_UNROLLED = 1_000_000
_OPTIONS = re2.Options()
_OPTIONS.log_errors = False  # They would quote the request on stderr.


def pattern_matches(pattern: str, text: str) -> bool:
    """RE2 takes linear time. What it lacks, such as look-ahead, gets the time that is left."""
    check_time()
    if linear := _linear(pattern):
        return linear.search(text.encode(errors="replace")) is not None
    # `regex` writes repetitions out while it compiles, which no timeout covers.
    if _unrolled_length(pattern) > MAX_UNROLLED:
        raise InputError(f"a pattern is past the limit of {MAX_UNROLLED:,} characters, unrolled")
    return regex.search(pattern, text, timeout=seconds_left(), concurrent=True) is not None


def _unrolled_length(pattern: str) -> int:
    """Return an upper bound. Only the counts of groups can multiply each other."""
    found = re.findall(r"(\)?)\s*\{\s*(\d{1,12})", pattern)
    of_groups = [max(1, int(count)) for bracket, count in found if bracket]
    return (len(pattern) + sum(int(count) for _, count in found)) * math.prod(of_groups)


@functools.lru_cache(32)
def _linear(pattern: str) -> "re2._Regexp | None":
    try:
        return re2.compile(pattern.encode(errors="replace"), _OPTIONS)
    except re2.error:
        return None
