"""Attention's softmax, in a form whose result is the same in any order of cells and threads.

A *row* is one token's query in one head. Scores are logarithms to the base 2. All that a row takes
from its cells together is a maximum or a sum of whole numbers, and neither depends on an order.

A cell's weight includes the step of its values. Weights are then scaled so that their mean is
fixed, not their maximum, and so a long tail behind one strong cell keeps its mass.
"""

import ctypes
from collections.abc import Iterator, Sequence
from ctypes import c_float, c_int64

from lookup_cli.kernels.cell_blocks import BLOCK
from lookup_cli.kernels.code import Code, Scratch
from lookup_cli.kernels.exponentials import LOG2_E, QUICK_TERMS, power_of_two, tanh
from lookup_cli.kernels.isa import InstructionSet
from lookup_cli.kernels.values import F32, I32, I64, Array, Struct, Value, vector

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
