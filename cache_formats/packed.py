"""Stored counts as drafters read them, in place. docs/formats.md gives the layout.

A file is untrusted, so each accessor clamps the offsets that it reads: damage can give a
wrong count, but never a read outside the file.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cache_formats.hashing import extend_hash, place_of
from cache_formats.identity import MAX_ORDER
from cache_formats.support.jit import inline, kernel, wide
from cache_formats.tables import MAX_COUNT, TOKEN_BITS, Tokens

Words = NDArray[np.uint32]
Layout = NDArray[np.int64]

# Columns of a layout, which has a row for each order. Positions count words.
FIRST_AT, NUM_FIRST, REST_AT, STARTS_AT, NUM_KEYS, FOLLOWERS_AT, NUM_WORDS = range(7)
FENCES_AT, SURE_AT, NUM_SURE = range(7, 10)  # For keys of two tokens only.

# The second token of every 16th key is listed again, densely. A search runs over that list,
# which stays in the processor's caches, and then reads one cache line of keys.
FENCE_STEP = 16

# A follower's word holds its token above one digit of its count. Large counts take more words.
DIGIT_BITS = 32 - TOKEN_BITS
DIGIT_MASK = (1 << DIGIT_BITS) - 1

# A key is "sure" if it was seen SURE_TOTAL times and one follower has SURE_PERCENT of its count.
# Few keys of two tokens are sure, and a lookup takes several cache misses. So sure keys are marked
# in a Bloom filter, which rules out any other key with one miss.
SURE_TOTAL, SURE_PERCENT = 2, 50
NO_KEY = -1

# A longer list of followers starts with a summary, so that readers need not scan the list.
MAX_PLAIN_WORDS = 8
TOTAL_LOW, TOTAL_HIGH, BEST_COUNT, LEADERS = range(4)
NUM_LEADERS = 3
SUMMARY_WORDS = LEADERS + NUM_LEADERS


class Packed(NamedTuple):
    words: Words  # Always read-only, or numba would compile every kernel twice.
    layout: Layout

    @classmethod
    def empty(cls) -> "Packed":
        layout = np.zeros((MAX_ORDER + 1, NUM_SURE + 1), np.int64)
        return cls(np.frombuffer(bytes(4), np.uint32), layout)

    @property
    def orders(self) -> list[int]:
        return np.flatnonzero(self.layout[:, NUM_KEYS]).tolist()

    def followers(self, key: Tokens) -> dict[int, int]:
        """Return the count of each token that followed `key`."""
        start, stop = _find_followers(self.words, self.layout, np.array(key, np.int32))
        found = np.empty((stop - start, 2), np.int64)
        return dict(found[: _list_followers(self.words, start, stop, found)].tolist())


@inline
def word_at(words: Words, position: int) -> int:
    # An unsigned index spares numba's test for a negative one.
    return wide(words[np.uint64(position)])


@inline
def _lower_bound(words: Words, start: int, stride: int, size: int, token: int) -> int:
    """Count the leading words whose token is below `token`, among `size` that are `stride` apart.

    Each round probes seven places, whose loads overlap. A binary search would wait for each load.
    """
    value, below = wide(token) << DIGIT_BITS, 0
    while size > 8:
        step, passed = size >> 3, 0
        for probe in range(1, 8):
            passed += word_at(words, start + (below + probe * step - 1) * stride) < value
        below += passed * step
        size = size - 7 * step if passed == 7 else step
    passed = 0
    if size:
        for probe in range(8):  # A fixed count has no branch to mispredict.
            passed += word_at(words, start + (below + min(probe, size - 1)) * stride) < value
    return below + min(passed, size)


@inline
def followers_of_key(words: Words, layout: Layout, order: int, key: int) -> tuple[int, int]:
    """Return the span of words that lists what followed the key."""
    if key == NO_KEY:
        return 0, 0
    at, base = layout[order, STARTS_AT] + key, layout[order, FOLLOWERS_AT]
    stop = min(word_at(words, at + 1), layout[order, NUM_WORDS])
    return base + min(word_at(words, at), stop), base + stop


@inline
def _keys_near(
    words: Words, layout: Layout, order: int, first: int, second: int
) -> tuple[int, int]:
    """Return a range of keys that start with `first`. It includes every key (first, second)."""
    if first < 0 or first + 1 >= layout[order, NUM_FIRST]:
        return 0, 0
    at = layout[order, FIRST_AT] + first
    high = min(word_at(words, at + 1), layout[order, NUM_KEYS])
    low = min(word_at(words, at), high)
    if order == 2 and high - low > FENCE_STEP:
        start, stop = (low + FENCE_STEP - 1) // FENCE_STEP, (high + FENCE_STEP - 1) // FENCE_STEP
        fence = start + _lower_bound(
            words, layout[order, FENCES_AT] + start, 1, stop - start, second + 1
        )
        return max(low, (fence - 1) * FENCE_STEP), min(high, fence * FENCE_STEP)
    return low, high


@inline
def pair_hash(first: int, second: int) -> int:
    return extend_hash(extend_hash(0, first), second)


@inline
def filter_place(key_hash: int, num_words: int) -> tuple[int, int]:
    """Return a key's word in the filter, and its three bits there."""
    bits = 1 << (key_hash >> 17 & 31) | 1 << (key_hash >> 22 & 31) | 1 << (key_hash >> 27 & 31)
    return place_of(key_hash, num_words), bits


