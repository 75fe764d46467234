"""Keeping a mapped model's file from changing under a step.

`cp other.gguf model.gguf` cuts the file short and writes it anew. A step would then read other
weights in silence, or crash on a page that is gone. Renaming a file over it is harmless.
"""

import contextlib
import fcntl
import os
import signal
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import NoReturn

from cache_formats.support.errors import EngineError, blaming
from lookup_cli.llama.shards import shards

_kept: "ContextVar[set[ModelFiles] | None]" = ContextVar("kept leases", default=None)


class ModelFiles:
    """In a `with` block a writer has to wait, and the block raises if the files were written."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._versions: dict[int, tuple[int, int]] = {}  # By each shard's descriptor.
        for name in shards(path.name):
            with blaming(shard := path.with_name(name), "read the model"):
                descriptor = os.open(shard, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            self._versions[descriptor] = _version(descriptor)
        self._is_leased = False

    def __enter__(self) -> None:
        if not self._is_leased:
            self._is_leased = all(map(_lease, self._versions))
            self._check()
        elif not all(map(_lease_is_intact, self._versions)):
            self._fail()  # The writer would go ahead in the middle of this step.

    def __exit__(self, *_: object) -> None:
        kept, was_leased = _kept.get(), self._is_leased
        if kept is not None and was_leased:
            kept.add(self)
            return
        self.release()
        if not was_leased:
            self._check()

    def release(self) -> None:
        self._is_leased = False
        for descriptor in self._versions:
            with contextlib.suppress(AttributeError, OSError):  # There is no lease to end.
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    def _check(self) -> None:
        if any(_version(descriptor) != version for descriptor, version in self._versions.items()):
            self._fail()

    def _fail(self) -> NoReturn:
        self.release()
        cause = "the model's file was overwritten while in use; load it again"
        raise EngineError(self._path, cause, is_fatal=True)


@contextlib.contextmanager
def keeping_leases() -> Iterator[None]:
    """Keep leases from one step to the next, since taking one costs 2% of a small model's step."""
    kept: set[ModelFiles] = set()
    token = _kept.set(kept)
    try:
        yield
    finally:
        _kept.reset(token)
        for files in kept:
            files.release()


def _lease_is_intact(descriptor: int) -> bool:
    """A writer that waits for the file breaks the lease."""
    return fcntl.fcntl(descriptor, fcntl.F_GETLEASE) == fcntl.F_RDLCK


def _version(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def _lease(descriptor: int) -> bool:
    """Only Linux has leases, and it gives them only to a file's owner."""
    try:
        # The system signals that a writer waits. Unlike its default, this signal ends no process.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except (AttributeError, OSError):
        return False
    return True
