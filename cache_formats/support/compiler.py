"""numba, with a cache that forgives damage. jit.py imports this when a kernel is first needed."""

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, event

from cache_formats.support.kernel_folders import kernel_folder

_DIGEST_SIZE = hashlib.sha256().digest_size
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def uncached(function: Callable[..., Any], **options: Any) -> Any:
    return numba.njit(**_OPTIONS, **options)(function)


def cached(function: Callable[..., Any], **options: Any) -> Any:
    dispatcher, previous = uncached(function, **options), numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(kernel_folder(function.__module__))
    try:
        dispatcher._cache = _ForgivingCache(function)
    except RuntimeError:
        pass  # No folder can be written: every run compiles.
    finally:
        numba.config.CACHE_DIR = previous
    return dispatcher


def listen(kind: str, at_start: Callable[[], None], at_end: Callable[[], None]) -> None:
    class Listener(event.Listener):  # type: ignore[misc]
        def on_start(self, _: object) -> None:
            at_start()

        def on_end(self, _: object) -> None:
            at_end()

    event.register(kind, Listener())


class _CheckedFiles(caching.IndexDataCacheFile):  # type: ignore[misc]
    """LLVM aborts the process on damaged machine code, so each file of it has a checksum."""

    def _save_data(self, name: str, data: object) -> None:
        pickled = self._dump(data)
        with self._open_for_write(self._data_path(name)) as file:
            file.write(pickled + hashlib.sha256(pickled).digest())

    def _load_data(self, name: str) -> object:
        content = Path(self._data_path(name)).read_bytes()
        pickled, digest = content[:-_DIGEST_SIZE], content[-_DIGEST_SIZE:]
        return pickle.loads(pickled) if hashlib.sha256(pickled).digest() == digest else None


class _ForgivingCache(caching.FunctionCache):  # type: ignore[misc]
    """numba's own cache fails the run on a full disk, or on a file that a power cut has damaged."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self._cache_path, self._impl.filename_base, stamp)

    def load_overload(self, signature: object, context: object) -> object:
        try:
            return super().load_overload(signature, context)
        except Exception:  # Unpickling a damaged index can raise anything.
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: object, compiled: object) -> None:
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            super().save_overload(signature, compiled)
