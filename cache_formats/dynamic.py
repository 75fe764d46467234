"""The dynamic cache on disk, which several runs may add to at once.

A run that cannot get the lock leaves what it learned in a *side file*, for the next save to add.
"""

import contextlib
import functools
import hashlib
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from cache_formats.cache import open_for, write_cache
from cache_formats.identity import Format, Vocabulary
from cache_formats.learned import Learned
from cache_formats.support.errors import InputError, blaming
from cache_formats.support.files import check_writable

_LOCK_SECONDS = 5
_LOCK_SECONDS_AGAIN = 0.5  # A side file shows that the lock's holder has kept a run waiting before.


class _LockHeldError(InputError):
    pass


def add_to_dynamic(path: Path, learned: Learned, vocabulary: Vocabulary) -> None:
    """Add what a run learned to the file as it is now, which other runs may have changed."""
    try:
        with _locked(path, _LOCK_SECONDS_AGAIN if _side_files(path) else _LOCK_SECONDS):
            waiting = dict(_waiting(path, vocabulary))
            joined = functools.reduce(Learned.followed_by, [*waiting.values(), learned])
            _add(path, joined, vocabulary)
            for side_file in waiting:
                side_file.unlink()
    except _LockHeldError as held:
        side_file = path.resolve().with_name(f"{_side_prefix(path)}{time.time_ns()}-{os.getpid()}")
        write_cache(
            side_file, Format.MAPPED, (), vocabulary=vocabulary, learned=learned, private=True
        )
        logging.getLogger("lookup").warning(
            f"{held}. This run is kept in {side_file.name}, and the next save adds it."
        )


def holding_off_runs(path: Path) -> contextlib.AbstractContextManager[None]:
    """Lock a dynamic cache against other runs, so that rewriting it loses no concurrent save."""
    return _locked(path, _LOCK_SECONDS) if _lock_path(path).exists() else contextlib.nullcontext()


def _add(path: Path, learned: Learned, vocabulary: Vocabulary) -> None:
    check_writable(path)
    stored = open_for(path, vocabulary) if path.exists() else None
    cache_format = stored.format if stored and stored.size else Format.for_name(path)
    if cache_format is Format.MAPPED:
        learned = (stored.learned if stored else Learned()).followed_by(learned)
    vocabulary = (stored.vocabulary if stored else None) or vocabulary
    blocks = stored.stored_tables() if stored else ()
    write_cache(path, cache_format, blocks, vocabulary=vocabulary, learned=learned, private=True)


def _waiting(path: Path, vocabulary: Vocabulary) -> Iterator[tuple[Path, Learned]]:
    """A side file that is another user's, or that does not open, is left alone."""
    for side_file in _side_files(path):
        with contextlib.suppress(InputError):
            if side_file.lstat().st_uid == os.geteuid():
                yield side_file, open_for(side_file, vocabulary).learned


def _side_files(path: Path) -> list[Path]:
    return sorted(path.resolve().parent.glob(f"{_side_prefix(path)}*"))


def _side_prefix(path: Path) -> str:
    return f".lookup-run-{hashlib.sha256(os.fsencode(path.resolve().name)).hexdigest()[:12]}-"


def _lock_path(path: Path) -> Path:
    target = path.resolve()
    return target.with_name(f".{target.name[:48]}.lock")  # Short enough for any file system.


@contextlib.contextmanager
def _locked(path: Path, seconds: float) -> Iterator[None]:
    lock = FileLock(_lock_path(path), timeout=seconds)
    with blaming(path, "write"):
        try:
            lock.acquire()
        except Timeout:
            raise _LockHeldError(
                f"{path}: another process holds its lock, {lock.lock_file}"
            ) from None
        try:
            yield
        finally:
            lock.release()
