"""Text to copy from, with chains that link each position to earlier ones with the same suffix."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cache_formats.hashing import extend_hash, place_of
from cache_formats.tables import BREAK, Tokens
from lookup_base.jit import inline, kernel, subroutine
from lookup_cli.drafting.growing import with_room

CHAIN_ORDERS = (1, 2, 4, 8)
WINDOW = 32  # Two places are compared over this many tokens.
START = WINDOW + 2  # Padding before the text, so that no comparison needs a bounds check.
UNIGRAM_MASK = (1 << 16) - 1
_BUCKETS = 1 << 17


class Log(NamedTuple):
    tokens: Tokens
    earlier: Tokens  # [position, chain]: the last position before with that suffix's hash, or 0.
    latest: Tokens  # [chain, bucket]
    unigrams: Tokens
    size: NDArray[np.int64]  # One number.


def new_log(room: int = 4096) -> Log:
    """Growing past `room` copies the buckets, which takes longer than a small model's step."""
    return Log(
        np.pad(np.full(START, BREAK, np.int32), (0, room)),
        np.zeros((START + room, len(CHAIN_ORDERS)), np.int32),
        np.zeros((len(CHAIN_ORDERS), _BUCKETS), np.int32),
        np.zeros(UNIGRAM_MASK + 1, np.int32),
        np.array([START]),
    )


def with_space(log: Log, num_tokens: int) -> Log:
    needed = int(log.size[0]) + num_tokens
    if needed <= len(log.tokens):
        return log
    # The other arrays are copied too, so that changing the new log leaves the old log intact.
    return Log(
        with_room(log.tokens, needed),
        with_room(log.earlier, needed),
        log.latest.copy(),
        log.unigrams.copy(),
        log.size.copy(),
    )


def extended(log: Log, tokens: Tokens) -> Log:
    log = with_space(log, len(tokens))
    _extend(log, np.require(tokens, np.int32, ["C", "W"]))
    return log


@inline
def bucket_of(tokens: Tokens, end: int, order: int) -> int:
    gram_hash = 0
    for back in range(1, order + 1):
        gram_hash = extend_hash(gram_hash, tokens[end - back])
    return place_of(gram_hash, _BUCKETS)


@inline
def compare(tokens: Tokens, end: int, other: Tokens, other_end: int) -> tuple[int, int]:
    """Compare the WINDOW tokens before both ends.

    Return the length of their common suffix, and the number of places at which they are equal.
    """
    last_miss, num_equal = np.int32(-1), np.int32(0)
    start, other_start = np.uint64(end - WINDOW), np.uint64(other_end - WINDOW)
    for index in range(WINDOW):
        is_equal = tokens[start + np.uint64(index)] == other[other_start + np.uint64(index)]
        last_miss = max(last_miss, np.int32(-1) if is_equal else np.int32(index))
        num_equal = np.int32(num_equal + is_equal)
    return WINDOW - 1 - int(last_miss), int(num_equal)


@subroutine
def append(log: Log, token: int) -> None:
    position = log.size[0]
    log.tokens[position] = token
    log.size[0] += 1
    if token != BREAK:
        log.unigrams[token & UNIGRAM_MASK] += 1
        for chain, order in enumerate(CHAIN_ORDERS):
            bucket = bucket_of(log.tokens, position, order)
            log.earlier[position, chain] = log.latest[chain, bucket]
            log.latest[chain, bucket] = position


@kernel
def _extend(log: Log, tokens: Tokens) -> None:
    for token in tokens:
        append(log, token)


@kernel
def truncate(log: Log, size: int) -> None:
    for position in range(log.size[0] - 1, size - 1, -1):
        if log.tokens[position] != BREAK:
            log.unigrams[log.tokens[position] & UNIGRAM_MASK] -= 1
            for chain, order in enumerate(CHAIN_ORDERS):
                bucket = bucket_of(log.tokens, position, order)
                log.latest[chain, bucket] = log.earlier[position, chain]
    log.size[0] = size