@inline
def may_be_sure(words: Words, layout: Layout, first: int, second: int) -> bool:
    word, bits = filter_place(pair_hash(first, second), layout[2, NUM_SURE])
    return layout[2, NUM_SURE] > 0 and word_at(words, layout[2, SURE_AT] + word) & bits == bits


@inline
def find_key(words: Words, layout: Layout, tokens: Tokens, end: int, order: int) -> int:
    """Return the number of the key tokens[end - order : end], or NO_KEY."""
    low, high = _keys_near(words, layout, order, tokens[end - order], tokens[end - 1])
    width = order - 1
    for column in range(width):
        token, start = tokens[end - width + column], layout[order, REST_AT] + column
        low += _lower_bound(words, start + low * width, width, high - low, token)
        if low == high or word_at(words, start + low * width) >> DIGIT_BITS != token:
            return NO_KEY
        if column + 1 < width:
            high = low + _lower_bound(words, start + low * width, width, high - low, token + 1)
    return low if low < high else NO_KEY


@inline
def has_summary(start: int, stop: int) -> bool:
    return stop - start > MAX_PLAIN_WORDS


@inline
def first_follower(start: int, stop: int) -> int:
    return start + SUMMARY_WORDS * has_summary(start, stop)


@inline
def read_follower(words: Words, at: int, stop: int) -> tuple[int, int, int]:
    """Return the token at `at`, its count, and the position of the next follower."""
    token, count = word_at(words, at) >> DIGIT_BITS, word_at(words, at) & DIGIT_MASK
    at += 1
    shift = DIGIT_BITS
    while at < stop and shift < 31 and word_at(words, at) >> DIGIT_BITS == token:
        count = min(count | (word_at(words, at) & DIGIT_MASK) << shift, MAX_COUNT)
        shift += DIGIT_BITS
        at += 1
    return token, count, at


@inline
def summarize(words: Words, start: int, stop: int) -> tuple[int, int, int]:
    """Return a key's total count, its commonest follower (lowest id on a tie), and that count."""
    if has_summary(start, stop):
        total = word_at(words, start + TOTAL_LOW) | word_at(words, start + TOTAL_HIGH) << 32
        return total, leader(words, start, 0), word_at(words, start + BEST_COUNT)
    total = best = best_count = 0
    while start < stop:
        token, count, start = read_follower(words, start, stop)
        total += count
        if count > best_count:
            best, best_count = token, count
    return total, best, best_count


@inline
def leader(words: Words, start: int, rank: int) -> int:
    """Return one of the NUM_LEADERS commonest followers of a key that has a summary."""
    return word_at(words, start + LEADERS + rank) & ((1 << TOKEN_BITS) - 1)


@inline
def follower_count(words: Words, start: int, stop: int, token: int) -> int:
    start = first_follower(start, stop)
    at = start + _lower_bound(words, start, 1, stop - start, token)
    if at == stop or word_at(words, at) >> DIGIT_BITS != token:
        return 0
    return read_follower(words, at, stop)[1]


@kernel
def _find_followers(words: Words, layout: Layout, key: Tokens) -> tuple[int, int]:
    if not 0 < len(key) <= MAX_ORDER:
        return 0, 0
    return followers_of_key(
        words, layout, len(key), find_key(words, layout, key, len(key), len(key))
    )


@kernel
def _list_followers(words: Words, start: int, stop: int, found: NDArray[np.int64]) -> int:
    size, at = 0, first_follower(start, stop)
    while at < stop:
        found[size, 0], found[size, 1], at = read_follower(words, at, stop)
        size += 1
    return size
