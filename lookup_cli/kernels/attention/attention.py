"""Attention in whole numbers, which gives each token the bits that it gets alone.

A *unit* is a group of tokens with some heads of the KV cache. Units are dealt to *teams* of
threads, and the members of a team divide a unit's cells.

A *row* is one token's query in one head. A unit of rows passes over its cells three times: it
scores them against the keys, turns the scores into weights, and sums the values. Whatever is
gathered over cells is a maximum or an exact sum, so their order, their blocks and the threads
change nothing.
"""

import ctypes
from collections.abc import Iterator

from lookup_cli.kernels.attention import softmax
from lookup_cli.kernels.attention.cache_rows import (
    CHUNK,
    CacheClaim,
    Head,
    least_step,
    load_chunks,
    rounded,
)
from lookup_cli.kernels.attention.cell_blocks import BLOCK, CellBlocks, Product
from lookup_cli.kernels.attention.softmax import ValueSums
from lookup_cli.kernels.attention.visibility import Visible, group_end
from lookup_cli.kernels.ggml.hook import Thread, write_methods
from lookup_cli.kernels.ggml.library import Tensor
from lookup_cli.kernels.ir.code import LOG2_E, Code, Module, Scratch, power_of_two
from lookup_cli.kernels.ir.isa import InstructionSet
from lookup_cli.kernels.ir.prefetching import Prefetcher, PrefetchState
from lookup_cli.kernels.ir.values import F32, I16, I32, I64, POINTER, Array, Struct, Value, vector

_LARGEST_STEP = 64  # In tokens. A larger batch is a prefill, which is bound by arithmetic.
_ROWS, _ROWS_IN_A_STEP = 128, 512  # Of a unit.
_MIN_TOKENS = 8
_MIN_CELLS = 512  # For a member. Fewer would not repay the team's barriers.
_MAX_SCORES = 1 << 21  # For a thread, where a team can keep it to that.


