"""Attention that reads the KV cache once for all tokens, and gives each the bits it gets alone.

A *row* is one token's query in one head. The first pass scores all cells, with a cell in each lane.
The second adds their values in the order of writing, with a dimension in each lane. Weights are
whole numbers, so their total is the same in any order, and a hidden cell adds exactly nothing.
"""

from collections.abc import Iterator

from lookup_cli.kernels.cells import WriteLog, watch_writes
from lookup_cli.kernels.code import Code, Module, Scratch
from lookup_cli.kernels.exponentials import LOG2_E, power_of_two, tanh
from lookup_cli.kernels.ggml import Tensor
from lookup_cli.kernels.hook import Thread, write_methods
from lookup_cli.kernels.isa import InstructionSet
from lookup_cli.kernels.values import F32, I32, I64, POINTER, Array, Struct, Value, vector
from lookup_cli.kernels.visibility import Visible, group_end
from lookup_cli.kernels.widening import CellBlock, Head

_WEIGHT_BITS = 30  # The likeliest cell's weight is 2**30.
_LOWEST = -1e30
_MAX_TOKENS = 32  # In a group.
_MIN_ROWS, _MAX_ROWS, _MAX_SCORES = 16, 128, 1 << 21  # What a thread holds at once.


def write_attention(module: Module, isa: InstructionSet, keys: Head, values: Head) -> None:
    def work_size(code: Code, claim: Value, num_threads: Value, op: Struct) -> Value:
        nowhere = code.constant(POINTER, 0)
        return num_threads * _Attention(code, isa, keys, values, claim, op, nowhere).work_size

    def compute(code: Code, claim: Value, thread: Thread, op: Struct) -> None:
        work = thread.work + thread.number * work_size(code, claim, code.integer(1), op)
        _Attention(code, isa, keys, values, claim, op, work).run(thread)

    write_methods(module, work_size, compute, watch_writes)


