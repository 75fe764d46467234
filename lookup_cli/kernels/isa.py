"""The instruction sets. Each gives the same whole-number sums, so all give the same bits."""

import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite import binding

from lookup_base.errors import UsageError
from lookup_cli.kernels.values import I8, I16, I32, Value, vector

_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")


@dataclass(frozen=True)
class InstructionSet:
    name: str
    features: tuple[str, ...]
    lanes: int  # Of 32 bits.
    has_vnni: bool
    tile: tuple[int, int]  # The vectors of rows, and the tokens, whose sums fit in registers.
    attention_rows: int  # Likewise for queries, with two vectors of cells each.

    def dot_bytes(self, total: Value, unsigned: Value, signed: Value) -> Value:
        """Add four products of bytes to each lane. It needs VNNI."""
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        return total.intrinsic(name, total.type, unsigned.view(I8), signed.view(I8))

    def dot_shorts(self, total: Value, left: Value, right: Value) -> Value:
        """Add two products of 16-bit numbers to each lane."""
        left, right = left.view(I16), right.view(I16)
        if self.has_vnni:
            name = f"llvm.x86.avx512.vpdpwssd.{32 * self.lanes}"
            return total.intrinsic(name, total.type, left, right)
        name = "llvm.x86.avx512.pmaddw.d.512" if self.lanes == 16 else "llvm.x86.avx2.pmadd.wd"
        return total + left.intrinsic(name, total.type, right)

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

    def look_up(self, table: Sequence[int], places: Value) -> Value:
        """Replace each byte, from 0 to 15, by that entry of `table`."""
        places = places.view(I8)
        entries = Value(places.builder, places.type(list(table) * (self.lanes // 4)))
        name = "llvm.x86.avx512.pshuf.b.512" if self.lanes == 16 else "llvm.x86.avx2.pshuf.b"
        return entries.intrinsic(name, places.type, places).view(I32)


# From the least to the best.
INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        InstructionSet("avx2", _AVX2, 8, False, (1, 8), 6),
        InstructionSet("avx-vnni", (*_AVX2, "avxvnni"), 8, True, (2, 5), 6),
        InstructionSet("avx512", _AVX512, 16, False, (1, 8), 8),
        InstructionSet("avx512-vnni", (*_AVX512, "avx512vnni"), 16, True, (1, 8), 8),
    )
}


def is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def available() -> list[InstructionSet]:
    """Return those that this processor runs, up to LOOKUP_ISA. The best is last."""
    names = list(INSTRUCTION_SETS)
    cap = os.environ.get("LOOKUP_ISA", "").strip().lower() or names[-1]
    if cap not in names:
        raise UsageError(f"LOOKUP_ISA: {cap!r} is not one of {', '.join(names)}")
    if not is_x86():
        return []
    present = binding.get_host_cpu_features()
    allowed = (INSTRUCTION_SETS[name] for name in names[: names.index(cap) + 1])
    return [isa for isa in allowed if all(present.get(feature) for feature in isa.features)]
