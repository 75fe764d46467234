"""A tile: a few vectors of packed rows, multiplied with a few tokens.

One lane is one row. Within a block all sums are whole numbers, and a lane adds its blocks in order.
So a token's result cannot depend on its neighbours, or on the instruction set.

One load then serves four products, so a few words of weights stay in registers while the tokens
pass by. The whole-number sums, and the order of the floats' operations, are those of tiles.py.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lookup_cli.kernels.ir.code import Code, Module, Variable
from lookup_cli.kernels.ir.isa import X86, InstructionSet, Words
from lookup_cli.kernels.ir.prefetching import spread_prefetches
from lookup_cli.kernels.ir.values import F32, I8, I16, I32, I64, POINTER, Array, Lane, Value, vector
from lookup_cli.kernels.matmul import activations
from lookup_cli.kernels.matmul.weight_blocks import Block, Byte, Codes, Floats, Format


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


class ElementStep:
    """One block of one vector of rows. `totals` has each token's result so far."""

    def __init__(
        self,
        block: Block,
        records: Sequence[Value],
        totals: Sequence[Variable],
        prefetches: Iterator[None],
        spare: Value,
    ) -> None:
        """`spare` is room for a vector, where `totals` are in registers."""
        self._spare = spare
        self._isa, self._block, self._records, self._totals = block.isa, block, records, totals
        self._prefetches, self._words = prefetches, vector(I32, block.isa.lanes)

    def add(self, format_: Format) -> None:
        if isinstance(format_, Floats):
            self._add_floats(format_)
        elif format_.num_groups > 1:
            self._add_groups(format_)
        else:
            self._add_one_group(format_)

    def _add_floats(self, format_: Floats) -> None:
        sums = [record.zeros(self._words).view(F32) for record in self._records]
        for first in range(0, format_.block, 4):
            next(self._prefetches)
            rows = [format_.weight(self._block, (first + n) * format_.size) for n in range(4)]
            for token, record in enumerate(self._records):
                floats = (record + 4 * first).load(vector(F32, 4))
                for place, row in enumerate(rows):
                    sums[token] = row.fma(Lane(floats, place), sums[token]).pinned()
        for total, value in zip(self._totals, sums, strict=True):
            total.value += value

    def _add_one_group(self, format_: Codes) -> None:
        """The sums start from `activations.FLOAT_BASE`, so they need no conversion to floats."""
        rows, factor = self._codes(format_, 0), format_.factor(self._block).pinned()
        min_factor = format_.min_factor and (-format_.min_factor(self._block)).pinned()
        # The base times a factor of 16 bits is exact, so one fused operation can take the base off
        # and multiply. That overwrites its addend, which a load renews more cheaply than a copy.
        is_fused = format_.units[0] == 2
        if is_fused:
            self._spare.store(factor * -activations.FLOAT_BASE)
        for record, total in zip(self._records, self._totals, strict=True):
            start = (record + activations.start_offset(format_)).load(self._words)
            based = self._dot(start, rows, record).view(F32)
            if is_fused:
                value = based.fma(factor, self._spare.load(factor.type))
            else:
                value = (based - activations.FLOAT_BASE) * factor
            if min_factor is not None:
                value = min_factor.fma(self._float(record, activations.sums_offset(format_)), value)
            total.value = value.fma(self._float(record, format_.block), total.value).pinned()

    def _add_groups(self, format_: Codes) -> None:
        """A token's dot products run on through the groups, which saves clearing them.

        So each group's running sum is weighed by its scale less the next group's.
        """
        block, num_groups = self._block, format_.num_groups
        running = [record.zeros(self._words) for record in self._records]
        sums = running.copy() if format_.scale else running
        changes = self._scale_changes(format_)
        for group in range(num_groups):
            change = next(changes, None)
            rows = self._codes(format_, group, format_.offset(self._isa))
            for token, record in enumerate(self._records):
                running[token] = self._dot(running[token], rows, record + group * format_.group)
                if change is not None:
                    scaled = running[token] * change
                    sums[token] = (sums[token] + scaled if group else scaled).pinned()
        factor = format_.factor(block).pinned()
        if format_.min and format_.min_factor:
            mins = [format_.min(block, group)[0].pinned() for group in range(0, num_groups, 4)]
            min_factor = (-format_.min_factor(block)).pinned()
        for token, (record, total) in enumerate(zip(self._records, self._totals, strict=True)):
            value = sums[token].to(F32) * factor
            if format_.min:
                value = self._sum_mins(format_, mins, record).fma(min_factor, value)
            total.value = value.fma(self._float(record, format_.block), total.value).pinned()

    def _scale_changes(self, format_: Codes) -> Iterator[Value]:
        """Yield each group's scale less the next one's. A type without scales yields nothing."""
        if not format_.scale:
            return
        earlier = None
        for group in range(format_.num_groups):
            word, place = format_.scale(self._block, group)
            if not place:  # The groups after it have their scales in the same word.
                shared = word.pinned()
            scale = (shared << 24 - 8 * place).signed_shift(24).pinned()
            if earlier is not None:
                yield (earlier - scale).pinned()
            earlier = scale
        yield scale

    def _sum_mins(self, format_: Codes, mins: list[Value], record: Value) -> Value:
        """The record has the groups' sums as bytes: first the high ones, and then the low."""
        words = Words(self._isa, record + activations.sums_offset(format_))
        total = record.zeros(self._words)
        for n, row in enumerate(mins * 2):
            total = total << activations.LOW_BITS if n == len(mins) else total
            total = self._isa.dot_bytes(total, row, words[n]).pinned()
        return total.to(F32)

    def _codes(self, format_: Codes, group: int, offset: int = 0) -> list[Value]:
        rows = []
        for i in range(group * format_.group // 4, (group + 1) * format_.group // 4):
            next(self._prefetches)
            rows.append((format_.codes(self._block, i).view(I8) - offset).view(I32).pinned())
        return rows

    def _dot(self, total: Value, rows: list[Value], address: Value) -> Value:
        words = Words(self._isa, address)
        for i, row in enumerate(rows):
            total = self._isa.dot_bytes(total, row, words[i]).pinned()
        return total

    def _float(self, record: Value, offset: int) -> Value:
        return (record + offset).load(F32).splat(self._isa.lanes)
