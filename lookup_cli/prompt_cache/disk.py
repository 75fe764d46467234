"""Entries on disk, written by a thread of their own so that no step waits for the disk."""

import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

from lookup_cli.prompt_cache.entries import Entry
from lookup_cli.prompt_cache.folder import Folder

_MAX_BACKLOG = 256 << 20  # Bytes that wait for the disk.
_PAUSE_SECONDS = 10  # After a failed write.

_caches: "weakref.WeakSet[DiskCache]" = weakref.WeakSet()


class DiskCache:
    """Only `put` is for the step thread. The lookups may wait for the disk."""

    _writer: threading.Thread | None  # It ends whenever it has nothing to do.

    def __init__(self, path: Path, limit: int) -> None:
        self._folder = Folder(path, limit)
        self._paused_until, self._has_warned = 0.0, False
        self._forget_writer()
        _caches.add(self)
        self._post(self._folder.tidy)

    def has(self, key: bytes) -> bool:
        return key in self._unwritten or self._folder.has(key)

    def touch(self, key: bytes, stamp: int) -> bool:
        return key in self._unwritten or self._folder.touch(key, stamp)

    def get(self, key: bytes) -> Entry | None:
        return self._unwritten.get(key) or self._folder.read(key)

    @property
    def takes_more(self) -> bool:
        """False while the disk is behind, or has just failed."""
        backlog = sum(entry.size for entry in list(self._unwritten.values()))
        return backlog < _MAX_BACKLOG and time.monotonic() > self._paused_until

    def put(self, key: bytes, entry: Entry, stamp: int, replaces: bool) -> None:
        if key not in self._unwritten:
            self._unwritten[key] = entry
            self._post(partial(self._write, key, stamp, replaces))

    def flush(self, seconds: float | None = None) -> None:
        """Wait until all is written, or for so long."""
        if writer := self._writer:
            writer.join(seconds)

    def _write(self, key: bytes, stamp: int, replaces: bool) -> None:
        try:
            self._folder.write(key, self._unwritten[key], stamp, replaces=replaces)
        finally:
            del self._unwritten[key]

    def _post(self, task: Callable[[], None]) -> None:
        with self._lock:
            self._tasks.append(task)
            if self._writer is None:
                writer = threading.Thread(target=self._run, name="prompt cache", daemon=True)
                writer.start()
                self._writer = writer

    def _run(self) -> None:
        while task := self._next_task():
            try:
                task()
            except Exception as error:
                self._paused_until = time.monotonic() + _PAUSE_SECONDS
                if not self._has_warned:
                    self._has_warned, cause = True, getattr(error, "strerror", None) or repr(error)
                    logging.getLogger("lookup").warning(
                        f"--prompt-cache {self._folder.parent}: cannot write: {cause}. "
                        "Answers go on, and new prompts are kept once it can."
                    )

    def _next_task(self) -> Callable[[], None] | None:
        with self._lock:
            if self._tasks:
                return self._tasks.popleft()
            self._writer = None
            return None

    def _forget_writer(self) -> None:
        self._lock = threading.Lock()
        self._tasks: deque[Callable[[], None]] = deque()
        self._unwritten: dict[bytes, Entry] = {}
        self._writer = None


def flush_all(seconds: float) -> None:
    """Give the writers so long to finish, before the process ends."""
    deadline = time.monotonic() + seconds
    for cache in list(_caches):
        cache.flush(max(0.0, deadline - time.monotonic()))


def _forget_writers() -> None:
    """A child of a fork has no writer, and its parent writes the backlog."""
    for cache in _caches:
        cache._forget_writer()


os.register_at_fork(after_in_child=_forget_writers)
