"""Decorators that compile kernels with numba, and a clock that leaves compiling out.

Importing numba takes longer than a small model's first token, so it waits for a kernel's first
call.
"""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numpy as np

from cache_formats.support.errors import COMPILER_BYTES, check_address_space

Function = TypeVar("Function", bound=Callable[..., Any])

# Widens a value in a kernel to 64 bits, as Python's int is to a type checker.
wide = cast(Callable[[Any], int], np.int64)

_lock = threading.RLock()


class _ThreadState(threading.local):
    compiler_seconds = 0.0  # Spent importing numba, compiling, or loading from the cache.
    depth = 0
    started = 0.0
    may_compile = True


_thread = _ThreadState()


class _Lazy:
    """Stands for a function's dispatcher, which is made when it is first needed."""

    def __init__(self, make: Callable[[Any], Any]) -> None:
        self._make, self._made = make, None

    def __call__(self, *args: Any) -> Any:
        return (self._made or self.dispatcher())(*args)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Tools that look a module over must not load the compiler.
            raise AttributeError(name)
        return getattr(self.dispatcher(), name)

    @property
    def _numba_type_(self) -> Any:
        """numba asks for this when a kernel names this function."""
        return load_compiler().type_of(self.dispatcher())

    def dispatcher(self) -> Any:
        with _lock:
            self._made = self._made or self._make(load_compiler())
        return self._made


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It may not allocate, and counts no references."""
    return cast(Function, _Lazy(lambda compiler: compiler.cached(function, _nrt=False)))


def allocating_kernel(function: Function) -> Function:
    return cast(Function, _Lazy(lambda compiler: compiler.cached(function)))


def subroutine(function: Function) -> Function:
    """Compile a function that only kernels call. Its sums may be reordered, so they vectorize."""
    return _for_kernels(function, fastmath={"reassoc", "contract", "nsz", "arcp"})


def inline(function: Function) -> Function:
    """Compile a small helper into the kernels that call it. Python cannot call it."""
    return _for_kernels(function, forceinline=True)


def _for_kernels(function: Function, **options: Any) -> Function:
    options |= {"_nrt": False, "no_cpython_wrapper": True}
    return cast(Function, _Lazy(lambda compiler: compiler.uncached(function, **options)))


def _prefetch_intrinsic(compiler: Any) -> Any:
    from llvmlite import ir
    from numba.core import cgutils
    from numba.extending import intrinsic

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])  # Read, keep, data.

    def prefetch(_typing: Any, array: Any, index: Any) -> Any:
        return compiler.numba.void(array, compiler.numba.int64), emit

    return intrinsic(prefetch)


# In a kernel, `prefetch(array, index)` starts a load. Any index is safe.
prefetch = _Lazy(_prefetch_intrinsic)


@functools.cache
def load_compiler() -> Any:
    _stop_clock()
    from cache_formats.support import compiler

    _start_clock()
    compiler.listen("numba:compiler_lock", _stop_clock, _start_clock)
    compiler.listen("numba:compile", _before_compiling, lambda: None)
    return compiler


class NotCompiledError(Exception):
    pass


@contextlib.contextmanager
def cached_only() -> Iterator[None]:
    """On this thread, raise NotCompiledError for a kernel that is not in the cache."""
    _thread.may_compile = False
    try:
        yield
    finally:
        _thread.may_compile = True


def _before_compiling() -> None:
    if not _thread.may_compile:
        raise NotCompiledError
    check_address_space("compiling kernels", COMPILER_BYTES)
    _announce()


@functools.cache
def _announce() -> None:
    logging.getLogger("lookup").info(
        "Compiling this job's kernels. That takes up to a minute, the first time only."
    )


def _stop_clock() -> None:
    if _thread.depth == 0:
        _thread.started = time.perf_counter()
    _thread.depth += 1


def _start_clock() -> None:
    _thread.depth -= 1
    if _thread.depth == 0:
        _thread.compiler_seconds += time.perf_counter() - _thread.started


def clock() -> float:
    """Seconds on a clock that stands still while this thread compiles. Figures are timed by it."""
    return time.perf_counter() - _thread.compiler_seconds
