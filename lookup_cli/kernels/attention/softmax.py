"""Attention's softmax and its sums of values, which are the same in any order of cells.

The quick way multiplies 16 bits by 16 into sums of 32. Before those could overflow, they are
carried into 64 bits. A weight that is too heavy for the quick way is added there at once. So the
result is the same whole number, however the cells fall into blocks and threads.

A *row* is one token's query in one head. Scores are logarithms to the base 2. All that a row takes
from its cells together is a maximum or a sum of whole numbers, and neither depends on an order.

A cell's weight includes the step of its values. Weights are then scaled so that their mean is
fixed, not their maximum, and so a long tail behind one strong cell keeps its mass.
"""

import ctypes
from collections.abc import Iterator, Sequence
from ctypes import c_float, c_int64

from lookup_cli.kernels.attention.cache_rows import LARGEST_VALUE
from lookup_cli.kernels.attention.cell_blocks import BLOCK, CellBlocks
from lookup_cli.kernels.ir.code import LOG2_E, QUICK_TERMS, Code, Scratch, power_of_two, tanh
from lookup_cli.kernels.ir.isa import InstructionSet
from lookup_cli.kernels.ir.values import F32, I16, I32, I64, Array, Struct, Value, vector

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


_LOWEST = -1e30
# The likeliest cell counts 2**28 in a total, so eight of them still fit 32 bits.
_TOP_BITS, _MOST_SUMMED = 28, 8
# At this mean, rounding the weights errs less than F16 does, and two blocks fit a sum of 32 bits.
_MEAN_WEIGHT, _MAX_COUNTED = 1920, 1 << 20


class _Row(ctypes.Structure):
    """The first five fields are what a thread found in its own cells. The rest are the team's."""

    _fields_ = (
        ("own_top", c_float),  # The largest score,
        ("own_weighted_top", c_float),  # and the largest with the logarithm of the values' step.
        ("own_count", c_int64),
        ("own_total", c_int64),
        ("own_weighted_total", c_int64),
        ("top", c_float),
        ("factor", c_float),  # It brings the largest weight to 2**_TOP_BITS.
        ("count", c_int64),
        ("total", c_float),
        ("scale", c_float),  # From weights to whole numbers.
    )


class Softmax:
    def __init__(self, code: Code, isa: InstructionSet, scratch: Scratch, max_rows: Value) -> None:
        self._code, self._lanes = code, isa.lanes
        self._floats, self._longs = vector(F32, isa.lanes), vector(I64, isa.lanes // 2)
        self._rows = scratch.take(ctypes.sizeof(_Row) * max_rows)
        # For each row, lane by lane: the two tops, and the two totals.
        self._tops = Array(scratch.take(8 * isa.lanes * max_rows), self._floats)
        self._totals = Array(scratch.take(8 * isa.lanes * max_rows), self._longs)

    def start(self, row: Value, count: Value) -> None:
        self._row(row).place("own_count").store(count)
        for which in (0, 1):
            self._tops[2 * row + which], self._totals[2 * row + which] = _LOWEST, 0

    def take_scores(
        self, row: Value, scores: Sequence[Value], log_steps: Value, kept: Value
    ) -> None:
        """Note a block's scores, and keep them for `weigh`."""
        top, weighted_top = self._tops[2 * row], self._tops[2 * row + 1]
        for n, score in enumerate(scores):
            Array(kept, self._floats)[n] = score
            top = score.at_least(top)
            weighted_top = (score + Array(log_steps, self._floats)[n]).at_least(weighted_top)
        self._tops[2 * row], self._tops[2 * row + 1] = top, weighted_top

    def publish_tops(self, row: Value) -> None:
        for which, name in enumerate(("own_top", "own_weighted_top")):
            self._row(row).place(name).store(self._tops[2 * row + which].reduced("fmax"))

    def gather_tops(self, row: Value, members: Iterator[Value]) -> None:
        """`members` gives the offset of each team member's work buffer."""
        code, own = self._code, self._row(row)
        top, weighted_top = (code.variable(code.constant(F32, _LOWEST)) for _ in range(2))
        count = code.variable(0)
        for offset in members:
            other = Struct(own.address + offset, _Row)
            top.value = other.own_top.at_least(top.value)
            weighted_top.value = other.own_weighted_top.at_least(weighted_top.value)
            count.value += other.own_count
        own.place("top").store(top.value)
        own.place("factor").store(power_of_two((top.value - weighted_top.value).at_most(60)))
        own.place("count").store(count.value)

    def weigh(self, row: Value, kept: Value, steps: Value) -> None:
        """Replace a block's scores by their weights."""
        own, scores = self._row(row), Array(kept, self._floats)
        top, factor = own.top, own.factor
        num_vectors = BLOCK // self._lanes
        for first in range(0, num_vectors, _MOST_SUMMED):
            totals = [kept.zeros(vector(I32, self._lanes))] * 2
            for n in range(first, min(first + _MOST_SUMMED, num_vectors)):
                share = power_of_two(scores[n] - top, times_two_to=_TOP_BITS, terms=QUICK_TERMS)
                scores[n] = weight = share * Array(steps, self._floats)[n] * factor
                totals = [totals[0] + (share + 0.5).to(I32), totals[1] + weight.to(I32)]
            for which, total in enumerate(totals):
                pairs = total.view(I64)
                self._totals[2 * row + which] += (pairs & 0xFFFFFFFF) + (pairs >> 32)

    def publish_totals(self, row: Value) -> None:
        for which, name in enumerate(("own_total", "own_weighted_total")):
            self._row(row).place(name).store(self._totals[2 * row + which].reduced("add"))

    def gather_totals(self, row: Value, members: Iterator[Value]) -> None:
        own, total, weighted_total = self._row(row), self._code.variable(0), self._code.variable(0)
        for offset in members:
            other = Struct(own.address + offset, _Row)
            total.value += other.own_total
            weighted_total.value += other.own_weighted_total
        wanted = own.count.at_least(1).at_most(_MAX_COUNTED) * _MEAN_WEIGHT
        own.place("total").store(total.value.at_least(1).to(F32))
        own.place("scale").store(wanted.to(F32) / weighted_total.value.at_least(1).to(F32))

    def scale(self, row: Value) -> Value:
        return self._row(row).scale

    def add_sink(self, row: Value, score: Value) -> None:
        """A sink is a cell with no values."""
        own = self._row(row)
        exponent = (score * LOG2_E - own.top).at_most(60)
        own.place("total").store(own.total + power_of_two(exponent, times_two_to=_TOP_BITS))

    def result_scale(self, row: Value) -> Value:
        """Return what turns the row's whole-number sums into its result."""
        own = self._row(row)
        return own.total.like(1) / own.total / (own.scale * own.factor)

    def _row(self, row: Value) -> Struct:
        return Struct(self._rows + row * ctypes.sizeof(_Row), _Row)


def capped(score: Value, cap: Value) -> Value:
    """`score` is in units of the cap."""
    return tanh(score) * (cap * LOG2_E)


def biased(score: Value, bias: Value, slope: Value) -> Value:
    return (bias < _LOWEST).choose(bias, bias.fma(slope * LOG2_E, score))
