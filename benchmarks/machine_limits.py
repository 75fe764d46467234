"""This machine's memory speed and multiply peak."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from lookup_cli.kernels.ir.code import Code, Module
from lookup_cli.kernels.ir.compiling import compiled
from lookup_cli.kernels.ir.isa import InstructionSet
from lookup_cli.kernels.ir.values import I16, I32, I64, POINTER, vector

SUMS, TURNS, AHEAD = 12, 10_000_000, 4096


def write_limits(module: Module, isa: InstructionSet, _source: str) -> None:
    """A loop that only reads memory, and one that only multiplies."""
    words = vector(I32, isa.lanes)
    code = Code(module, "read", [POINTER, I64])
    for offset in code.range(0, code.args[1], 64):
        (code.args[0] + offset + AHEAD).prefetch(2)
        (code.args[0] + offset).load(words).pinned()
    code.finish()
    code = Code(module, "multiply", [POINTER, I64])
    sums = [code.variable(code.constant(words, 0)) for _ in range(SUMS)]
    left = code.args[0].load(words)
    for _ in code.range(0, TURNS):
        for total in sums:
            if isa.has_byte_dots:
                total.value = isa.dot_bytes(total.value, left, left).pinned()
            else:
                left = left.pinned()
                pairs = isa.pair_products(left, left)
                total.value = (total.value.view(I16) + pairs).pinned().view(I32)
    code.finish()


class Machine:
    def __init__(self, isa: InstructionSet, num_threads: int, num_bytes: int) -> None:
        self._library = compiled(write_limits, isa, Path(__file__).read_text())
        self._memory = np.ones((num_threads, num_bytes // num_threads // 4096 * 4096), np.uint8)
        self._pool = ThreadPoolExecutor(num_threads)
        self._multiplies = num_threads * TURNS * SUMS * 4 * isa.lanes

    def bytes_a_second(self) -> float:
        return self._memory.nbytes / self._time("read")

    def multiplies_a_second(self) -> float:
        return self._multiplies / self._time("multiply")

    def _time(self, name: str) -> float:
        loop = self._library.function(name, ctypes.c_void_p, ctypes.c_int64)
        started = time.perf_counter()
        list(self._pool.map(lambda part: loop(part.ctypes.data, part.nbytes), self._memory))
        return time.perf_counter() - started
