"""Turning one head of a block of cells into floats, once for all queries."""

from collections.abc import Callable
from dataclasses import dataclass

from lookup_cli.kernels.code import Code
from lookup_cli.kernels.ggml import F16_TYPE, Q8_0_TYPE
from lookup_cli.kernels.values import F16, F32, I8, I32, I64, VOID, Array, Value, vector

Reader = Callable[[Value, Value, int], Value]  # A row, a place in it, and how many floats.
_WIDEST = 16


def _read_f16(row: Value, place: Value, lanes: int) -> Value:
    return (row + 2 * place).load(vector(F16, lanes)).to(F32)


def _read_q8_0(row: Value, place: Value, lanes: int) -> Value:
    block = row + place // 32 * 34
    codes = (block + 2 + place % 32).load(vector(I8, lanes))
    return codes.to(I32).to(F32) * block.load(F16).splat(lanes).to(F32)


_READERS: dict[int, Reader] = {F16_TYPE: _read_f16, Q8_0_TYPE: _read_q8_0}


@dataclass(frozen=True)
class Head:
    """A head of keys or of values."""

    type_id: int
    size: int
    num_bytes: int

    @property
    def padded_size(self) -> int:
        return -(-self.size // _WIDEST) * _WIDEST

    @property
    def reader(self) -> Reader | None:
        """Other types and odd sizes are widened by ggml, row by row."""
        return _READERS.get(self.type_id) if self.size == self.padded_size else None


@dataclass(frozen=True)
class CellBlock:
    """Two vectors' worth of cells."""

    code: Code
    head: Head
    lanes: int
    first_row: Value  # Of this head, in cell 0.
    stride: Value
    cells: Array
    widen: Value

    def write_rows(self, target: Value) -> None:
        """[cell][padded size]"""
        head, lanes = self.head, self.lanes
        for index in self.code.range(0, 2 * lanes):
            row, floats = self._row(index), target + index * (4 * head.padded_size)
            if head.reader:
                for place in range(0, head.size, lanes):
                    (floats + 4 * place).store(head.reader(row, self.code.integer(place), lanes))
            else:
                padding = self.code.constant(vector(F32, _WIDEST), 0)
                (floats + 4 * (head.padded_size - _WIDEST)).store(padding)
                self.widen.call(VOID, row, floats, self.code.integer(head.size))

    def write_columns(self, target: Value, spare: Value) -> None:
        """[padded size][cell]"""
        code, head, lanes = self.code, self.head, self.lanes
        if not head.reader:
            self.write_rows(spare)
        for first in code.range(0, 2 * lanes, lanes):
            for place in code.range(0, head.padded_size, lanes):
                square = [
                    head.reader(self._row(first + n), place, lanes)
                    if head.reader
                    else Array(spare, vector(F32, lanes))[
                        ((first + n) * head.padded_size + place) // lanes
                    ]
                    for n in range(lanes)
                ]
                corner = target + 4 * (place * 2 * lanes + first)
                for n, column in enumerate(_transposed(square)):
                    (corner + 8 * lanes * n).store(column)

    def prefetch_next(self) -> None:
        for index in self.code.range(2 * self.lanes, 4 * self.lanes):
            row = self._row(index)
            for offset in range(0, self.head.num_bytes, 64):
                (row + offset).prefetch(2)

    def _row(self, index: Value) -> Value:
        return self.first_row + self.cells[index].to(I64) * self.stride


def _transposed(rows: list[Value]) -> list[Value]:
    """First within each four lanes, and then between them, as the processor's shuffles go."""
    lanes = len(rows)
    fours = range(0, lanes, 4)

    def mix(one: Value, other: Value, pattern: tuple[int, ...]) -> Value:
        return one.shuffled(
            [four + at % 4 + at // 4 * lanes for four in fours for at in pattern], other
        )

    mixed: list[Value] = []
    for first in fours:
        a, b, c, d = rows[first : first + 4]
        for pattern in ((0, 4, 1, 5), (2, 6, 3, 7)):
            left, right = mix(a, b, pattern).pinned(), mix(c, d, pattern).pinned()
            mixed += [mix(left, right, half).pinned() for half in ((0, 1, 4, 5), (2, 3, 6, 7))]
    for _ in range(lanes.bit_length() - 3):
        mixed = [
            mixed[first + n]
            .shuffled(
                [8 * (at // 4) + 4 * odd + at % 4 for at in range(lanes)], mixed[first + n + 4]
            )
            .pinned()
            for odd in (0, 1)
            for first in range(0, lanes, 8)
            for n in range(4)
        ]
    return mixed
