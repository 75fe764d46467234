"""The n-gram hash for kernels. A .lkc's Bloom filter depends on the hash, so it must not change."""

import numpy as np

from cache_formats.support.jit import inline, wide

_MULTIPLIER = 0x1E3779B97F4A7C15


@inline
def extend_hash(prefix_hash: int, token: int) -> int:
    # Unsigned, because the compiler takes it for granted that signed numbers never overflow.
    total = np.uint64(prefix_hash) + np.uint64(wide(token) + 1)
    return wide(total * np.uint64(_MULTIPLIER))


@inline
def place_of(gram_hash: int, size: int) -> int:
    """Map a hash to 0 ... size - 1, for sizes below 2^31."""
    return (((gram_hash >> 32) & 0xFFFFFFFF) * size) >> 32
