"""Running one kernel in ggml's threads: on each instruction set, between guard pages."""

import ctypes
import mmap
from ctypes import POINTER, c_float, c_int64, c_void_p
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from lookup_cli.kernels.claims import Claims
from lookup_cli.kernels.ggml.library import Tensor
from lookup_cli.kernels.graphs import Graph
from lookup_cli.kernels.ir import isa as instruction_sets
from lookup_cli.kernels.ir.code import Code
from lookup_cli.kernels.ir.isa import INSTRUCTION_SETS, X86, Arm
from lookup_cli.kernels.ir.values import I8, I16, I32, Value, bits_of
from lookup_cli.llama.native_context import ggml

AVX2 = INSTRUCTION_SETS["avx2"]
THREADS = (1, 2, 3, 16, 64)
PRESENT = instruction_sets.available()
needs_kernels = pytest.mark.skipif(not PRESENT, reason="this processor cannot run our kernels")


def _dot(total, kind, left, right, *, is_signed):
    """As a call, since LLVM takes minutes over thousands of copies."""
    module, name = total.builder.module, f"dot_{kind}"
    if name not in module.globals:
        code = Code(module, name, [total.type] * 3, total.type)
        sums, one, other = code.args
        products = one.view(kind).to(I32, signed=is_signed) * other.view(kind).to(I32)
        each = products.type.count // total.type.count
        for first in range(each):
            sums += products.shuffled(range(first, products.type.count, each))
        code.finish(sums)
    return total.intrinsic(name, total.type, left.view(I32), right.view(I32))


class SimulatedArm(Arm):
    """Arm's generated code for x86, with its two special instructions spelled out."""

    cpu, register, _table_lookup = AVX2.cpu, AVX2.register, "llvm.x86.ssse3.pshuf.b.128"

    def dot_bytes(self, total, rows, word):
        return _dot(total, I8, rows, word, is_signed=True)


class Simulated(X86):
    """The same generated code, with VNNI and 512 bits spelled out in AVX2's instructions."""

    def dot_bytes(self, total, rows, word):
        return _dot(total, I8, rows, word, is_signed=False)

    def dot_shorts(self, total, rows, word):
        return _dot(total, I16, rows, word, is_signed=True)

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


def _simulated(isa):
    kind = Simulated if isinstance(isa, X86) else SimulatedArm
    return kind(**vars(replace(isa, features=AVX2.features)))


def _with_small_tiles(isa):
    """A tile is compiled for each number of tokens, though all of them repeat one token's code."""
    return isa if isa in PRESENT else replace(isa, tile=(isa.tile[0], 2), attention_rows=2)


# x86 simulates all that it lacks. Arm runs only its own.
FULL_SIZE = (
    [isa if isa in PRESENT else _simulated(isa) for isa in INSTRUCTION_SETS.values()]
    if instruction_sets.is_x86()
    else [INSTRUCTION_SETS["neon-dotprod"]]
)
EVERY_SET = [FULL_SIZE[0], *map(_with_small_tiles, FULL_SIZE[1:])]


def allow_simulated_registers(patch):
    """Without AVX-512, no register can be asked to hold 16 lanes."""
    if not any(isa.lanes == 16 for isa in PRESENT):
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
