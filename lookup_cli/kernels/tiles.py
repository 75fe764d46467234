"""A tile: a few vectors of packed rows, multiplied with a few tokens.

One lane is one row. Within a block all sums are whole numbers, and a lane adds its blocks in order.
So a token's result cannot depend on its neighbours, or on the instruction set.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lookup_cli.kernels import activations
from lookup_cli.kernels.code import Code, Module, Variable
from lookup_cli.kernels.element_tiles import ElementStep
from lookup_cli.kernels.isa import X86, InstructionSet
from lookup_cli.kernels.prefetching import spread_prefetches
from lookup_cli.kernels.values import F32, I8, I16, I32, I64, POINTER, Array, Value, vector
from lookup_cli.kernels.weight_blocks import Block, Byte, Codes, Floats, Format


class Place(NamedTuple):
    token: int
    part: int  # Which vector of rows.


Sums = dict[Place, Value]


def write_tile(module: Module, isa: InstructionSet, format_: Format, num_tokens: int) -> Code:
    """tile(weights, number of blocks, each token's records, results, ahead, pace)

    For each cache line of weights that it reads, it prefetches `ahead`, and moves that by `pace`.
    """
    code = Code(module, f"tile_{num_tokens}", [POINTER, I64, POINTER, POINTER, POINTER, I64])
    weights, num_blocks, columns, results, ahead, pace = code.args
    num_parts, floats = isa.tile[0], vector(F32, isa.lanes)
    size = sum(format_.units) * isa.tile_rows
    totals = Array(results, floats)
    for index in range(num_tokens * num_parts):
        totals[index] = 0
    block = code.variable(weights)
    records = [code.variable(Array(columns, POINTER)[token]) for token in range(num_tokens)]
    next_ahead = code.variable(ahead)
    sums = [Variable(totals.at(index), floats) for index in range(num_tokens * num_parts)]
    # With short blocks, results stay in registers where there are enough of those.
    is_kept = isa.by_element and isinstance(format_, Codes) and format_.num_groups == 1
    if is_kept:
        sums = [code.variable(code.constant(floats, 0)) for _ in sums]
    for _ in code.range(0, num_blocks):
        blocks = [Block(isa, block.value, part) for part in range(num_parts)]
        own = [record.value for record in records]
        num_turns = format_.block // 4 * (num_parts if isa.by_element else 1)
        prefetches = spread_prefetches(next_ahead.value, pace, size, num_turns)
        if isa.by_element:
            for part, rows in enumerate(blocks):
                ElementStep(rows, own, sums[part::num_parts], prefetches, results).add(format_)
        elif isinstance(format_, Floats):
            _Step(code, isa, blocks, own, prefetches).add_floats(format_, totals)
        else:
            _Step(code, isa, blocks, own, prefetches).add_codes(format_, totals)
        block.value += size
        next_ahead.value += pace * size >> 6
        for record in records:
            record.value += activations.record_size(format_, isa)
    for index, total in enumerate(sums if is_kept else ()):
        totals[index] = total.value
    return code.finish()


class _Step:
    """One block of a tile, where each product needs its word in all lanes."""

    def __init__(
        self,
        code: Code,
        isa: InstructionSet,
        blocks: Sequence[Block],
        records: Sequence[Value],
        prefetches: Iterator[None],
    ) -> None:
        self._isa, self._blocks, self._records = isa, blocks, records
        self._prefetches = prefetches
        self._places = [Place(t, part) for t in range(len(records)) for part in range(len(blocks))]
        self._zeros = code.constant(vector(I32, isa.lanes), 0)

    def add_floats(self, format_: Floats, totals: Array) -> None:
        sums = dict.fromkeys(self._places, self._zeros.view(F32))
        for i in range(format_.block):
            if i % 4 == 0:
                next(self._prefetches)
            rows = [format_.weight(block, i * format_.size) for block in self._blocks]
            for at, word in self._words(4 * i):
                sums[at] = rows[at.part].fma(word.view(F32), sums[at]).pinned()
        for index, at in enumerate(self._places):
            totals[index] += sums[at]

    def add_codes(self, format_: Codes, totals: Array) -> None:
        sum_group = self._sum_with_vnni if self._isa.has_byte_dots else self._sum_in_pairs
        sums = dict.fromkeys(self._places, self._zeros)
        for group in range(format_.num_groups):
            sums = sum_group(format_, group, sums)
        mins = self._sum_mins(format_) if format_.min_factor else {}
        factors = [format_.factor(block) for block in self._blocks]
        min_factors = [-format_.min_factor(b) for b in self._blocks] if format_.min_factor else []
        for index, (at, step) in enumerate(self._words(format_.block)):
            value = sums[at].to(F32) * factors[at.part]
            if mins:
                value = mins[at].fma(min_factors[at.part], value)
            totals[index] = value.fma(step.view(F32), totals[index])

    def _sum_with_vnni(self, format_: Codes, group: int, totals: Sums) -> Sums:
        sums = self._starts(format_, group) or dict.fromkeys(self._places, self._zeros)
        for i, rows in self._codes(format_, group):
            rows = [row ^ 0x80808080 for row in rows] if format_.is_signed else rows
            for at, word in self._words(4 * i):
                sums[at] = self._isa.dot_bytes(sums[at], rows[at.part], word).pinned()
        if not format_.scale:
            return {at: (totals[at] + sums[at]).pinned() for at in sums} if group else sums
        scales = [_as_word(format_.scale(block, group)) for block in self._blocks]
        return {at: (totals[at] + sums[at] * scales[at.part]).pinned() for at in self._places}

    def _sum_in_pairs(self, format_: Codes, group: int, totals: Sums) -> Sums:
        """Sum in 16 bits for as long as the result is sure to fit. On the way it may wrap."""
        run = max(1, 32767 // (2 * format_.largest * activations.LARGEST))
        run, last = 1 << run.bit_length() - 1, (group + 1) * format_.group // 4 - 1
        if format_.has_zero:  # The rounding of the activations sees to it that a group fits.
            run = format_.group // 4
        sums = {} if format_.is_signed else self._starts(format_, group)
        scales = [self._zeros.like(0x10001)] * len(self._blocks)
        if format_.scale:
            scales = [_as_shorts(*[format_.scale(block, group)] * 2) for block in self._blocks]
        totals, isa = dict(totals), self._isa
        assert isinstance(isa, X86)
        for i, rows in self._codes(format_, group):
            sizes = [isa.with_signs(row, row) for row in rows] if format_.is_signed else rows
            for at, word in self._words(4 * i):
                word = isa.with_signs(word, rows[at.part]) if format_.is_signed else word
                pairs = isa.pair_products(sizes[at.part], word)
                pairs = sums.pop(at).view(I16) + pairs if at in sums else pairs
                if i == last or (i + 1) % run == 0:
                    totals[at] = isa.dot_shorts(totals[at], pairs, scales[at.part]).pinned()
                else:
                    sums[at] = pairs.pinned()
        return totals

    def _sum_mins(self, format_: Codes) -> Sums:
        offset = activations.sums_offset(format_)
        if not format_.min:
            return {at: word.view(F32) for at, word in self._words(offset)}
        sums = dict.fromkeys(self._places, self._zeros)
        for first in range(0, format_.num_groups, 2):
            mins = [_as_shorts(*(format_.min(b, first + n) for n in (0, 1))) for b in self._blocks]
            for at, word in self._words(offset + 2 * first):
                sums[at] = self._isa.dot_shorts(sums[at], mins[at.part], word).pinned()
        return {at: total.to(F32) for at, total in sums.items()}

    def _codes(self, format_: Codes, group: int) -> Iterator[tuple[int, list[Value]]]:
        for i in range(group * format_.group // 4, (group + 1) * format_.group // 4):
            next(self._prefetches)
            yield i, [format_.codes(block, i) for block in self._blocks]

    def _starts(self, format_: Codes, group: int) -> Sums:
        """What the sums start from, to make up for the codes' zero."""
        offset = activations.sums_offset(format_) + 4 * group
        return dict(self._words(offset)) if format_.zero else {}

    def _words(self, offset: int) -> Iterator[tuple[Place, Value]]:
        """Four bytes of each token's record, in every lane. Each is loaded just before its use."""
        for token, record in enumerate(self._records):
            word = (record + offset).load(I32).splat(self._isa.lanes)
            for part in range(len(self._blocks)):
                yield Place(token, part), word


def _as_word(byte: Byte) -> Value:
    word, place = byte
    return (word << 24 - 8 * place).signed_shift(24)


def _as_shorts(low: Byte, high: Byte) -> Value:
    """Two bytes of one word, as its two halves."""
    word = low[0].view(I8)
    places = (low[1], low[1], high[1], high[1])
    picked = word.shuffled([first + at for first in range(0, word.type.count, 4) for at in places])
    return picked.view(I16).signed_shift(8)