class _Attention:
    def __init__(
        self,
        code: Code,
        isa: InstructionSet,
        keys: Head,
        values: Head,
        claim: Value,
        op: Struct,
        work: Value,
    ) -> None:
        self._code, self._isa, self._op = code, isa, op
        self._key_head, self._value_head = keys, values
        self._q, self._k, self._v, self._mask = (Struct(op.src[n], Tensor) for n in range(4))
        self._log = WriteLog(code, claim)
        self._floats, self._block = vector(F32, isa.lanes), 2 * isa.lanes
        self._scale, self._max_bias, self._cap = (op.op_params[n].view(F32) for n in range(3))
        self._num_heads = self._q.ne[2]
        self._share = self._num_heads // self._k.ne[2]

        room = self._mask.ne[0].rounded_up(self._block)
        rows = (code.integer(_MAX_SCORES) // room).at_least(_MIN_ROWS).at_most(_MAX_ROWS)
        self._max_rows = rows = rows.at_most(self._q.ne[1] * self._num_heads)
        self._max_tokens = (rows // self._share).at_least(1).at_most(_MAX_TOKENS)
        scratch = Scratch(work)
        self._visible = Visible(code, scratch, self._log, self._mask, self._max_tokens, self._block)
        self._queries = scratch.take(rows * 4 * keys.size)
        self._slopes = Array(scratch.take(rows * 4), F32)
        self._tops = Array(scratch.take(rows * 4 * isa.lanes), self._floats)
        self._totals = Array(scratch.take(rows * 4 * isa.lanes), vector(I64, isa.lanes // 2))
        self._sums = scratch.take(rows * 4 * values.padded_size)
        widest = 4 * self._block * max(keys.padded_size, values.padded_size)
        self._wide, self._spare = scratch.take(widest), scratch.take(widest)
        self._scores = Array(scratch.take(rows * 4 * room), self._floats)
        self.work_size = scratch.size

    def run(self, thread: Thread) -> None:
        """Threads take groups of tokens in turn. If those are few, they split a group's heads."""
        code, q, mask = self._code, self._q, self._mask
        num_groups = q.ne[3] * q.ne[1].divided_up(self._max_tokens)
        is_few = num_groups < 4 * thread.count
        num_parts = is_few.choose(thread.count.at_most(self._num_heads), 1)
        turn = code.variable(0)
        for slice_ in code.range(0, q.ne[3]):
            rows, first = mask.data + slice_ % mask.ne[3] * mask.nb[3], code.variable(0)
            with code.loop() as loop:
                start = first.value
                loop.go_on_if(start < q.ne[1])
                most = (start + self._max_tokens).at_most(q.ne[1])
                first.value = group_end(code, mask, rows, start, most)
                part = (thread.number + thread.count - turn.value) % thread.count
                turn.value = (turn.value + num_parts) % thread.count
                with code.when(part < num_parts):
                    self._slice, self._first_token = slice_, start
                    self._num_tokens = first.value - start
                    heads = (self._num_heads * (part + n) // num_parts for n in (0, 1))
                    self._attend_group(rows + start * mask.nb[1], *heads)

    def _attend_group(self, mask_rows: Value, first_head: Value, last_head: Value) -> None:
        code, cell_of = self._code, self._code.variable(self._op.src[5])
        with code.when(cell_of.value.differs(0)):
            lists = Struct(cell_of.value, Tensor)
            cell_of.value = lists.data + self._slice * lists.nb[1]
        num_blocks = self._visible.find(mask_rows, self._num_tokens, cell_of.value)
        at_once = self._max_rows // self._num_tokens
        at_once = (at_once > self._share).choose(at_once // self._share * self._share, at_once)
        for head in code.range(first_head, last_head, at_once):
            self._heads = head, (head + at_once).at_most(last_head)
            self._num_rows = (self._heads[1] - head) * self._num_tokens
            self._start_rows()
            for block in code.range(0, num_blocks):
                self._score(block)
            self._find_tops()
            for block in code.range(0, num_blocks):
                self._weigh(block)
            self._finish_rows()

    def _start_rows(self) -> None:
        code, q, size = self._code, self._q, self._key_head.size
        scale = self._cap.differs(0).choose(self._scale / self._cap, self._scale)
        for row, head, token in self._rows():
            query = q.data + token * q.nb[1] + head * q.nb[2] + self._slice * q.nb[3]
            (self._queries + row * (4 * size)).store(query.load(vector(F32, size)) * scale)
            self._slopes[row] = 1
            with code.when(self._max_bias > 0):
                self._slopes[row] = self._slope(head)
            self._tops[row], self._totals[row] = _LOWEST, 0
            for sink in self._sink(head):
                self._tops[row] = sink.at_least(_LOWEST).splat(self._isa.lanes)
            size_of_sums = self._value_head.padded_size
            self._sums_of(row).store(code.constant(vector(F32, size_of_sums), 0))

    def _score(self, block: Value) -> None:
        code, size = self._code, self._key_head.size
        for cells, start, stop in self._each_head(block, self._k, self._key_head, "widen_keys"):
            cells.write_columns(self._wide, self._spare)
            for row, count in self._bundles(start, stop, self._isa.attention_rows):
                zeros = code.constant(self._floats, 0)
                sums = [code.variable(zeros) for _ in range(2 * count)]
                queries = Array(self._queries + row * (4 * size), F32)
                for place in code.range(0, size):
                    keys = [Array(self._wide, self._floats)[2 * place + n] for n in (0, 1)]
                    for n in range(count):
                        query = (queries.at(place) + 4 * size * n).load(F32)
                        for key, total in zip(keys, sums[2 * n :], strict=False):
                            total.value = key.fma(query, total.value)
                for n, total in enumerate(sums):
                    self._scores_of(block, row)[n] = total.value
        for row in code.range(0, self._num_rows):
            self._adjust_scores(block, row)

    def _adjust_scores(self, block: Value, row: Value) -> None:
        code, scores = self._code, self._scores_of(block, row)
        with code.when(self._cap.differs(0)):
            for n in (0, 1):
                scores[n] = tanh(scores[n]) * self._cap
        with code.when(self._visible.is_biased(block)):
            biases = Array(self._visible.biases(block, row % self._num_tokens), self._floats)
            for n in (0, 1):
                biased = biases[n].fma(self._slopes[row], scores[n])
                scores[n] = (biases[n] < _LOWEST).choose(biases[n], biased)
        self._tops[row] = scores[0].at_least(scores[1].at_least(self._tops[row]))

    def _find_tops(self) -> None:
        for row in self._code.range(0, self._num_rows):
            self._tops[row] = self._tops[row].reduced("fmax").splat(self._isa.lanes)

    def _weigh(self, block: Value) -> None:
        code, lanes, size = self._code, self._isa.lanes, self._value_head.padded_size
        for row in code.range(0, self._num_rows):
            scores = self._scores_of(block, row)
            weights = [_weight(scores[n], self._tops[row]) for n in (0, 1)]
            scores[0], scores[1] = weights
            pairs = (weights[0].to(I32) + weights[1].to(I32)).view(I64)
            self._totals[row] += (pairs & 0xFFFFFFFF) + (pairs >> 32)
        width = max(n for n in (1, 2, 3, 4) if size // lanes % n == 0)
        most_rows = min(2 * self._isa.attention_rows // width, self._isa.attention_rows)
        for cells, start, stop in self._each_head(block, self._v, self._value_head, "widen_values"):
            cells.write_rows(self._wide)
            for row, count in self._bundles(start, stop, most_rows):
                for place in code.range(0, size, width * lanes):
                    self._add_values(block, row, count, place, width)

    def _add_values(self, block: Value, row: Value, count: int, place: Value, width: int) -> None:
        code, size = self._code, self._value_head.padded_size
        stored = [Array(self._sums_of(row + n) + 4 * place, self._floats) for n in range(count)]
        sums = [[code.variable(kept[part]) for part in range(width)] for kept in stored]
        weights = Array(self._scores_of(block, row).address, F32)
        for cell in code.range(0, self._block):
            values = Array(self._wide + 4 * place + cell * (4 * size), self._floats)
            parts = [values[part] for part in range(width)]
            for n in range(count):
                weight = (weights.at(cell) + 4 * self._block * n).load(F32)
                for value, total in zip(parts, sums[n], strict=True):
                    total.value = value.fma(weight, total.value)
        for kept, totals in zip(stored, sums, strict=True):
            for part, total in enumerate(totals):
                kept[part] = total.value

    def _finish_rows(self) -> None:
        code, op = self._code, self._op
        for row, head, token in self._rows():
            total = code.variable(self._totals[row].reduced("add"))
            for sink in self._sink(head):
                total.value += _weight(sink, self._tops.at(row).load(F32)).to(I64)
            sums = self._sums_of(row).load(vector(F32, self._value_head.size))
            result = op.data + head * op.nb[1] + token * op.nb[2] + self._slice * op.nb[3]
            result.store(sums / total.value.at_least(1).to(F32))

    def _rows(self) -> Iterator[tuple[Value, Value, Value]]:
        for head in self._code.range(*self._heads):
            for token in self._code.range(0, self._num_tokens):
                row = (head - self._heads[0]) * self._num_tokens + token
                yield row, head, self._first_token + token

    def _each_head(
        self, block: Value, cache: Struct, head: Head, widen: str
    ) -> Iterator[tuple[CellBlock, Value, Value]]:
        """Each head of the cache that the rows need, with the range of rows that share it."""
        (first, last), share = self._heads, self._share
        cells = Array(self._visible.cells.at(block * self._block), I32)
        for number in self._code.range(first // share, last.divided_up(share)):
            start, stop = (number * share).at_least(first), (number * share + share).at_most(last)
            first_row, function = cache.data + number * cache.nb[2], getattr(self._log.claim, widen)
            found = CellBlock(
                self._code, head, self._isa.lanes, first_row, cache.nb[1], cells, function
            )
            found.prefetch_next()
            yield found, (start - first) * self._num_tokens, (stop - first) * self._num_tokens

    def _bundles(self, start: Value, stop: Value, most: int) -> Iterator[tuple[Value, int]]:
        """StepLogits, as many at a time as fit in registers."""
        for row in self._code.range(start, stop, most):
            for count in self._code.cases((stop - row).at_most(most), range(1, most + 1)):
                yield row, count

    def _scores_of(self, block: Value, row: Value) -> Array:
        return Array(self._scores.at(2 * (block * self._num_rows + row)), self._floats)

    def _sums_of(self, row: Value) -> Value:
        return self._sums + row * (4 * self._value_head.padded_size)

    def _sink(self, head: Value) -> Iterator[Value]:
        """The score of a head's cell that has no value, if the model has such."""
        with self._code.when(self._op.src[4].differs(0)):
            yield Array(Struct(self._op.src[4], Tensor).data, F32)[head]

    def _slope(self, head: Value) -> Value:
        """ALiBi's slopes fall evenly over a power of two of the heads. The rest go between."""
        evenly = (self._num_heads.to(F32).view(I32) & 0x7F800000).view(F32)
        number = head.to(F32)
        steps = (number < evenly).choose(number + 1, number - evenly + 0.5)
        return power_of_two(-self._max_bias * steps / evenly)


def _weight(score: Value, top: Value) -> Value:
    return power_of_two((score - top) * LOG2_E, times_two_to=_WEIGHT_BITS).nearest()
