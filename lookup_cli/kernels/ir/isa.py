"""The instruction sets. Each gives the same whole-number sums, so all give the same bits."""

import os
import platform
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from llvmlite import binding

from cache_formats.support.errors import UsageError
from lookup_cli.kernels.ir.values import I8, I16, I32, Lane, Value, vector

_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")


@dataclass(frozen=True)
class InstructionSet(ABC):
    name: str
    features: tuple[str, ...]  # By LLVM's names.
    lanes: int  # Of 32 bits.
    has_byte_dots: bool
    tile: tuple[int, int]  # The vectors of rows, and the tokens, whose sums fit in registers.
    attention_rows: int  # Likewise for queries, with two vectors of cells each.

    machines: ClassVar[tuple[str, ...]]  # As Python names them.
    cpu: ClassVar[str]  # For LLVM, with the next.
    tuning: ClassVar[tuple[str, ...]] = ()
    register: ClassVar[str]  # How inline assembly asks for a vector register.
    bias: ClassVar[int]  # What `dot_bytes` needs added to the signed bytes of its rows.
    # Whether a product takes its word from any lane of a vector. Otherwise all lanes must hold it.
    by_element: ClassVar[bool]
    shifts_bytes: ClassVar[bool]

    @property
    def tile_rows(self) -> int:
        return self.tile[0] * self.lanes

    @abstractmethod
    def is_supported(self) -> bool:
        """Whether this processor, which is one of `machines`, has the features."""

    @abstractmethod
    def dot_bytes(self, total: Value, rows: Value, word: Value) -> Value:
        """Add four products of bytes to each lane. It needs `has_byte_dots`."""

    @abstractmethod
    def dot_shorts(self, total: Value, rows: Value, word: Value) -> Value:
        """Add two products of 16-bit numbers to each lane."""

    def look_up(self, table: Sequence[int], places: Value) -> Value:
        """Replace each byte, from 0 to 15, by that entry of `table`."""
        places = places.view(I8)
        entries = Value(places.builder, places.type(list(table) * (self.lanes // 4)))
        return entries.intrinsic(self._table_lookup, places.type, places).view(I32)

    @property
    @abstractmethod
    def _table_lookup(self) -> str: ...


class X86(InstructionSet):
    machines, cpu, register = ("x86_64", "amd64"), "x86-64-v3", "v"
    tuning = ("fast-dpwssd",)  # Without it, LLVM splits one of VNNI's instructions in two.
    bias, by_element, shifts_bytes = 128, False, False

    def is_supported(self) -> bool:
        present = binding.get_host_cpu_features()
        return all(present.get(feature) for feature in self.features)

    def dot_bytes(self, total: Value, rows: Value, word: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        return total.intrinsic(name, total.type, rows.view(I8), word.view(I8))

    def dot_shorts(self, total: Value, rows: Value, word: Value) -> Value:
        rows, word = rows.view(I16), word.view(I16)
        if self.has_byte_dots:
            name = f"llvm.x86.avx512.vpdpwssd.{32 * self.lanes}"
            return total.intrinsic(name, total.type, rows, word)
        name = "llvm.x86.avx512.pmaddw.d.512" if self.lanes == 16 else "llvm.x86.avx2.pmadd.wd"
        return total + rows.intrinsic(name, total.type, word)

    def pair_products(self, unsigned: Value, signed: Value) -> Value:
        """The product of bytes without VNNI: each 16 bits get the sum of two."""
        name = "llvm.x86.avx512.pmaddubs.w.512" if self.lanes == 16 else "llvm.x86.avx2.pmadd.ub.sw"
        return unsigned.view(I8).intrinsic(name, vector(I16, 2 * self.lanes), signed.view(I8))

    def with_signs(self, values: Value, signs: Value) -> Value:
        """Negate each byte whose match in `signs` is negative. A 0 there may clear it."""
        values, signs = values.view(I8), signs.view(I8)
        if self.lanes == 16:
            return (signs < 0).choose(values.like(0) - values, values)
        return values.intrinsic("llvm.x86.avx2.psign.b", values.type, signs)

    @property
    def _table_lookup(self) -> str:
        return "llvm.x86.avx512.pshuf.b.512" if self.lanes == 16 else "llvm.x86.avx2.pshuf.b"


class Arm(InstructionSet):
    machines, cpu, register = ("aarch64", "arm64"), "generic", "w"
    bias, by_element, shifts_bytes = 0, True, True

    def is_supported(self) -> bool:
        # LLVM cannot tell on every system. numpy asks Linux and macOS each in its own way.
        extensions = np.show_config(mode="dicts")["SIMD Extensions"]
        return "ASIMDDP" in (*extensions.get("baseline", ()), *extensions.get("found", ()))

    def dot_bytes(self, total: Value, rows: Value, word: Value) -> Value:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return total.intrinsic(name, total.type, rows.view(I8), word.view(I8))

    def dot_shorts(self, total: Value, rows: Value, word: Value) -> Value:
        """NEON has no such product, so each half of the words takes a widening one."""
        assert isinstance(word, Lane)
        for half in (0, 1):
            factor = word.source.view(I16).shuffled([2 * word.place + half] * 4)
            total += rows.view(I16).shuffled(range(half, 8, 2)).to(I32) * factor.to(I32)
        return total

    @property
    def _table_lookup(self) -> str:
        return "llvm.aarch64.neon.tbl1.v16i8"


class Words:
    """The 32-bit words from an address on, each as a product takes it."""

    def __init__(self, isa: InstructionSet, address: Value) -> None:
        self._isa, self._address = isa, address
        self._loaded: dict[int, Value] = {}

    def __getitem__(self, index: int) -> Value:
        lanes = self._isa.lanes
        if not self._isa.by_element:
            return (self._address + 4 * index).load(I32).splat(lanes)
        first = index - index % lanes
        if first not in self._loaded:
            self._loaded[first] = (self._address + 4 * first).load(vector(I32, lanes))
        return Lane(self._loaded[first], index % lanes)


# For each kind of processor, from the least to the best.
INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        X86("avx2", _AVX2, 8, False, (1, 8), 6),
        X86("avx-vnni", (*_AVX2, "avxvnni"), 8, True, (2, 5), 6),
        X86("avx512", _AVX512, 16, False, (1, 8), 8),
        X86("avx512-vnni", (*_AVX512, "avx512vnni"), 16, True, (1, 8), 8),
        Arm("neon-dotprod", ("v8.2a", "dotprod"), 4, True, (2, 8), 8),
    )
}


def is_x86() -> bool:
    return platform.machine().lower() in X86.machines


def of_this_machine() -> list[InstructionSet]:
    """Return those for this kind of processor, whether or not it has their features."""
    return [isa for isa in INSTRUCTION_SETS.values() if platform.machine().lower() in isa.machines]


def available() -> list[InstructionSet]:
    """Return those that this processor runs, up to LOOKUP_ISA. The best is last."""
    if not (candidates := of_this_machine()):
        return []
    names = [isa.name for isa in candidates]
    cap = os.environ.get("LOOKUP_ISA", "").strip().lower() or names[-1]
    if cap not in names:
        raise UsageError(f"LOOKUP_ISA: {cap!r} is not one of {', '.join(names)}")
    return [isa for isa in candidates[: names.index(cap) + 1] if isa.is_supported()]
