"""Decorators that compile kernels with numba, and a clock that leaves compiling out."""

import ast
import contextlib
import functools
import hashlib
import logging
import pickle
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import caching, cgutils, event
from numba.extending import intrinsic

from lookup_base.address_space import COMPILER_BYTES, check_address_space
from lookup_base.folders import user_cache_folder

Function = TypeVar("Function", bound=Callable[..., Any])

# Widens a value in a kernel to 64 bits, as Python's int is to a type checker.
wide = cast(Callable[[Any], int], np.int64)

_ROOT = Path(__file__).parent.parent
_PACKAGES = ("lookup_base", "cache_formats", "lookup_cli")
_IMPORT = re.compile(rb"^(?:from [\w.]+ )?import (?:\([^)]*\)|.*)", re.MULTILINE)
_DIGEST_SIZE = hashlib.sha256().digest_size
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It may not allocate, and counts no references."""
    return _cached(function, _nrt=False)


def allocating_kernel(function: Function) -> Function:
    return _cached(function)


def subroutine(function: Function) -> Function:
    """Compile a function that only kernels call. Its sums may be reordered, so they vectorize."""
    options = {"no_cpython_wrapper": True, "fastmath": {"reassoc", "contract", "nsz", "arcp"}}
    return cast(Function, numba.njit(_nrt=False, **options, **_OPTIONS)(function))


def inline(function: Function) -> Function:
    """Compile a small helper into the kernels that call it. Python cannot call it."""
    compile_ = numba.njit(_nrt=False, forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
    return cast(Function, compile_(function))


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_typing: Any, array: Any, index: Any) -> Any:
    """In a kernel, `prefetch(array, index)` starts a load. Any index is safe."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])  # Read, keep, data.

    return numba.void(array, numba.int64), emit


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


def _cached(function: Function, **options: Any) -> Function:
    dispatcher = numba.njit(**_OPTIONS, **options)(function)
    previous = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(_kernel_folder(function.__module__))
    try:
        dispatcher._cache = _ForgivingCache(function)
    except RuntimeError:
        pass  # No folder can be written: every run compiles.
    finally:
        numba.config.CACHE_DIR = previous
    return cast(Function, dispatcher)


@functools.cache
def _kernel_folder(module: str) -> Path:
    """Name a folder after all that the module's kernels are built from.

    numba's own key misses a change to an imported helper or constant, and bounds checking.
    """
    digest = hashlib.sha256(str(bool(numba.config.BOUNDSCHECK)).encode())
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


class _CompileTimer(event.Listener):  # type: ignore[misc]
    """Adds up the time spent compiling kernels or loading them from numba's cache."""

    seconds = 0.0
    _depth = 0
    _started = 0.0

    def on_start(self, _: object) -> None:
        if self._depth == 0:
            self._started = time.perf_counter()
        self._depth += 1

    def on_end(self, _: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self.seconds += time.perf_counter() - self._started


class _CompileNotice(event.Listener):  # type: ignore[misc]
    _given = False

    def on_start(self, _: object) -> None:
        check_address_space("compiling kernels", COMPILER_BYTES)
        if not self._given:
            self._given = True
            logging.getLogger("lookup").info(
                "Compiling this job's kernels. That takes up to a minute, the first time only."
            )

    def on_end(self, _: object) -> None:
        """Nothing to add: the notice is given at the start."""


_compile_timer = _CompileTimer()
event.register("numba:compiler_lock", _compile_timer)
event.register("numba:compile", _CompileNotice())


def clock() -> float:
    """Seconds on a clock that stands still while numba compiles. Every figure is timed by it."""
    return time.perf_counter() - _compile_timer.seconds
