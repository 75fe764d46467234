"""Detecting whether a cache holds earlier runs, which cannot be rebuilt from any corpus."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cache_formats.cache import Cache, detect_format
from cache_formats.identity import Format
from cache_formats.llama_format import read_tables
from cache_formats.support.errors import InputError
from cache_formats.tables import Table

_WINDOW_BYTES = 1 << 20


def is_cache(path: Path) -> bool:
    """Whether the file is a cache. llama.cpp's format has no header, so some records are read."""
    try:
        return detect_format(path) is Format.MAPPED or next(_tables(path), None) is not None
    except InputError:
        return False


def holds_runs(path: Path) -> bool:
    """Whether the cache has a history or keys of one token. `create` writes neither."""
    with contextlib.suppress(InputError):
        if _has_history(path):
            return True
        first = next(_tables(path), None)  # The shortest keys come first.
        return first is not None and first.order == 1
    return False


def is_static(path: Path) -> bool:
    """Whether the cache has counts, and nothing that a run has left."""
    has_learned = detect_format(path) is Format.MAPPED and bool(Cache(path).learned)
    return not (has_learned or holds_runs(path)) and next(_tables(path), None) is not None


def runs_are_in(path: Path, others: Iterable[Path]) -> bool:
    """Whether the other caches have every n-gram that runs left in `path`."""
    as_history = _has_history(path)
    own = [np.empty(0, np.uint64), *map(_hashes, _tables(path, as_history))]
    wanted = np.unique(np.concatenate(own))
    if not len(wanted):
        return False
    is_found = np.zeros(len(wanted), bool)
    for other in others:
        for hashes in map(_hashes, _tables(other, as_history)):
            places = np.searchsorted(wanted, hashes) % len(wanted)
            is_found[places[wanted[places] == hashes]] = True
    return bool(is_found.all())


def _has_history(path: Path) -> bool:
    return detect_format(path) is Format.MAPPED and bool(Cache(path).learned.history)


def _tables(path: Path, only_history: bool = False) -> Iterator[Table]:
    if detect_format(path) is Format.LLAMA:
        return iter(()) if only_history else read_tables(path, _WINDOW_BYTES)
    return Cache(path).learned.history.tables() if only_history else Cache(path).tables()


def _hashes(table: Table) -> NDArray[np.uint64]:
    hashes = np.full(len(table), table.order, np.uint64)
    for words in table.rows.T:
        hashes = hashes * np.uint64(0x9E3779B97F4A7C15) + words.astype(np.uint64)
    return hashes
