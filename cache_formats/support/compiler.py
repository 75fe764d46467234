"""numba, with a cache that forgives damage. jit.py imports this when a kernel is first needed."""

import ast
import contextlib
import functools
import hashlib
import os
import pickle
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, event, registry

from cache_formats.support.files import sealed, unsealed, user_cache_folder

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


def type_of(dispatcher: Any) -> Any:
    context = registry.cpu_target.typing_context
    context.refresh()  # It knows an intrinsic only after this.
    return context.resolve_value_type(dispatcher)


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
        with self._open_for_write(self._data_path(name)) as file:
            file.write(sealed(self._dump(data)))

    def _load_data(self, name: str) -> object:
        pickled = unsealed(Path(self._data_path(name)).read_bytes())
        return pickle.loads(pickled) if pickled else None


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


_ROOT = Path(__file__).parents[2]
_PACKAGES = ("cache_formats", "lookup_cli")
_IMPORT = re.compile(rb"^(?:from [\w.]+ )?import (?:\([^)]*\)|.*)", re.MULTILINE)


@functools.cache
def kernel_folder(module: str) -> Path:
    """Name a folder after all that the module's kernels are built from.

    numba's own key misses a change to an imported helper or constant, and bounds checking.
    """
    digest = hashlib.sha256(os.environb.get(b"NUMBA_BOUNDSCHECK", b""))
    modules = [module]
    for name in modules:
        source, imported = _read_module(name)
        digest.update(source)
        modules += [found for found in imported if found not in modules]
    return user_cache_folder() / "kernels" / digest.hexdigest()[:16]


@functools.cache
def _read_module(name: str) -> tuple[bytes, list[str]]:
    """Return its source, and our modules that it imports. A missing one is an error."""
    path = _ROOT.joinpath(*name.split("."))
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_bytes()
    # Parsing only the imports is many times as quick.
    statements = ast.parse(b"\n".join(_IMPORT.findall(source))).body
    imported = [found for statement in statements for found in _modules_in(statement)]
    return source, list(dict.fromkeys(name for name in imported if name.startswith(_PACKAGES)))


def _modules_in(statement: Any) -> Iterator[str]:
    for alias in statement.names:
        name = ".".join(filter(None, [getattr(statement, "module", None), alias.name]))
        is_module = _ROOT.joinpath(*name.split(".")).with_suffix(".py").is_file()
        yield name if is_module else getattr(statement, "module", name)
