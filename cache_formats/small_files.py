"""Work on small caches, which is over before the compiler would have started."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from cache_formats.cache import Cache, detect_format
from cache_formats.identity import Format
from cache_formats.packed import NUM_WORDS
from cache_formats.support.errors import InputError
from cache_formats.support.jit import interpreting

_FEW_ENTRIES = 10_000
_USUAL_RECORD_BYTES = 28


def uncompiled_if_small(paths: Iterable[Path]) -> contextlib.AbstractContextManager[None]:
    try:
        return interpreting(sum(map(_num_entries, paths)) <= _FEW_ENTRIES)
    except (InputError, OSError, ValueError):  # The job itself will name the cause.
        return interpreting(False)


def _num_entries(path: Path) -> int:
    """About as many. A .lkc's size says little, since its index grows with the vocabulary."""
    if detect_format(path) is Format.LLAMA:
        return path.stat().st_size // _USUAL_RECORD_BYTES
    cache = Cache(path)
    history = cache.learned.history
    return int(cache.packed.layout[:, NUM_WORDS].sum()) + len(history) * len(history.orders)
