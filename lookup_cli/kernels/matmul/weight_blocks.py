"""How a weight type is described, and how its blocks are read: packed, or as the GGUF has them.

Packing interleaves the rows of a tile, a few bytes at a time, so that one vector lane is one row.
For most types it does no more, so their offsets are the file's own.

    weight = factor * scale(group) * (code - zero) - min_factor * min(group)
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from lookup_cli.kernels.ir.code import Code
from lookup_cli.kernels.ir.isa import InstructionSet
from lookup_cli.kernels.ir.values import (
    F16,
    F32,
    I8,
    I16,
    I32,
    Type,
    Value,
    transposed_fours,
    vector,
)

Byte = tuple[Value, int]  # A word in each lane, and which of its bytes is meant. It is signed.


class Block:
    """One packed block, for one vector of a tile's rows."""

    def __init__(self, isa: InstructionSet, address: Value, part: Value | int) -> None:
        self.isa, self._address, self._first_row = isa, address, part * isa.lanes
        self.decoded: dict[Hashable, Value] = {}  # For `once_a_block`.

    def place(self, offset: int, size: int) -> Value:
        """Return where the rows keep the unit of `size` bytes that starts at `offset`."""
        return self._address + (offset * self.isa.tile_rows + self._first_row * size)

    def read(self, offset: int, kind: Type = I32) -> Value:
        return self.place(offset, kind.width // 8).load(vector(kind, self.isa.lanes))

    def half(self, offset: int) -> Value:
        return self.read(offset, I16).view(F16).to(F32)

    def bits(self, offset: int, first: int, count: int, to: int = 0) -> Value:
        """From each of the four bytes at `offset`, move `count` bits from `first` to `to`."""
        return self.bits_of(self.read(offset), first, count, to)

    def bits_of(self, word: Value, first: int, count: int, to: int = 0) -> Value:
        if first != to:
            # Where single bytes can be shifted, the highest bits need no mask.
            word = word.view(I8) if self.isa.shifts_bytes else word
            word = word >> (first - to) if first > to else word << (to - first)
        mask = (1 << count) - 1 << to
        return (word & mask).view(I32) if word.type.element == I8 else word & mask * 0x01010101


def once_a_block(decode: Callable[[Block, int], Value]) -> Callable[[Block, int], Value]:
    """Share a result between the codes that need it. LLVM cannot, across pinned values."""

    @functools.wraps(decode)
    def shared(block: Block, number: int) -> Value:
        if (decode, number) not in block.decoded:
            block.decoded[decode, number] = decode(block, number)
        return block.decoded[decode, number]

    return shared


class FileBlock:
    """One block of the GGUF in each of some rows, read so that one lane is one row."""

    def __init__(self, code: Code, isa: InstructionSet, rows: Sequence[Value], size: int) -> None:
        self.code, self.isa, self._rows, self._size = code, isa, rows, size
        self._words: dict[int, Value] = {}

    def read(self, offset: int, kind: Type = I32) -> Value:
        if kind == I32:
            return self._word(offset)
        if self._size % 4 == 0:
            return (self._word(offset - offset % 4) >> 8 * (offset % 4)).to(kind)
        lanes = self.code.constant(vector(kind, len(self._rows)), 0)
        for lane, row in enumerate(self._rows):
            lanes = lanes.with_element(lane, (row + offset).load(kind))
        return lanes

    def _word(self, offset: int) -> Value:
        """Four words are transposed at a time, and no load reaches past the block."""
        if offset not in self._words:
            start = min(offset, self._size - 16 - (self._size - offset) % 4)
            loaded = [(row + start).load(vector(I32, 4)) for row in self._rows]
            while len(loaded) > 4:  # Rows r, r + 4, r + 8, ... come to share a vector.
                half, places = len(loaded) // 2, range(2 * loaded[0].type.count)
                loaded = [
                    loaded[n // 4 * 8 + n % 4].shuffled(places, loaded[n // 4 * 8 + n % 4 + 4])
                    for n in range(half)
                ]
            for n, word in enumerate(transposed_fours([row.pinned() for row in loaded])):
                self._words.setdefault(start + 4 * n, word)
        return self._words[offset]


@dataclass(frozen=True)
class Recoding:
    """What packing does to a block of the file, where it does more than move its units."""

    size: int  # Of the file's block.
    units: Callable[[FileBlock], Iterable[Value]]  # The packed ones, in order.
    num_blocks: int = 1  # The packed blocks that it becomes.


@dataclass(frozen=True)
class Floats:
    type_id: int
    size: int  # Of one weight.
    weight: Callable[[Block, int], Value]  # By its offset.
    block: int = 32
    recoding: None = None

    @property
    def units(self) -> tuple[int, ...]:
        return (self.size,) * self.block


@dataclass(frozen=True)
class Codes:
    type_id: int
    block: int  # Weights that share a factor. Activations are rounded in the same blocks.
    units: tuple[int, ...]  # The sizes of a packed block's parts.
    codes: Callable[[Block, int], Value]  # The bytes of weights 4i to 4i + 3.
    factor: Callable[[Block], Value]
    largest: int  # The most that `code - zero` can be, either way.
    zero: int = 0
    group: int = 32  # Weights that share a scale, and whose products are summed in one run.
    scale: Callable[[Block, int], Byte] | None = None  # Without it, and `min`, they are 1.
    min: Callable[[Block, int], Byte] | None = None
    min_factor: Callable[[Block], Value] | None = None
    # The weight that each code stands for, where another order decodes more cheaply than the
    # file's. The activations are then put in this order too.
    order: Sequence[int] = ()
    recoding: Recoding | None = None

    @property
    def num_groups(self) -> int:
        return self.block // self.group

    @property
    def is_signed(self) -> bool:
        """Codes that fill a byte come signed, as if their `zero` of 128 were taken off."""
        return self.zero == 128

    @property
    def has_zero(self) -> bool:
        """Whether the codes are unsigned, and stand for weights of either sign."""
        return self.zero > 0 and not self.is_signed

    def offset(self, isa: InstructionSet) -> int:
        """What each code is too high by, when a dot product of bytes gets it."""
        return isa.bias if self.is_signed else self.zero


Format = Floats | Codes


def words(count: int) -> tuple[int, ...]:
    return (4,) * count