class Split:
    def __init__(self, code: Code, q: Struct, k: Struct, mask: Struct, num_threads: Value) -> None:
        num_tokens, num_heads, num_cells = q.ne[1], k.ne[2], mask.ne[0]
        self.share = share = q.ne[2] // num_heads  # Query heads for each head of the cache.
        is_step = num_tokens <= _LARGEST_STEP
        # A step is one group, so that it reads the cache once.
        fitting = is_step.choose(code.integer(_ROWS_IN_A_STEP), _ROWS) // share
        self.max_tokens = fitting.at_least(_MIN_TOKENS).at_most(_LARGEST_STEP).at_most(num_tokens)
        rows_a_head = self.max_tokens * share

        largest = (num_cells // _MIN_CELLS).at_least(1).at_most(num_threads)
        num_units = q.ne[3] * num_tokens.divided_up(self.max_tokens) * num_heads
        size = code.variable(
            is_step.choose(largest, (rows_a_head * num_cells).divided_up(_MAX_SCORES))
        )
        with code.loop() as loop:  # Larger teams even out a few units over many threads.
            shares = num_units * size.value
            is_uneven = (shares < 8 * num_threads) & (shares % num_threads).differs(0)
            loop.go_on_if(is_uneven & (size.value < largest))
            size.value *= 2
        self.num_teams = num_threads // size.value.at_most(largest)
        self.team_size = num_threads // self.num_teams

        # A step reads memory fastest with all heads at once, since they lie side by side.
        most = is_step.choose((code.integer(_ROWS) // rows_a_head).at_least(1), 1)
        most = most.at_most(num_heads.divided_up(self.num_teams))
        self.max_heads = num_heads.divided_up(num_heads.divided_up(most))
        self.max_rows = self.max_heads * rows_a_head
        self.max_blocks = num_cells.divided_up(BLOCK).divided_up(self.team_size)


_NUM_BARRIERS = 3  # In a unit that a team shares.
_FINEST_STEP = 1e-30


def write_attention(module: Module, isa: InstructionSet, keys: Head, values: Head) -> None:
    blocks = CellBlocks(module, isa, keys, values)

    def work_size(code: Code, claim: Value, num_threads: Value, op: Struct) -> Value:
        nowhere = code.constant(POINTER, 0)
        return (
            num_threads * _Attention(code, isa, blocks, claim, op, nowhere, num_threads).work_size
        )

    def compute(code: Code, claim: Value, thread: Thread, op: Struct) -> None:
        size = work_size(code, claim, thread.count, op) // thread.count
        work = thread.work + thread.number * size
        _Attention(code, isa, blocks, claim, op, work, thread.count).run(thread, size)

    write_methods(module, work_size, compute, blocks.writer.set_rows if keys.is_ours else None)


class _Attention:
    def __init__(
        self,
        code: Code,
        isa: InstructionSet,
        blocks: CellBlocks,
        claim: Value,
        op: Struct,
        work: Value,
        num_threads: Value,
    ) -> None:
        self._code, self._isa, self._blocks, self._op = code, isa, blocks, op
        self._claim = Struct(claim, CacheClaim)
        self._q, self._k, self._v, self._mask = (Struct(op.src[n], Tensor) for n in range(4))
        self._scale, self._max_bias, self._cap = (op.op_params[n].view(F32) for n in range(3))
        self._split = split = Split(code, self._q, self._k, self._mask, num_threads)

        scratch, rows, scoring, mixing = (
            Scratch(work),
            split.max_rows,
            blocks.scoring,
            blocks.mixing,
        )
        self._softmax = softmax.Softmax(code, isa, scratch, rows)
        self._sums = ValueSums(code, isa, blocks, scratch, rows)
        self._queries = scratch.take(rows * 4 * scoring.num_words)
        self._query_steps, self._slopes = (Array(scratch.take(4 * rows), F32) for _ in range(2))
        self._dots = scratch.take(4 * BLOCK * split.max_tokens * split.share)
        self._laid_out = scratch.take(BLOCK * max(4 * scoring.num_words, 2 * mixing.num_lanes))
        self._converted = scratch.take(blocks.converted_bytes)
        self._next_rows = scratch.take(8 * BLOCK * split.max_heads)
        self._visible = Visible(code, scratch, self._mask, split.max_tokens, split.max_blocks)
        # For each block: each head's three kinds of step, and each row's scores.
        self._steps = scratch.take(4 * BLOCK * 3 * split.max_heads * split.max_blocks)
        self._scores = scratch.take(4 * BLOCK * rows * split.max_blocks)
        self.work_size = scratch.size

    def run(self, thread: Thread, work_size: Value) -> None:
        code, q, mask, split = self._code, self._q, self._mask, self._split
        self._thread, self._work_size = thread, work_size
        team, self._member = thread.number // split.team_size, thread.number % split.team_size
        num_dealt, num_own = code.variable(0), code.variable(0)
        for self._slice in code.range(0, q.ne[3]):
            rows, first = mask.data + self._slice % mask.ne[3] * mask.nb[3], code.variable(0)
            with code.loop() as loop:
                self._first_token = start = first.value
                loop.go_on_if(start < q.ne[1])
                most = (start + split.max_tokens).at_most(q.ne[1])
                first.value = group_end(code, mask, rows, start, most)
                self._num_tokens = first.value - start
                for first_head in code.range(0, self._k.ne[2], split.max_heads):
                    self._first_head = first_head
                    with code.when((num_dealt.value % split.num_teams).equals(team)):
                        self._attend(rows + start * mask.nb[1])
                        num_own.value += 1
                    num_dealt.value += 1
        # ggml's barrier is for all threads, so one whose team had fewer units makes up for them.
        num_missed = num_dealt.value.divided_up(split.num_teams) - num_own.value
        for _ in code.range(0, _NUM_BARRIERS * num_missed):
            self._wait_for_team()

    def _attend(self, mask_rows: Value) -> None:
        """One unit, on this thread's part of its cells."""
        code, split = self._code, self._split
        self._num_heads = (self._k.ne[2] - self._first_head).at_most(split.max_heads)
        self._rows_a_head = split.share * self._num_tokens
        self._num_rows = self._num_heads * self._rows_a_head
        self._num_blocks = self._visible.find(
            mask_rows, self._num_tokens, self._cell_list(), self._member, split.team_size
        )
        self._start_rows()
        self._score()
        self._wait_for_team()
        self._weigh()
        self._wait_for_team()
        self._sum_values()
        self._wait_for_team()
        for row in code.range(self._member, self._num_rows, split.team_size):
            self._finish(row)

    def _start_rows(self) -> None:
        code, q, blocks = self._code, self._q, self._blocks
        scale = self._cap.differs(0).choose(self._scale / self._cap, self._scale * LOG2_E)
        for row in code.range(0, self._num_rows):
            head, token = self._head_and_token(row)
            floats = q.data + token * q.nb[1] + head * q.nb[2] + self._slice * q.nb[3]
            chunks = load_chunks(floats, F32, blocks.keys.size)
            step = least_step(chunks).at_least(_FINEST_STEP)
            numbers, num_words = rounded(chunks, step), blocks.scoring.num_words
            query = Array(self._queries + row * (4 * num_words), vector(I16, CHUNK))
            for n in range(2 * num_words // CHUNK):
                query[n] = numbers[n].to(I16) if n < len(numbers) else 0
            self._query_steps[row], self._slopes[row] = step * scale, 1
            with code.when(self._max_bias > 0):
                self._slopes[row] = self._slope(head)
            self._softmax.start(row, self._visible.counts[token - self._first_token])

    def _score(self) -> None:
        code, blocks = self._code, self._blocks
        for block, head, ahead in self._each_head(self._k, blocks.scoring, blocks.num_key_ticks):
            keys, steps = self._rows_of(self._k, block, head), self._steps_of(block, head)
            if not blocks.keys.is_ours:
                self._convert(keys, self._rows_of(self._v, block, head))
            blocks.lay_out_keys(keys.address, self._laid_out, steps, ahead)
            first = head * self._rows_a_head
            queries = self._queries + first * (4 * blocks.scoring.num_words)
            blocks.scoring.multiply(
                code, self._laid_out, queries, self._rows_a_head, self._dots, ahead
            )
            is_biased = self._visible.is_biased(block)
            for is_special in code.branches(is_biased | self._cap.differs(0)):
                for number in code.range(0, self._rows_a_head):
                    scores = self._scaled_dots(number, first + number, steps)
                    if is_special:
                        scores = self._adjusted(scores, block, first + number, is_biased)
                    kept = self._scores_of(block, first + number)
                    self._softmax.take_scores(first + number, scores, steps + 8 * BLOCK, kept)
        for row in code.range(0, self._num_rows):
            self._softmax.publish_tops(row)

    def _scaled_dots(self, number: Value, row: Value, steps: Value) -> list[Value]:
        lanes, query_step = self._isa.lanes, self._query_steps[row]
        stored = Array(self._dots + number * (4 * BLOCK), vector(I32, lanes))
        dots = [stored[n] for n in range(BLOCK // lanes)]
        key_steps = Array(steps, vector(F32, lanes))
        return [dot.to(F32) * key_steps[n] * query_step for n, dot in enumerate(dots)]

    def _adjusted(
        self, scores: list[Value], block: Value, row: Value, is_biased: Value
    ) -> list[Value]:
        """Apply the model's soft cap and the mask."""
        code, adjusted = self._code, [self._code.variable(score) for score in scores]
        with code.when(self._cap.differs(0)):
            for score in adjusted:
                score.value = softmax.capped(score.value, self._cap)
        with code.when(is_biased):
            biases = Array(self._visible.biases(block, row % self._num_tokens), scores[0].type)
            for n, score in enumerate(adjusted):
                score.value = softmax.biased(score.value, biases[n], self._slopes[row])
        return [score.value for score in adjusted]

    def _weigh(self) -> None:
        code = self._code
        for row in code.range(0, self._num_rows):
            self._softmax.gather_tops(row, self._members())
        for block in code.range(0, self._num_blocks):
            for head in code.range(0, self._num_heads):
                steps = self._steps_of(block, head) + 4 * BLOCK
                for row in code.range(head * self._rows_a_head, (head + 1) * self._rows_a_head):
                    self._softmax.weigh(row, self._scores_of(block, row), steps)
        for row in code.range(0, self._num_rows):
            self._softmax.publish_totals(row)

    def _sum_values(self) -> None:
        code, blocks, sums = self._code, self._blocks, self._sums
        for row in code.range(0, self._num_rows):
            self._softmax.gather_totals(row, self._members())
            sums.clear(row)
        for block, head, ahead in self._each_head(self._v, blocks.mixing, blocks.num_value_ticks):
            values, first = self._rows_of(self._v, block, head), head * self._rows_a_head
            if not blocks.values.is_ours:
                self._convert(None, values)
            blocks.lay_out_values(values.address, self._laid_out, ahead)
            for row in code.range(first, first + self._rows_a_head):
                weights = self._scores_of(block, row)
                sums.set_weights(row, weights, self._softmax.scale(row), self._laid_out)
            sums.add(first, self._rows_a_head, self._laid_out, ahead)
        for row in code.range(0, self._num_rows):
            sums.carry(row)

    def _finish(self, row: Value) -> None:
        code, op, (head, token) = self._code, self._op, self._head_and_token(row)
        for offset in self._members():
            with code.when(offset.differs(0)):
                self._sums.merge(row, offset)
        with code.when(op.src[4].differs(0)):
            self._softmax.add_sink(row, Array(Struct(op.src[4], Tensor).data, F32)[head])
        result = op.data + head * op.nb[1] + token * op.nb[2] + self._slice * op.nb[3]
        self._sums.write(row, self._softmax.result_scale(row), result)

    def _each_head(
        self, cache: Struct, product: Product, num_layout_ticks: int
    ) -> Iterator[tuple[Value, Value, Value]]:
        """Yield each block with each of the unit's heads, and a prefetcher for the next block."""
        code, num_heads, row_bytes = self._code, self._num_heads, cache.nb[2]
        prefetcher = Prefetcher(code, code.stack(ctypes.sizeof(PrefetchState)), 0)
        num_ticks = num_heads * (product.num_ticks(self._rows_a_head) + num_layout_ticks)
        first_row, stride = self._first_row(cache, 0), cache.nb[1]
        for block in code.range(0, self._num_blocks):
            for index in code.range(0, BLOCK):
                row = first_row + self._visible.cells[(block + 1) * BLOCK + index].to(I64) * stride
                for head in code.range(0, num_heads):
                    Array(self._next_rows, POINTER)[index * num_heads + head] = (
                        row + head * row_bytes
                    )
            prefetcher.start(self._next_rows, BLOCK * num_heads, num_ticks)
            for head in code.range(0, num_heads):
                yield block, head, prefetcher.address

    def _rows_of(self, cache: Struct, block: Value, head: Value) -> Array:
        """Return the addresses of one head's rows in a block."""
        cells = self._visible.cells.at(block * BLOCK).load(vector(I32, BLOCK)).to(I64, signed=False)
        first_row = self._first_row(cache, head)
        stride = cache.nb[1].to(I32).splat(BLOCK).to(I64, signed=False)
        (rows := self._code.stack(8 * BLOCK)).store(cells * stride + first_row.to(I64))
        return Array(rows, POINTER)

    def _first_row(self, cache: Struct, head: Value | int) -> Value:
        """Slices share the cache, or each has a part of it, as in MiniMax-M3."""
        plane = self._slice * cache.ne[3] // self._q.ne[3]
        return cache.data + plane * cache.nb[3] + (self._first_head + head) * cache.nb[2]

    def _convert(self, keys: Array | None, values: Array) -> None:
        widen = self._claim.widen_keys, self._claim.widen_values
        self._blocks.convert(self._code, keys, values, widen, self._converted)

    def _cell_list(self) -> Value:
        """llama.cpp may give each slice a list of cells, which the mask's columns stand for."""
        found = self._code.variable(self._op.src[5])
        with self._code.when(found.value.differs(0)):
            lists = Struct(found.value, Tensor)
            found.value = lists.data + self._slice * lists.nb[1]
        return found.value

    def _members(self) -> Iterator[Value]:
        """The offset from this thread's work buffer to that of each member of its team."""
        for member in self._code.range(0, self._split.team_size):
            yield (member - self._member) * self._work_size

    def _wait_for_team(self) -> None:
        with self._code.when(self._split.team_size > 1):
            self._thread.wait_for_all()

    def _head_and_token(self, row: Value) -> tuple[Value, Value]:
        head = self._first_head * self._split.share + row // self._num_tokens
        return head, self._first_token + row % self._num_tokens

    def _steps_of(self, block: Value, head: Value) -> Value:
        return self._steps + (block * self._num_heads + head) * (4 * 3 * BLOCK)

    def _scores_of(self, block: Value, row: Value) -> Value:
        return self._scores + (block * self._num_rows + row) * (4 * BLOCK)

    def _slope(self, head: Value) -> Value:
        """ALiBi's slopes fall evenly over a power of two of the heads. The rest go between."""
        evenly = (self._q.ne[2].to(F32).view(I32) & 0x7F800000).view(F32)
        number = head.to(F32)
        steps = (number < evenly).choose(number + 1, number - evenly + 0.5)
        return power_of_two(-self._max_bias * steps / evenly)
