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
_namespaces: dict[str, dict[str, Any]] = {}  # Of the modules that have kernels.


class _ThreadState(threading.local):
    compiler_seconds = 0.0  # Spent importing numba, compiling, or loading from the cache.
    depth = 0
    started = 0.0
    before_compiling: Callable[[], None] | None = None
    interprets = is_inside = False  # The latter: inside a kernel that is being interpreted.


_thread = _ThreadState()


class _Lazy:
    """Stands for a function's dispatcher, which is made when it is first needed."""

    def __init__(self, function: Callable[..., Any], make: Callable[[Any], Any]) -> None:
        self._function, self._make, self._made = function, make, None
        _namespaces[function.__module__] = function.__globals__

    def __call__(self, *args: Any) -> Any:
        if self._made is None and _thread.interprets:
            return self._function(*args) if _thread.is_inside else _interpret(self._function, args)
        return (self._made or self.dispatcher())(*args)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Tools that look a module over must not load the compiler.
            raise AttributeError(name)
        return getattr(self.dispatcher(), name)

    def dispatcher(self) -> Any:
        with _lock:
            self._made = self._made or self._make(load_compiler())
        return self._made


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It may not allocate, and counts no references."""
    return cast(Function, _Lazy(function, lambda compiler: compiler.cached(function, _nrt=False)))


def allocating_kernel(function: Function) -> Function:
    return cast(Function, _Lazy(function, lambda compiler: compiler.cached(function)))


def subroutine(function: Function) -> Function:
    """Compile a function that only kernels call. Its sums may be reordered, so they vectorize."""
    return _for_kernels(function, fastmath={"reassoc", "contract", "nsz", "arcp"})


def inline(function: Function) -> Function:
    """Compile a small helper into the kernels that call it. Python cannot call it."""
    return _for_kernels(function, forceinline=True)


def _for_kernels(function: Function, **options: Any) -> Function:
    options |= {"_nrt": False, "no_cpython_wrapper": True}
    return cast(Function, _Lazy(function, lambda compiler: compiler.uncached(function, **options)))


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
prefetch = _Lazy(lambda _array, _index: None, _prefetch_intrinsic)


@contextlib.contextmanager
def interpreting(is_wanted: bool) -> Iterator[None]:
    """Run kernels on whole numbers as plain Python. A small job ends before numba would start."""
    _thread.interprets = is_wanted and not load_compiler.cache_info().currsize
    try:
        with np.errstate(over="ignore") if _thread.interprets else contextlib.nullcontext():
            yield
    finally:
        _thread.interprets = False


def _interpret(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """numba computes in 64 bits, whatever an array holds. So narrower arrays are copied."""
    narrow = [n for n, arg in enumerate(args) if isinstance(arg, np.ndarray) and arg.itemsize < 8]
    wider = [arg.astype(np.int64) if n in narrow else arg for n, arg in enumerate(args)]
    _thread.is_inside = True
    try:
        result = function(*wider)
    finally:
        _thread.is_inside = False
    for n in narrow:
        if args[n].flags.writeable:
            args[n][...] = wider[n]
    if isinstance(result, tuple):
        return tuple(map(int, result))
    return result.item() if isinstance(result, np.generic) else result


@functools.cache
def load_compiler() -> Any:
    _stop_clock()
    from cache_formats.support import compiler

    _start_clock()
    compiler.listen("numba:compiler_lock", _stop_clock, _start_clock)
    compiler.listen("numba:compile", _before_compiling, lambda: None)
    return compiler


def call_before_compiling(function: Callable[[], None]) -> None:
    """On this thread, it takes the place of the usual notice."""
    _thread.before_compiling = function


def _before_compiling() -> None:
    """numba finds what a kernel calls among its module's names, and needs dispatchers there."""
    check_address_space("compiling kernels", COMPILER_BYTES)
    (_thread.before_compiling or _announce)()
    for names in list(_namespaces.values()):
        lazy = {name: value for name, value in names.copy().items() if isinstance(value, _Lazy)}
        names.update({name: value.dispatcher() for name, value in lazy.items()})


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
