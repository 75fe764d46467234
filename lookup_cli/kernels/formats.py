"""The tuned weight types. An entry says where a block of the GGUF keeps each number.

Packing only interleaves the rows of a tile, a few bytes at a time, so that one vector lane is one
row. Offsets here are therefore the file's own, and packed weights are as large as the file's.

    weight = factor * scale(group) * (code - zero) - min_factor * min(group)
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from operator import or_

from lookup_cli.kernels.isa import InstructionSet
from lookup_cli.kernels.values import F16, F32, I8, I16, I32, Type, Value, vector

Byte = tuple[Value, int]  # A word in each lane, and which of its bytes is meant. It is signed.

_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # Doubled.


class Block:
    """One packed block, for one vector of a tile's rows."""

    def __init__(self, isa: InstructionSet, address: Value, part: int) -> None:
        self.isa, self._address, self._first_row = isa, address, part * isa.lanes

    def read(self, offset: int, kind: Type = I32) -> Value:
        num_rows = self.isa.tile[0] * self.isa.lanes
        place = offset * num_rows + self._first_row * kind.width // 8
        return (self._address + place).load(vector(kind, self.isa.lanes))

    def half(self, offset: int) -> Value:
        return self.read(offset, I16).view(F16).to(F32)

    def bits(self, offset: int, first: int, count: int, to: int = 0) -> Value:
        """From each of the four bytes at `offset`, move `count` bits from `first` to `to`."""
        word = self.read(offset)
        if first != to:
            # Where single bytes can be shifted, the highest bits need no mask.
            word = word.view(I8) if self.isa.shifts_bytes else word
            word = word >> (first - to) if first > to else word << (to - first)
        mask = (1 << count) - 1 << to
        return (word & mask).view(I32) if word.type.element == I8 else word & mask * 0x01010101


@dataclass(frozen=True)
class Floats:
    type_id: int
    size: int  # Of one weight.
    weight: Callable[[Block, int], Value]  # By its offset.
    block: int = 32

    @property
    def units(self) -> tuple[int, ...]:
        return (self.size,) * self.block


@dataclass(frozen=True)
class Codes:
    type_id: int
    block: int  # Weights that share a factor. Activations are rounded in the same blocks.
    units: tuple[int, ...]  # The sizes of a block's parts, which packing moves whole.
    codes: Callable[[Block, int], Value]  # The bytes of weights 4i to 4i + 3.
    factor: Callable[[Block], Value]
    largest: int  # The most that `code - zero` can be, either way.
    zero: int = 0
    group: int = 32  # Weights that share a scale.
    scale: Callable[[Block, int], Byte] | None = None  # Without it, and `min`, they are 1.
    min: Callable[[Block, int], Byte] | None = None
    min_factor: Callable[[Block], Value] | None = None
    repacked: Mapping[int, Callable[[Value], Value]] = field(default_factory=dict)  # By offset.

    @property
    def is_signed(self) -> bool:
        """Codes that fill a byte come signed, as if their `zero` of 128 were taken off."""
        return self.zero == 128

    def offset(self, isa: InstructionSet) -> int:
        """What each code is too high by, when a dot product of bytes gets it."""
        return isa.bias if self.is_signed else self.zero


Format = Floats | Codes


def _words(count: int) -> tuple[int, ...]:
    return (4,) * count


def _half(offset: int) -> Callable[[Block], Value]:
    return lambda block: block.half(offset)


