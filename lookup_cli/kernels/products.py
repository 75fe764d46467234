"""A matrix product on all threads, for dense layers and for experts.

A *slot* is one row of the result: a token, or a token with one of its experts. Slots are sorted by
the matrix that they meet, so that each matrix is read once for all of its slots.
"""

from collections.abc import Iterator

from lookup_cli.kernels.code import Code, Module, Scratch
from lookup_cli.kernels.formats import FORMATS
from lookup_cli.kernels.ggml import Op, Tensor
from lookup_cli.kernels.hook import Thread, write_methods
from lookup_cli.kernels.isa import InstructionSet
from lookup_cli.kernels.multipliers import General, Multiplier, Tuned, WeightClaim
from lookup_cli.kernels.packing import write_packing
from lookup_cli.kernels.values import F32, I32, I64, POINTER, Array, Struct, Value, vector

_AHEAD = 6144  # Bytes of prefetching that hide the memory's delay.
_CHUNK = 128 << 10  # These bytes of weights stay in the cache while all of their tokens pass by.
_LINE = 8  # In counters. Each thread's has a cache line to itself.


def write_products(module: Module, isa: InstructionSet, type_name: str | None) -> None:
    """Without a type, write the general path."""
    multiplier: Multiplier = General()
    if type_name:
        multiplier = Tuned(module, isa, FORMATS[type_name])
        write_packing(module, isa, FORMATS[type_name])

    def work_size(code: Code, claim: Value, num_threads: Value, op: Struct) -> Value:
        return _Product(code, claim, op, code.constant(POINTER, 0), num_threads).work_size

    def compute(code: Code, claim: Value, thread: Thread, op: Struct) -> None:
        product = _Product(code, claim, op, thread.work, thread.count)
        with code.when(thread.number.equals(0)):
            product.sort_slots()
        product.round_inputs(multiplier, thread)
        thread.wait_for_all()
        product.multiply(multiplier, thread)

    write_methods(module, work_size, compute)


