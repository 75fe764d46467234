"""Exact sums of whole weights times whole values.

The quick way multiplies 16 bits by 16 into sums of 32. Before those could overflow, they are
carried into 64 bits. A weight that is too heavy for the quick way is added there at once. So the
result is the same whole number, however the cells fall into blocks and threads.
"""

from lookup_cli.kernels.cache_rows import LARGEST_VALUE
from lookup_cli.kernels.cell_blocks import BLOCK, CellBlocks
from lookup_cli.kernels.code import Code, Scratch
from lookup_cli.kernels.isa import InstructionSet
from lookup_cli.kernels.values import F32, I16, I32, I64, Array, Value, vector

_LARGEST_SHORT = 2**15 - 1


class ValueSums:
    def __init__(
        self, code: Code, isa: InstructionSet, blocks: CellBlocks, scratch: Scratch, max_rows: Value
    ) -> None:
        self._code, self._isa, self._blocks = code, isa, blocks
        self._size = blocks.mixing.num_lanes
        self._limit = (2**31 - 1) // (LARGEST_VALUE + 1)  # For weights, in all.
        self._weights = scratch.take(2 * BLOCK * max_rows)
        self._pending = Array(scratch.take(4 * max_rows), I32)  # The weights in the quick sums.
        self._quick = scratch.take(4 * self._size * max_rows)
        self._exact = scratch.take(8 * self._size * max_rows)

    def clear(self, row: Value) -> None:
        self._pending[row] = 0
        for first in range(0, self._size, self._isa.lanes):
            self._quick_of(row)[first // self._isa.lanes] = 0
            self._exact_of(row)[first // self._isa.lanes] = 0

    def set_weights(self, row: Value, floats: Value, scale: Value, values: Value) -> None:
        """Round a row's weights for a block, whose values are laid out at `values`."""
        code, whole = self._code, vector(I32, self._isa.lanes)
        given = Array(floats, vector(F32, self._isa.lanes))
        parts = [given[n].fma(scale, 0.5).to(I32) for n in range(BLOCK // self._isa.lanes)]
        target = self._weights + row * (2 * BLOCK)
        total = code.variable(self._store(parts, target))
        with code.when(total.value > self._limit):
            kept = Array(code.stack(4 * BLOCK), whole)
            for n, part in enumerate(parts):
                kept[n] = part
            self._add_heavy_weights(row, Array(kept.address, I32), values)
            total.value = self._store([kept[n] for n in range(len(parts))], target)
        with code.when(self._pending[row] + total.value > self._limit):
            self.carry(row)
        self._pending[row] += total.value

    def add(self, first_row: Value, num_rows: Value, values: Value, ahead: Value) -> None:
        """Add the block's values, for rows whose weights have been set."""
        weights, sums = self._weights + first_row * (2 * BLOCK), self._quick_of(first_row).address
        self._blocks.mixing.multiply(self._code, values, weights, num_rows, sums, ahead)

    def carry(self, row: Value) -> None:
        quick, exact = self._quick_of(row), self._exact_of(row)
        for n in range(self._size // self._isa.lanes):
            exact[n] += quick[n].to(I64)
            quick[n] = 0
        self._pending[row] = 0

    def merge(self, row: Value, offset: Value) -> None:
        """Add the row's sums from the thread whose work buffer lies `offset` bytes further."""
        own = self._exact_of(row)
        other = Array(own.address + offset, vector(I64, self._isa.lanes))
        for n in range(self._size // self._isa.lanes):
            own[n] += other[n]

    def write(self, row: Value, scale: Value, target: Value) -> None:
        lanes, size = self._isa.lanes, self._blocks.values.size
        for first in range(0, size, lanes):
            # AVX2 cannot convert 64 bits, and every instruction set must round alike.
            whole = self._exact_of(row)[first // lanes]
            high, low = (part.to(I32).to(F32) for part in (whole >> 20, whole & 2**20 - 1))
            result = high.fma(2**20, low) * scale
            (target + 4 * first).store(result.shuffled(range(min(lanes, size - first))))

    def _store(self, parts: list[Value], target: Value) -> Value:
        """Store the weights as 16 bits. Return their sum, or more than the limit on overflow."""
        total, bits = parts[0], parts[0]
        for part in parts[1:]:
            total, bits = total + part, bits | part
        for n, (one, other) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
            both = one.view(I16).shuffled(range(0, 4 * self._isa.lanes, 2), other.view(I16))
            (target + 4 * self._isa.lanes * n).store(both)
        return (bits > _LARGEST_SHORT).choose(total.like(self._limit + 1), total).reduced("add")

    def _add_heavy_weights(self, row: Value, weights: Array, values: Value) -> None:
        """Add each heavy cell's values to the exact sums, and set its weight to 0."""
        code, exact = self._code, self._exact_of(row)
        heaviest = min(_LARGEST_SHORT, self._limit // BLOCK)
        left = code.variable((weights.address.load(vector(I32, BLOCK)) > heaviest).view(I64))
        with code.loop() as loop:
            loop.go_on_if(left.value.differs(0))
            cell = left.value.lowest_bit()
            for n, part in enumerate(self._blocks.values_of(values, cell)):
                exact[n] += part.to(I64) * weights[cell].splat(self._isa.lanes).to(I64)
            weights[cell] = 0
            left.value &= left.value - 1

    def _quick_of(self, row: Value) -> Array:
        return Array(self._quick + row * (4 * self._size), vector(I32, self._isa.lanes))

    def _exact_of(self, row: Value) -> Array:
        return Array(self._exact + row * (8 * self._size), vector(I64, self._isa.lanes))
