"""The dynamic cache on disk, which several runs may add to at once."""

from pathlib import Path

from filelock import FileLock, Timeout

from cache_formats.atomic import check_writable
from cache_formats.cache import Cache, write_cache
from cache_formats.errors import InputError, blaming
from cache_formats.identity import Format, Vocabulary
from cache_formats.memory import Memory

_LOCK_SECONDS = 120


def open_dynamic(path: Path, vocabulary: Vocabulary) -> Cache | None:
    """Check that the file can be used and saved. One that does not exist yet gives None."""
    check_writable(path)
    if not path.exists():
        return None
    cache = Cache(path)
    cache.check_fits(vocabulary)
    return cache


def add_to_dynamic(path: Path, learned: Memory, vocabulary: Vocabulary) -> None:
    """Add what a run learned to whatever is on disk by now."""
    target = path.resolve()
    lock = FileLock(target.with_name(f".{target.name}.lock"), timeout=_LOCK_SECONDS)
    with blaming(path, "write"):
        try:
            lock.acquire()
        except Timeout:
            message = f"{path}: cannot write: another run has held its lock for {_LOCK_SECONDS} s"
            raise InputError(message) from None
        try:
            stored = open_dynamic(path, vocabulary)
            cache_format = stored.format if stored and stored.size else Format.for_name(path)
            if cache_format is Format.MAPPED:
                learned = (stored.memory if stored else Memory()).followed_by(learned)
            blocks = stored.stored_tables() if stored else ()
            write_cache(
                path, cache_format, blocks, vocabulary=vocabulary, memory=learned, private=True
            )
        finally:
            lock.release()
