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
from pathlib import Path

from lookup_base.errors import EngineError, blaming
from lookup_cli.llama.shards import shards


class ModelFiles:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._versions: dict[int, tuple[int, int]] = {}  # By each shard's descriptor.
        for name in shards(path.name):
            with blaming(shard := path.with_name(name), "read the model"):
                descriptor = os.open(shard, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            self._versions[descriptor] = _version(descriptor)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Make a writer wait until the block ends, and raise if the files have been written."""
        leased = [descriptor for descriptor in self._versions if _lease(descriptor)]
        try:
            self._check()
            yield
            if len(leased) < len(self._versions):
                self._check()
        finally:
            for descriptor in leased:
                with contextlib.suppress(OSError):  # A very long step outlasts its lease.
                    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    def _check(self) -> None:
        if any(_version(descriptor) != version for descriptor, version in self._versions.items()):
            cause = "the model's file was overwritten while in use; load it again"
            raise EngineError(self._path, cause, is_fatal=True)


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
