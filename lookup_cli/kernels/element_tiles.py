"""A tile's arithmetic where a product takes its word from any lane, as NEON's does.

One load then serves four products, so a few words of weights stay in registers while the tokens
pass by. The whole-number sums, and the order of the floats' operations, are those of tiles.py.
"""

from collections.abc import Iterator, Sequence

from lookup_cli.kernels import activations
from lookup_cli.kernels.code import Variable
from lookup_cli.kernels.isa import Words
from lookup_cli.kernels.values import F32, I8, I32, Lane, Value, vector
from lookup_cli.kernels.weight_blocks import Block, Codes, Floats, Format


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
