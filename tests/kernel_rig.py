"""Running one kernel in ggml's threads: on each instruction set, between guard pages."""

import ctypes
import mmap
from ctypes import POINTER, c_float, c_int64, c_void_p
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from lookup_cli.kernels import isa as instruction_sets
from lookup_cli.kernels.claims import Claims
from lookup_cli.kernels.code import Code
from lookup_cli.kernels.ggml import Tensor
from lookup_cli.kernels.graphs import Graph
from lookup_cli.kernels.isa import INSTRUCTION_SETS, InstructionSet
from lookup_cli.kernels.values import I8, I16, I32, Value, bits_of
from lookup_cli.llama.native_context import ggml

AVX2 = INSTRUCTION_SETS["avx2"]
THREADS = (1, 2, 3, 16, 64)
PRESENT = instruction_sets.available()
needs_kernels = pytest.mark.skipif(not PRESENT, reason="the kernels need x86-64 with AVX2")


class Simulated(InstructionSet):
    """The same generated code, with VNNI and 512 bits spelled out in AVX2's instructions."""

    def dot_bytes(self, total, unsigned, signed):
        return self._dot(I8, total, unsigned, signed)

    def dot_shorts(self, total, left, right):
        return self._dot(I16, total, left, right)

    def pair_products(self, unsigned, signed):
        return self._by_halves(AVX2.pair_products, unsigned, signed).view(I16)

    def look_up(self, table, places):
        return self._by_halves(partial(AVX2.look_up, table), places)

    def _by_halves(self, operation, *values):
        halves = [
            operation(*(it.view(I32).shuffled(range(first, first + 8)) for it in values)).view(I32)
            for first in range(0, self.lanes, 8)
        ]
        return halves[0].shuffled(range(self.lanes), halves[-1])

    def _dot(self, kind, total, left, right):
        """As a call, since LLVM takes minutes over thousands of copies."""
        module, name = total.builder.module, f"dot_{kind}"
        if name not in module.globals:
            code = Code(module, name, [total.type] * 3, total.type)
            sums, one, other = code.args
            products = one.view(kind).to(I32, signed=kind == I16) * other.view(kind).to(I32)
            each = products.type.count // self.lanes
            for first in range(each):
                sums += products.shuffled(range(first, products.type.count, each))
            code.finish(sums)
        return total.intrinsic(name, total.type, left.view(I32), right.view(I32))


EVERY_SET = [
    isa if isa in PRESENT else Simulated(**vars(replace(isa, features=AVX2.features)))
    for isa in INSTRUCTION_SETS.values()
]


def allow_simulated_registers(patch):
    """Without AVX-512, no register can be asked to hold 16 lanes."""
    if isinstance(EVERY_SET[-1], Simulated):
        pinned = Value.pinned
        patch.setattr(Value, "pinned", lambda it: it if bits_of(it.type) > 256 else pinned(it))


def guarded(size, *, at_start=False):
    """Dirty memory that ends, or starts, at a page that kills whoever touches it."""
    page = mmap.PAGESIZE
    room = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    memory[:] = 0xFF
    protect = ggml.function("mprotect", ctypes.c_int, c_int64, c_int64, ctypes.c_int)
    for offset in (0, page + room):
        assert protect(memory.ctypes.data + offset, page, 0) == 0
    return memory[page if at_start else page + room - size :][:size]


class Rig(Claims):
    def __init__(self, isa, *, at_start=False):
        super().__init__(ggml, isa)
        self._at_start = at_start
        self.graph = Graph(ggml, lambda size: guarded(size, at_start=at_start))

    def _allocate(self, size):
        self._kept.append(memory := guarded(size, at_start=self._at_start))
        return memory.ctypes.data

    def op(self, name, *args):
        kinds = [{int: c_int64, float: c_float}.get(type(arg), POINTER(Tensor)) for arg in args]
        function = ggml.function(f"ggml_{name}", POINTER(Tensor), c_void_p, *kinds)
        return function(self.graph.context, *args).contents
