"""Timing our kernels from inside ggml's threads. Install the probe before a model loads.

It wraps the method through which ggml calls a kernel, and the barrier between a kernel's phases.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_int64, c_void_p
from enum import IntEnum
from pathlib import Path

import numpy as np
from llvmlite import binding, ir

from lookup_cli.kernels.ggml import hook
from lookup_cli.kernels.ggml.library import Op, Tensor, ThreadParams
from lookup_cli.kernels.ir.code import Code, Module
from lookup_cli.kernels.ir.compiling import compiled
from lookup_cli.kernels.ir.isa import InstructionSet, of_this_machine
from lookup_cli.kernels.ir.values import I8, I32, I64, POINTER, VOID, Array, Struct, Value
from lookup_cli.llama.native_context import ggml

MAX_THREADS, MAX_PHASES = 64, 1 << 14


class Mode(IntEnum):
    OFF = 0
    SKIP = 1  # No kernel runs.
    TOGETHER = 2  # The threads run as ever, and the first notes each operation's time.
    ALONE = 3  # One thread runs at a time, and notes its time in each phase.


class _State(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("mode", "thread", "op", "started")),
        ("mutex", c_int64 * 16),
        ("counts", c_void_p),  # For each thread, its phases so far.
        ("times", c_void_p),  # [thread][phase], in nanoseconds.
        ("ops", c_void_p),  # [phase]
    )


def _write_probe(module: Module, _: InstructionSet, _source: str) -> None:
    variable = ir.GlobalVariable(module, ir.ArrayType(I64, ctypes.sizeof(_State) // 8), "state")
    variable.initializer, variable.type = variable.value_type(None), POINTER

    def state_in(code: Code) -> Struct:
        return Struct(Value(code.args[0].builder, variable), _State)

    def now(code: Code) -> Value:
        code.constant(I32, 1).intrinsic("clock_gettime", I32, time := code.stack(16))
        return Array(time, I64)[0] * 10**9 + Array(time, I64)[1]

    def start(code: Code, thread: Value, op: Value) -> None:
        state = state_in(code)
        state.place("mutex").intrinsic("pthread_mutex_lock", I32)
        for name, value in (("thread", thread), ("op", op), ("started", now(code))):
            state.place(name).store(value)

    def stop(code: Code) -> None:
        state = state_in(code)
        phase = Array(state.counts, I64)[state.thread]
        Array(state.times, I64)[state.thread * MAX_PHASES + phase] = now(code) - state.started
        Array(state.ops, I64)[phase], Array(state.counts, I64)[state.thread] = state.op, phase + 1
        state.place("mutex").intrinsic("pthread_mutex_unlock", I32)

    code = Code(module, "locate", [POINTER])
    code.args[0].store(state_in(code).address)
    code.finish()

    code = Code(module, "barrier", [POINTER])
    state = state_in(code)
    thread, op = state.thread, state.op
    with code.when(is_alone := state.mode.equals(Mode.ALONE.value)):
        stop(code)
    code.args[0].intrinsic("probed_barrier", VOID)
    with code.when(is_alone):
        start(code, thread, op)
    code.finish()

    code = Code(module, "compute", [POINTER] * 3, I8)
    claim, params, op = code.args
    mode, own = state_in(code).mode, Struct(params, ThreadParams)
    together, result = mode.equals(Mode.TOGETHER.value), code.variable(code.constant(I8, 1))
    with code.when(is_timed := mode.equals(Mode.ALONE.value) | together & own.thread.equals(0)):
        start(code, own.thread.to(I64), Struct(op, Tensor).op.to(I64))
    with code.when(mode.differs(Mode.SKIP.value) | Struct(op, Tensor).op.equals(Op.SET_ROWS.value)):
        result.value = Array(claim.load(POINTER), POINTER)[4].call(I8, claim, params, op)
    with code.when(together):
        own.pool.intrinsic("probed_barrier", VOID)
    with code.when(is_timed):
        stop(code)
    code.finish(result.value)


class Probe:
    def __init__(self) -> None:
        hook.install(ggml)
        binding.add_symbol("probed_barrier", ctypes.cast(ggml.library.ggml_barrier, c_void_p).value)
        probe = compiled(_write_probe, of_this_machine()[0], Path(__file__).read_text())
        binding.add_symbol(hook._BARRIER, probe.address("barrier"))
        hook.methods_of = lambda library: hook._table(
            0, 0, library.address("work_size"), probe.address("compute"), library.address("compute")
        )
        probe.function("locate", c_void_p)(ctypes.byref(address := c_void_p()))
        self._state = state = _State.from_address(address.value)
        self._counts, self._ops = np.zeros(MAX_THREADS, np.int64), np.zeros(MAX_PHASES, np.int64)
        self._times = np.zeros((MAX_THREADS, MAX_PHASES), np.int64)
        state.counts, state.ops = self._counts.ctypes.data, self._ops.ctypes.data
        state.times = self._times.ctypes.data

    @contextmanager
    def mode(self, mode: Mode) -> Iterator[None]:
        """Put this around one forward pass."""
        self._counts[:], self._times[:], self._state.mode = 0, 0, mode
        try:
            yield
        finally:
            self._state.mode = Mode.OFF

    def phases(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the last pass's seconds by thread and phase, and each phase's operation."""
        count = self._counts.max()
        return self._times[:, :count] / 1e9, self._ops[:count].copy()
