"""Text to copy from, as tokens and as bytes, with chains that link places of equal suffix."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cache_formats.hashing import extend_hash, place_of
from cache_formats.support.jit import inline, kernel, subroutine
from cache_formats.tables import BREAK, Tokens
from lookup_cli.base.drafts import with_room
from lookup_cli.llama.spelling import Bytes, Spelling, span_of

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


MAX_TOKEN_BYTES = 32  # Only a longer token's last bytes are logged.


class ByteLog(NamedTuple):
    folded: Log  # Its "tokens" are bytes, with capitals as small letters.
    text: Bytes
    token_at: Tokens  # The token that starts at each byte, or BREAK.
    spelling: Spelling


def new_byte_log(spelling: Spelling) -> ByteLog:
    size = len((folded := new_log(1 << 16)).tokens)
    return ByteLog(folded, np.zeros(size, np.uint8), np.zeros(size, np.int32), spelling)


def with_byte_space(log: ByteLog, num_bytes: int) -> ByteLog:
    if (folded := with_space(log.folded, num_bytes)) is log.folded:
        return log
    size = len(folded.tokens)
    return ByteLog(folded, with_room(log.text, size), with_room(log.token_at, size), log.spelling)


def with_text(log: ByteLog, kept: Tokens, added: Tokens) -> ByteLog:
    """Cut the log back to its first tokens `kept`, and add others."""
    truncate(log.folded, START + _count_bytes(log.spelling, kept))
    added = np.require(added, np.int32, ["C", "W"])
    log = with_byte_space(log, _count_bytes(log.spelling, added))
    _extend_bytes(log, added)
    return log


@inline
def is_in_word(byte: int) -> bool:
    """For a folded byte."""
    return byte >= 128 or 97 <= byte <= 122 or 48 <= byte <= 57


@subroutine
def write_token(log: ByteLog, token: int, at: int) -> int:
    """Write a token's bytes from `at` on, where no hash chain points yet. Return their end."""
    start, end = span_of(log.spelling, token)
    for index in range(max(start, end - MAX_TOKEN_BYTES), end):
        byte = log.text[at] = log.spelling.text[index]
        log.folded.tokens[at] = byte + 32 * (65 <= byte <= 90)
        log.token_at[at] = token if index == start else BREAK
        at += 1
    return at


@subroutine
def append_token(log: ByteLog, token: int) -> None:
    start = log.folded.size[0]
    for at in range(start, write_token(log, token, start)):
        append(log.folded, log.folded.tokens[at])


@kernel
def _extend_bytes(log: ByteLog, tokens: Tokens) -> None:
    for token in tokens:
        append_token(log, token)


@kernel
def _count_bytes(spelling: Spelling, tokens: Tokens) -> int:
    count = 0
    for token in tokens:
        start, end = span_of(spelling, token)
        count += min(end - start, MAX_TOKEN_BYTES)
    return count