def _nibbles(block: Block, start: int, i: int) -> Value:
    """Sixteen bytes, whose low halves are the first 16 of 32 weights."""
    return block.bits(start + 4 * (i % 4), i // 4 % 2 * 4, 4)


def _bit_to_each_byte(word: Value) -> Value:
    """Move bit 4i + j to bit i of byte j, where `Block.bits` reaches it."""
    return reduce(or_, (((word >> 4 * i & 15) * 0x204081 & 0x01010101) << i for i in range(8)))


def _k_nibbles(block: Block, start: int, i: int) -> Value:
    return block.bits(start + 32 * (i // 16) + 4 * (i % 8), i // 8 % 2 * 4, 4)


def _k_pairs(block: Block, start: int, i: int, to: int = 0) -> Value:
    return block.bits(start + 32 * (i // 32) + 4 * (i % 8), i // 8 % 4 * 2, 2, to)


def _k_sixes(which: int) -> Callable[[Block, int], Byte]:
    """Twelve bytes hold eight scales (0) and eight mins (1), of six bits each."""

    def read(block: Block, group: int) -> Byte:
        start = 4 + 4 * which
        if group < 4:
            return block.bits(start, 0, 6), group
        return block.bits(12, 4 * which, 4) | block.bits(start, 6, 2, to=4), group % 4

    return read


def _less_32(word: Value) -> Value:
    return (word.view(I8) - 32).view(I32)


def _q3_scale(block: Block, group: int) -> Byte:
    low = block.bits(96 + group // 4 % 2 * 4, group // 8 * 4, 4)
    return _less_32(low | block.bits(104, group // 4 * 2, 2, to=4)), group % 4


def _q6_codes(block: Block, i: int) -> Value:
    low = block.bits(64 * (i // 32) + 4 * (i % 16), i // 16 % 2 * 4, 4)
    return low | _k_pairs(block, 128, i, to=4)


def _iq4_scale(block: Block, group: int) -> Byte:
    high = block.read(2, I16).to(I32, signed=False) >> 2 * group & 3
    return (block.read(4) >> 4 * group & 15 | high << 4) - 32, 0


def _halved_power_of_two(block: Block) -> Value:
    exponent = block.read(0, I8).to(I32, signed=False)
    subnormal = exponent.like(1 << 21) << (exponent & 1)
    return (exponent < 2).choose(subnormal, exponent - 1 << 23).view(F32)


# fmt: off
FORMATS: dict[str, Format] = {
    "F32": Floats(0, 4, lambda b, at: b.read(at).view(F32)),
    "F16": Floats(1, 2, Block.half),
    "BF16": Floats(30, 2, lambda b, at: (b.read(at, I16).to(I32, signed=False) << 16).view(F32)),
    "Q8_0": Codes(
        8, 32, (2, *_words(8)), lambda b, i: b.read(2 + 4 * i), _half(0), largest=128, zero=128,
    ),
    "Q4_0": Codes(
        2, 32, (2, *_words(4)), lambda b, i: _nibbles(b, 2, i), _half(0), largest=8, zero=8,
    ),
    "Q4_1": Codes(
        3, 32, (2, 2, *_words(4)), lambda b, i: _nibbles(b, 4, i), _half(0), largest=15,
        min_factor=lambda b: -b.half(2),
    ),
    "Q5_0": Codes(
        6, 32, (2, *_words(5)), lambda b, i: _nibbles(b, 6, i) | b.bits(2, i, 1, to=4), _half(0),
        largest=16, zero=16, repacked={2: _bit_to_each_byte},
    ),
    "Q5_1": Codes(
        7, 32, (2, 2, *_words(5)), lambda b, i: _nibbles(b, 8, i) | b.bits(4, i, 1, to=4), _half(0),
        largest=31, min_factor=lambda b: -b.half(2), repacked={4: _bit_to_each_byte},
    ),
    "IQ4_NL": Codes(
        20, 32, (2, *_words(4)), lambda b, i: b.isa.look_up(_IQ4_VALUES, _nibbles(b, 2, i)),
        _half(0), largest=127, zero=128,
    ),
    "MXFP4": Codes(
        39, 32, (1, *_words(4)),
        lambda b, i: b.isa.look_up([value + 12 for value in _FP4_VALUES], _nibbles(b, 1, i)),
        _halved_power_of_two, largest=12, zero=12,
    ),
    "Q2_K": Codes(
        10, 256, (*_words(20), 2, 2), lambda b, i: _k_pairs(b, 16, i), _half(80), largest=3,
        group=16, scale=lambda b, g: (b.bits(g // 4 * 4, 0, 4), g % 4),
        min=lambda b, g: (b.bits(g // 4 * 4, 4, 4), g % 4), min_factor=_half(82),
    ),
    "Q3_K": Codes(
        11, 256, (*_words(27), 2),
        lambda b, i: _k_pairs(b, 32, i) | b.bits(4 * (i % 8), i // 8, 1, to=2),
        _half(108), largest=4, zero=4, group=16, scale=_q3_scale,
    ),
    "Q4_K": Codes(
        12, 256, (2, 2, *_words(35)), lambda b, i: _k_nibbles(b, 16, i), _half(0), largest=15,
        scale=_k_sixes(0), min=_k_sixes(1), min_factor=_half(2),
    ),
    "Q5_K": Codes(
        13, 256, (2, 2, *_words(43)),
        lambda b, i: _k_nibbles(b, 48, i) | b.bits(16 + 4 * (i % 8), i // 8, 1, to=4),
        _half(0), largest=31, scale=_k_sixes(0), min=_k_sixes(1), min_factor=_half(2),
    ),
    "Q6_K": Codes(
        14, 256, (*_words(52), 2), _q6_codes, _half(208), largest=32, zero=32,
        group=16, scale=lambda b, g: (b.read(192 + g // 4 * 4), g % 4),
    ),
    "IQ4_XS": Codes(
        23, 256, (2, 2, *_words(33)),
        lambda b, i: b.isa.look_up(_IQ4_VALUES, _nibbles(b, 8 + 16 * (i // 8), i)),
        _half(0), largest=127, zero=128, scale=_iq4_scale,
    ),
}
# fmt: on
