"""The dynamic cache on disk, which several runs may add to at once."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from cache_formats.cache import open_for, write_cache
from cache_formats.identity import Format, Vocabulary
from cache_formats.learned import Learned
from lookup_base.atomic import check_writable
from lookup_base.errors import InputError, blaming

_LOCK_SECONDS = 120


def add_to_dynamic(path: Path, learned: Learned, vocabulary: Vocabulary) -> None:
    """Add what a run learned to the file as it is now, which other runs may have changed."""
    with _locked(path):
        check_writable(path)
        stored = open_for(path, vocabulary) if path.exists() else None
        cache_format = stored.format if stored and stored.size else Format.for_name(path)
        if cache_format is Format.MAPPED:
            learned = (stored.learned if stored else Learned()).followed_by(learned)
        vocabulary = (stored.vocabulary if stored else None) or vocabulary
        blocks = stored.stored_tables() if stored else ()
        write_cache(
            path, cache_format, blocks, vocabulary=vocabulary, learned=learned, private=True
        )


def holding_off_runs(path: Path) -> contextlib.AbstractContextManager[None]:
    """Lock a dynamic cache against other runs, so that rewriting it loses no concurrent save."""
    return _locked(path) if _lock_path(path).exists() else contextlib.nullcontext()


def _lock_path(path: Path) -> Path:
    target = path.resolve()
    return target.with_name(f".{target.name[:48]}.lock")  # Short enough for any file system.


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = FileLock(_lock_path(path), timeout=_LOCK_SECONDS)
    with blaming(path, "write"):
        try:
            lock.acquire()
        except Timeout:
            message = f"{path}: cannot write: another run has held its lock for {_LOCK_SECONDS} s"
            raise InputError(message) from None
        try:
            yield
        finally:
            lock.release()
