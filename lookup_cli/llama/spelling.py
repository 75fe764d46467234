"""A vocabulary's bytes as arrays, for kernels that match text and cut it into tokens."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cache_formats.hashing import extend_hash, place_of
from cache_formats.support.jit import inline, kernel
from cache_formats.tables import BREAK, Tokens

Bytes = NDArray[np.uint8]

LONGEST_CUT = 16  # In bytes. A longer token is found only where the text has it whole.


class Spelling(NamedTuple):
    text: Bytes  # The bytes of all tokens.
    starts: Tokens  # Where each token's bytes start, and then where the last one's end.
    slots: Tokens  # A hash table from bytes to a token.


def new_spelling(text: Bytes, starts: Tokens) -> Spelling:
    spelling = Spelling(text, starts, np.full(4 * len(starts), BREAK, np.int32))
    _fill_slots(spelling)
    return spelling


def no_spelling() -> Spelling:
    """For a replay of token ids. Every token then has no bytes."""
    return Spelling(np.zeros(0, np.uint8), np.zeros(1, np.int32), np.full(1, BREAK, np.int32))


@inline
def span_of(spelling: Spelling, token: int) -> tuple[int, int]:
    is_known = 0 <= token < len(spelling.starts) - 1
    return spelling.starts[token * is_known], spelling.starts[(token + 1) * is_known]


@kernel
def _fill_slots(spelling: Spelling) -> None:
    text, slots = spelling.text, spelling.slots
    # From the last, since of two tokens with equal bytes the later is the one that is used.
    for token in range(len(spelling.starts) - 2, -1, -1):
        start, end = span_of(spelling, token)
        if 0 < end - start <= LONGEST_CUT:
            key = 0
            for at in range(start, end):
                key = extend_hash(key, text[at])
            slot = place_of(key, len(slots))
            while slots[slot] != BREAK:
                slot = (slot + 1) % len(slots)
            slots[slot] = token


@inline
def longest_token(spelling: Spelling, text: Bytes, first: int, last: int) -> int:
    """Return the longest token that `text[first:last]` starts with, or BREAK."""
    found, key, slots = BREAK, 0, spelling.slots
    for length in range(1, min(last - first, LONGEST_CUT) + 1):
        key = extend_hash(key, text[first + length - 1])
        slot = place_of(key, len(slots))
        while slots[slot] != BREAK:
            start, end = span_of(spelling, slots[slot])
            is_equal = end - start == length
            for at in range(length if is_equal else 0):
                is_equal &= spelling.text[start + at] == text[first + at]
            if is_equal:
                found = slots[slot]
                break
            slot = (slot + 1) % len(slots)
    return found