class _Product:
    def __init__(
        self, code: Code, claim: Value, op: Struct, work: Value, num_threads: Value
    ) -> None:
        self._code, self._claim, self._op = code, Struct(claim, WeightClaim), op
        self._weights, self._inputs = weights, inputs = [Struct(op.src[n], Tensor) for n in (0, 1)]
        self._num_slots = op.ne[1] * op.ne[2] * op.ne[3]
        self._num_matrices = weights.ne[2] * weights.ne[3]
        self._num_inputs = inputs.ne[1] * inputs.ne[2] * inputs.ne[3]
        self._num_blocks = weights.ne[0] // self._claim.block
        self._input_size = self._num_blocks * self._claim.record_size

        scratch = Scratch(work)
        self._taken = Array(scratch.take(8 * _LINE * num_threads), I64)
        self._num_used = Array(scratch.take(8), I64)
        self._used, self._starts, self._ends = (
            Array(scratch.take(8 * self._num_matrices), I64) for _ in range(3)
        )
        self._sources, self._results = (
            Array(scratch.take(8 * self._num_slots), POINTER) for _ in range(2)
        )
        self._records = scratch.take(self._num_inputs * self._input_size)
        self.work_size = scratch.size

    def sort_slots(self) -> None:
        code, ends = self._code, self._ends
        for matrix in code.range(0, self._num_matrices):
            ends[matrix] = 0
        for matrix, _, result in self._slots():
            for has_matrix in code.branches(matrix >= 0):
                if has_matrix:
                    ends[matrix] += 1
                else:
                    for row in code.range(0, self._op.ne[0]):
                        Array(result, F32)[row] = 0
        start, num_used = code.variable(0), code.variable(0)
        for matrix in code.range(0, self._num_matrices):
            count = ends[matrix]
            with code.when(count > 0):
                self._used[num_used.value] = matrix
                self._starts[matrix] = ends[matrix] = start.value
                start.value += count
                num_used.value += 1
        self._num_used[0] = num_used.value
        for matrix, number, result in self._slots():
            with code.when(matrix >= 0):
                self._sources[ends[matrix]] = self._records + number * self._input_size
                self._results[ends[matrix]] = result
                ends[matrix] += 1

    def round_inputs(self, multiplier: Multiplier, thread: Thread) -> None:
        code, inputs, num_blocks = self._code, self._inputs, self._num_blocks
        self._taken[_LINE * thread.number] = 0
        first, last = thread.share_of(self._num_inputs * num_blocks)
        for number in code.range(first // num_blocks, last.divided_up(num_blocks)):
            start = (first - number * num_blocks).at_least(0)
            stop = (last - number * num_blocks).at_most(num_blocks)
            plane = number // inputs.ne[1]
            row = _address(
                inputs, number % inputs.ne[1], plane % inputs.ne[2], plane // inputs.ne[2]
            )
            record = self._records + number * self._input_size + start * self._claim.record_size
            multiplier.round(self._claim, row + 4 * start * self._claim.block, record, stop - start)

    def multiply(self, multiplier: Multiplier, thread: Thread) -> None:
        """Each thread works through a share of its own, in order, and then helps the others."""
        code, num_rows, num_used = self._code, self._op.ne[0], self._num_used[0]
        wanted = code.integer(_CHUNK) // self._weights.nb[1]
        wanted = wanted.at_most(num_rows * num_used // (4 * thread.count))
        chunk_rows = (wanted // multiplier.num_rows).at_least(1) * multiplier.num_rows
        per_matrix = num_rows.divided_up(chunk_rows)
        for turn in code.range(0, thread.count):
            owner = (thread.number + turn) % thread.count
            first, last = (per_matrix * num_used * (owner + n) // thread.count for n in (0, 1))
            with code.loop() as loop:
                chunk = first + code.fetch_add(self._taken.at(_LINE * owner), 1)
                loop.go_on_if(chunk < last)
                start = chunk % per_matrix * chunk_rows
                rows = start, (start + chunk_rows).at_most(num_rows)
                self._multiply_chunk(multiplier, self._used[chunk // per_matrix], *rows)

    def _multiply_chunk(
        self, multiplier: Multiplier, matrix: Value, start: Value, stop: Value
    ) -> None:
        code, row_size, tile_rows = self._code, self._weights.nb[1], multiplier.num_rows
        weights = multiplier.matrix(self._claim, self._weights, matrix)
        first, last = self._starts[matrix], self._ends[matrix]
        num_passes = (last - first).divided_up(multiplier.max_tokens)
        each = (last - first).divided_up(num_passes)
        # One pass prefetches just ahead of itself. Several fetch the next chunk between them.
        pace = code.integer(64).divided_up(num_passes)
        distance = (num_passes > 1).choose((stop - start) * row_size, _AHEAD)
        ahead = code.variable(weights + start * row_size + distance)
        results = code.stack(4 * tile_rows * multiplier.max_tokens)
        for slot in code.range(first, last, each):
            num_tokens = (last - slot).at_most(each)
            for row in code.range(start, stop, tile_rows):
                count = (stop - row).at_most(tile_rows)
                rows, tokens = (
                    (weights + row * row_size, count),
                    (self._sources.at(slot), num_tokens),
                )
                multiplier.multiply(
                    code, self._claim, self._weights, rows, tokens, results, (ahead.value, pace)
                )
                ahead.value += tile_rows * row_size * pace >> 6
                for token in code.range(0, num_tokens):
                    source = results + token * (4 * tile_rows)
                    self._copy(source, self._results[slot + token] + 4 * row, count, tile_rows)

    def _copy(self, source: Value, target: Value, count: Value, usual: int) -> None:
        for is_whole in self._code.branches(count.equals(usual)):
            if is_whole:
                target.store(source.load(vector(F32, usual)))
            else:
                for index in self._code.range(0, count):
                    Array(target, F32)[index] = Array(source, F32)[index]

    def _slots(self) -> Iterator[tuple[Value, Value, Value]]:
        """Each slot's matrix, input and result. An expert of -1 gives zeros."""
        code, op, weights, inputs = self._code, self._op, self._weights, self._inputs
        matrix = code.variable(0)
        for outer in code.range(0, op.ne[3]):
            for middle in code.range(0, op.ne[2]):
                for inner in code.range(0, op.ne[1]):
                    for has_experts in code.branches(op.op.equals(Op.MUL_MAT_ID.value)):
                        if has_experts:
                            ids = Struct(op.src[2], Tensor)
                            chosen = ids.data + inner * ids.nb[0] + middle * ids.nb[1]
                            matrix.value = chosen.load(I32).to(I64)
                        else:
                            plane = outer * weights.ne[3] // op.ne[3] * weights.ne[2]
                            matrix.value = plane + middle * weights.ne[2] // op.ne[2]
                    number = (outer * op.ne[2] + middle) * inputs.ne[1] + inner % inputs.ne[1]
                    yield matrix.value, number, _address(op, inner, middle, outer)


def _address(tensor: Struct, *indices: Value) -> Value:
    return sum((index * tensor.nb[n] for n, index in enumerate(indices, 1)), tensor.data)
