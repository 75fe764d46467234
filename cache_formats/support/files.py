"""The cache folder, and writes that leave either the old file or the whole new one."""

import contextlib
import filecmp
import hashlib
import logging
import os
import platform
import re
import secrets
import shutil
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import platformdirs
import psutil

from cache_formats.support.errors import InputError, blaming


def user_cache_folder() -> Path:
    return Path(os.environ.get("LOOKUP_CACHE_DIR") or platformdirs.user_cache_dir("lookup"))


def check_writable(path: Path) -> None:
    """Fail now, not after an hour's work, if `replacing(path)` cannot succeed."""
    with blaming(path, "write"):
        if path.is_dir():
            raise InputError(f"{path}: cannot write: it is a folder")
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: cannot write: it is not a regular file")
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError(f"{path}: cannot write: it is read-only")
        probe = _temporary_beside(Path(os.path.realpath(path)))
        probe.touch(exist_ok=False)
        probe.unlink()


@contextlib.contextmanager
def replacing(
    path: Path, *, private: bool = False, backup: Path | None = None
) -> Iterator[BinaryIO]:
    """Yield a temporary file that is synced and renamed to `path` if the block succeeds.

    The old file is first copied to `backup`, unless the new one is the same.
    """
    with replacing_by_name(path, private=private) as temporary:
        with temporary.open("r+b") as file:
            yield file
        if backup and not filecmp.cmp(path, temporary, shallow=False):
            with replacing_by_name(backup, private=True) as copy:
                shutil.copy2(path, copy)
            logging.getLogger("lookup").warning(f"The earlier {path} is kept as {backup}.")


@contextlib.contextmanager
def replacing_by_name(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Like `replacing`, for writers that open the file themselves."""
    target = Path(os.path.realpath(path))  # A link stays a link.
    temporary = _temporary_beside(target)
    with blaming(path, "write"):
        _remove_abandoned(target)
        try:
            temporary.touch(0o600 if private else 0o666, exist_ok=False)
            if target.exists():
                old = target.stat()
                with contextlib.suppress(OSError):  # Only root can give a file away.
                    os.chown(temporary, old.st_uid, old.st_gid)
                if not private:
                    temporary.chmod(stat.S_IMODE(old.st_mode))
            yield temporary
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


def _prefix(target: Path) -> str:
    # A process id means something only on its own host, and folders can be shared.
    host = zlib.crc32(platform.node().encode())
    return f".{target.name[:48]}.{host:08x}-"


def _temporary_beside(target: Path) -> Path:
    return target.with_name(f"{_prefix(target)}{os.getpid()}-{secrets.token_hex(4)}.tmp")


def _remove_abandoned(target: Path) -> None:
    """Delete the temporary files of writers that were killed."""
    pattern = re.compile(re.escape(_prefix(target)) + r"(\d{1,9})-[0-9a-f]{8}\.tmp")
    with contextlib.suppress(OSError):
        for name in os.listdir(target.parent):
            match = pattern.fullmatch(name)
            if match and not psutil.pid_exists(int(match[1])):
                (target.parent / name).unlink(missing_ok=True)


class Memo:
    """A result that is kept in the cache folder, under a key with a stable repr.

    A damaged file is a miss, and a folder that cannot be written only costs time.
    """

    def __init__(self, folder: str, *key: object) -> None:
        self._path = (
            user_cache_folder() / folder / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        )

    def read(self) -> bytes | None:
        with contextlib.suppress(OSError):
            return unsealed(self._path.read_bytes())
        return None

    def write(self, content: bytes) -> bytes:
        with contextlib.suppress(OSError, InputError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._path) as file:
                file.write(sealed(content))
        return content


def sealed(content: bytes) -> bytes:
    return hashlib.sha256(content).digest() + content


def unsealed(stored: bytes) -> bytes | None:
    return content if sealed(content := stored[32:]) == stored else None
