"""The prompt cache's folder, which processes may share, and the thread that writes to it.

Writers take turns by a lock, and readers need none, since a file appears whole or not at all. A
file's time of change says when it was last used. Nothing is synced: after a crash of the machine,
the checksums tell which files are whole.
"""

import contextlib
import logging
import os
import re
import shutil
import stat
import struct
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import filelock

from cache_formats.support.errors import InputError, blaming
from lookup_cli.kv.entries import Entry, Held, read_entry, victims, write_entry

SUBFOLDER = "lookup-prompts"
_OUR_NAME = re.compile(r"[0-9a-f]{64}\.(kv|tmp)")
_DISK_BLOCK = 4096
_OWN_BYTES = 2 * _DISK_BLOCK  # For the ledger, and the folder itself.
_LEDGER = struct.Struct("<qq")  # The bytes in use, and their complement, which shows damage.
_FUTURE_NS = 60 * 10**9  # A file that is dated later was written by a wrong clock.
_LOCK_SECONDS = 2
# Left free for other files, such as the dynamic cache: a tenth of the disk, within these bounds.
_LEAST_FREE, _MOST_FREE = 16 << 20, 512 << 20


class Folder:
    def __init__(self, parent: Path, limit: int) -> None:
        self.parent, self._path = parent, parent.absolute() / SUBFOLDER
        self._limit, self._lock_seconds, self._has_warned = limit - _OWN_BYTES, _LOCK_SECONDS, False
        with blaming(f"--prompt-cache {parent}", "use it"):
            if parent.exists() and not parent.is_dir():
                raise InputError(f"--prompt-cache {parent}: is a file, not a folder")
            self._make()
            status = self._path.stat()
            if status.st_uid != os.geteuid():
                raise InputError(f"--prompt-cache {parent}: its {SUBFOLDER} is another user's")
            if stat.S_IMODE(status.st_mode) & 0o077:
                self._path.chmod(0o700)

    def has(self, key: bytes) -> bool:
        return os.path.exists(self._name(key))

    def touch(self, key: bytes, stamp: int) -> bool:
        """Mark an entry as used, and return whether it is there."""
        try:
            os.utime(self._name(key), ns=(stamp, stamp))
        except OSError:
            return self.has(key)  # The disk may be read-only.
        return True

    def read(self, key: bytes) -> Entry | None:
        """A damaged file is deleted, so that it can be written again."""
        with contextlib.suppress(OSError):
            with open(self._name(key), "rb", buffering=0, opener=_without_waiting) as file:
                status = os.fstat(file.fileno())
                if stat.S_ISREG(status.st_mode) and (
                    entry := read_entry(file, status.st_size, key)
                ):
                    return entry
            os.unlink(self._name(key))
        return None

    def write(self, key: bytes, entry: Entry, stamp: int, *, replaces: bool = False) -> None:
        """Add an entry, unless newer ones fill the folder."""
        with self._lock():
            if replaces:
                Path(self._name(key)).unlink(missing_ok=True)
            if self.touch(key, stamp) or not self._reserve(_on_disk(entry.size), stamp):
                return
            temporary = self._name(key, "tmp")
            try:
                with open(temporary, "wb", opener=_private) as file:
                    write_entry(file, key, entry)
                os.utime(temporary, ns=(stamp, stamp))
                os.replace(temporary, self._name(key))
            finally:
                Path(temporary).unlink(missing_ok=True)

    def tidy(self) -> None:
        """Evict down to this process's limit, and delete what a killed writer has left."""
        with self._lock():
            self._write_ledger(self._evict(0, time.time_ns() + _FUTURE_NS))

    def _reserve(self, size: int, stamp: int) -> bool:
        """The ledger is raised before a write, so a kill can only leave it too high."""
        used = self._read_ledger()
        if used is None or not (fits := size <= self._room(used)):
            used = self._evict(size, stamp)
            fits = size <= self._room(used)
        self._write_ledger(used + size * fits)
        return fits

    def _room(self, used: int) -> int:
        """Return the bytes that may be added, by the limit and by what the disk has free."""
        disk = shutil.disk_usage(self._path)
        spare = disk.free - min(max(disk.total // 10, _LEAST_FREE), _MOST_FREE)
        if used + spare <= 0 and not self._has_warned:
            self._has_warned = True
            logging.getLogger("lookup").warning(
                f"--prompt-cache {self.parent}: its disk is nearly full, so it keeps nothing."
            )
        return min(self._limit - used, spare)

    def _evict(self, size: int, stamp: int) -> int:
        """Return the bytes that stay in use."""
        held, latest = [], time.time_ns() + _FUTURE_NS
        for file in list(os.scandir(self._path)):
            if not (_OUR_NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False)):
                continue
            with contextlib.suppress(FileNotFoundError):  # A reader has found it damaged.
                if file.name.endswith("tmp"):  # Its writer no longer holds the lock.
                    os.unlink(file.path)
                    continue
                status = file.stat()
                used_ns = status.st_mtime_ns * (status.st_mtime_ns < latest)
                held.append(Held(used_ns, _on_disk(status.st_size), file.path))
        used = sum(entry.size for entry in held)
        limit = max(0, used + self._room(used))
        evicted = victims(held, limit, size if size <= limit else 0, stamp)
        for victim in evicted:
            Path(victim.name).unlink(missing_ok=True)
        return used - sum(entry.size for entry in evicted)

    def _read_ledger(self) -> int | None:
        with contextlib.suppress(FileNotFoundError, struct.error):
            used, complement = _LEDGER.unpack((self._path / "size").read_bytes())
            return int(used) if 0 <= used == ~complement else None
        return None

    def _write_ledger(self, used: int) -> None:
        with open(self._path / "size", "wb", opener=_private) as file:
            file.write(_LEDGER.pack(used, ~used))

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        """Past a short wait, go on without it. That can only mislead the ledger, or tear a file."""
        self._make()  # The user may delete the folder at any time.
        lock = filelock.FileLock(self._path / "lock", mode=0o600)
        try:
            lock.acquire(self._lock_seconds)
            self._lock_seconds = _LOCK_SECONDS
        except filelock.Timeout:
            if self._lock_seconds:
                logging.getLogger("lookup").warning(
                    f"--prompt-cache {self.parent}: another process holds {lock.lock_file}, "
                    "so this one writes without that lock."
                )
            self._lock_seconds = 0
        try:
            yield
        finally:
            lock.release()

    def _make(self) -> None:
        self._path.mkdir(0o700, parents=True, exist_ok=True)

    def _name(self, key: bytes, suffix: str = "kv") -> str:
        return f"{self._path}/{key.hex()}.{suffix}"


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK


def _private(name: str, flags: int) -> int:
    return _without_waiting(name, flags | os.O_NOFOLLOW)


def _without_waiting(name: str, flags: int) -> int:
    """Opening a FIFO would wait for its other end."""
    return os.open(name, flags | os.O_NONBLOCK, 0o600)


_MAX_BACKLOG = 256 << 20  # Bytes that wait for the disk.
_PAUSE_SECONDS = 10  # After a failed write.

_caches: "weakref.WeakSet[DiskCache]" = weakref.WeakSet()


class DiskCache:
    """Only `put` is for the step thread. The lookups may wait for the disk."""

    _writer: threading.Thread | None  # It ends whenever it has nothing to do.

    def __init__(self, path: Path, limit: int) -> None:
        self._folder = Folder(path, limit)
        self._paused_until, self._has_warned = 0.0, False
        self._lock = threading.Lock()
        self._tasks: deque[Callable[[], None]] = deque()
        self._unwritten: dict[bytes, Entry] = {}
        self._writer = None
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


def flush_all(seconds: float) -> None:
    """Give the writers so long to finish, before the process ends."""
    deadline = time.monotonic() + seconds
    for cache in list(_caches):
        cache.flush(max(0.0, deadline - time.monotonic()))
