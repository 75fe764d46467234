"""A matrix product on all threads, for dense layers and for experts.

A *slot* is one row of the result: a token, or a token with one of its experts. Slots are sorted by
the matrix that they meet, so that each matrix is read once for all of its slots.
"""

from collections.abc import Iterator

from lookup_cli.kernels.ggml.hook import Thread, write_methods
from lookup_cli.kernels.ggml.library import Op, Tensor
from lookup_cli.kernels.ir.code import Code, Module, Scratch
from lookup_cli.kernels.ir.isa import InstructionSet
from lookup_cli.kernels.ir.values import F32, I32, I64, POINTER, Array, Struct, Value, vector
from lookup_cli.kernels.matmul.formats import FORMATS
from lookup_cli.kernels.matmul.multipliers import General, Multiplier, Tuned, WeightClaim

_AHEAD = 6144  # Bytes of prefetching that hide the memory's delay.
_CHUNK = 128 << 10  # These bytes of weights stay in the cache while all of their tokens pass by.
_TURNS = 4  # The chunks in a share, at the least, so that others can help with it.
_LINE = 8  # In counters. Each thread's has a cache line to itself.


def write_products(module: Module, isa: InstructionSet, type_name: str | None) -> None:
    """Without a type, write the general path."""
    multiplier: Multiplier = Tuned(module, isa, FORMATS[type_name]) if type_name else General()

    def work_size(code: Code, claim: Value, num_threads: Value, op: Struct) -> Value:
        nowhere = code.constant(POINTER, 0)
        return _Product(code, multiplier, claim, op, nowhere, num_threads).work_size

    def compute(code: Code, claim: Value, thread: Thread, op: Struct) -> None:
        product = _Product(code, multiplier, claim, op, thread.work, thread.count)
        with code.when(thread.number.equals(0)):
            product.sort_slots()
        product.round_inputs(thread)
        thread.wait_for_all()
        product.multiply(thread)

    write_methods(module, work_size, compute)


class _Product:
    def __init__(
        self,
        code: Code,
        multiplier: Multiplier,
        claim: Value,
        op: Struct,
        work: Value,
        num_threads: Value,
    ) -> None:
        self._multiplier = multiplier
        self._code, self._claim, self._op = code, Struct(claim, WeightClaim), op
        self._weights, self._inputs = weights, inputs = [Struct(op.src[n], Tensor) for n in (0, 1)]
        self._num_slots = op.ne[1] * op.ne[2] * op.ne[3]
        self._num_matrices = weights.ne[2] * weights.ne[3]
        self._num_inputs = inputs.ne[1] * inputs.ne[2] * inputs.ne[3]
        self._num_blocks = weights.ne[0] // self._claim.block
        self._input_size = self._num_blocks * self._claim.record_size
        self._row_size = multiplier.row_size(weights)
        self._is_packed = self._claim.packed.differs(0)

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
        # Weights that stay as the file has them are packed here, a chunk for each thread.
        room = (self._row_size * multiplier.num_rows).at_least(_CHUNK).rounded_up(64)
        self._room_size = self._is_packed.choose(code.integer(0), room)
        self._rooms = scratch.take(self._room_size * num_threads)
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

    def round_inputs(self, thread: Thread) -> None:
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
            floats = row + 4 * start * self._claim.block
            self._multiplier.round(self._claim, floats, record, stop - start)

    def multiply(self, thread: Thread) -> None:
        """Each thread works through an equal share of the tiles, and then helps its neighbours.

        A narrow matrix has too few tiles for that, so its tokens are split into parts as well.
        """
        code, num_rows, num_used = self._code, self._op.ne[0], self._num_used[0]
        multiplier, tile_rows = self._multiplier, self._multiplier.num_rows
        room = self._rooms + thread.number * self._room_size
        per_matrix = num_rows.divided_up(tile_rows)
        num_tiles = (per_matrix * num_used).at_least(1)
        most_parts = (self._num_slots // (num_used.at_least(1) * multiplier.max_tokens)).at_least(1)
        num_parts = (_TURNS * thread.count).divided_up(num_tiles).at_most(most_parts)
        total = per_matrix * num_used * num_parts
        fitting = code.integer(_CHUNK) // (self._row_size * tile_rows)
        chunk = fitting.at_most(total // (_TURNS * thread.count)).at_least(1)
        for first, last in self._chunks(thread, total, chunk):
            tile = code.variable(first)
            with code.loop() as loop:  # A chunk may reach into the next matrix.
                loop.go_on_if(tile.value < last)
                number, start = tile.value // per_matrix, tile.value % per_matrix
                stop = (start + last - tile.value).at_most(per_matrix)
                matrix, part = self._used[number // num_parts], number % num_parts
                size = self._ends[matrix] - self._starts[matrix]
                each = size.divided_up(num_parts).rounded_up(multiplier.max_tokens)
                slots = [self._starts[matrix] + ((part + n) * each).at_most(size) for n in (0, 1)]
                rows = start * tile_rows, (stop * tile_rows).at_most(num_rows)
                with code.when(slots[0] < slots[1]):
                    self._multiply_chunk(room, matrix, *rows, *slots)
                tile.value += stop - start

    def _chunks(self, thread: Thread, total: Value, size: Value) -> Iterator[tuple[Value, Value]]:
        """Yield ranges of the thread's own share, and then of the shares after it.

        It stops at the first neighbour that needs no help, so few threads ever touch one counter.
        """
        code, turn = self._code, self._code.variable(0)
        with code.loop() as owners:
            owner = (thread.number + turn.value) % thread.count
            first, last = (total * (owner + n) // thread.count for n in (0, 1))
            taken = code.load_shared(counter := self._taken.at(_LINE * owner))
            is_behind = (turn.value < thread.count) & (taken > 0) & (first + taken < last)
            owners.go_on_if(turn.value.equals(0) | is_behind)
            with code.loop() as chunks:
                start = first + code.fetch_add(counter, size)
                chunks.go_on_if(start < last)
                yield start, (start + size).at_most(last)
            turn.value += 1

    def _multiply_chunk(
        self, room: Value, matrix: Value, start: Value, stop: Value, first: Value, last: Value
    ) -> None:
        """Multiply the rows from `start` to `stop` with the slots from `first` to `last`.

        Rows that are not packed yet are packed into `room` on the first pass over them.
        """
        code, multiplier, tile_rows = self._code, self._multiplier, self._multiplier.num_rows
        weights, stride = self._rows_of(matrix)
        num_passes = (last - first).divided_up(multiplier.max_tokens)
        each = (last - first).divided_up(num_passes)
        # One pass prefetches just ahead of itself. Several fetch the next chunk between them.
        # Packing counts as a pass, and needs the start of all of a tile's rows at once.
        num_fetching = num_passes + self._is_packed.choose(code.integer(0), 1)
        pace = (64 * stride).divided_up(self._row_size * num_fetching)
        nearest = self._is_packed.choose(code.integer(0), tile_rows * stride) + _AHEAD
        distance = (num_passes > 1).choose((stop - start) * stride, nearest)
        ahead = code.variable(weights + start * stride + distance)
        results = code.stack(4 * tile_rows * multiplier.max_tokens)
        for slot in code.range(first, last, each):
            tokens = self._sources.at(slot), (last - slot).at_most(each)
            for row in code.range(start, stop, tile_rows):
                count, rows = (stop - row).at_most(tile_rows), weights + row * stride
                if multiplier.pack_tile:
                    # A single pass packs each tile into the same, quickest, place.
                    tile = room + (num_passes > 1).choose(row - start, 0) * self._row_size
                    with code.when(self._claim.packed.equals(0) & slot.equals(first)):
                        own_pace = code.integer(64) // num_fetching
                        source = rows, stride, count, self._num_blocks
                        multiplier.pack_tile(*source, tile, ahead.value, own_pace)
                        ahead.value += tile_rows * stride * own_pace >> 6
                    rows = self._is_packed.choose(rows, tile)
                prefetch = ahead.value, pace
                multiplier.multiply(
                    code, self._claim, self._weights, (rows, count), tokens, results, prefetch
                )
                ahead.value += tile_rows * self._row_size * pace >> 6
                for token in code.range(0, tokens[1]):
                    result = results + token * (4 * tile_rows)
                    self._copy(result, self._results[slot + token] + 4 * row, count, tile_rows)

    def _rows_of(self, matrix: Value) -> tuple[Value, Value]:
        """Return where a matrix starts, and the bytes from one of its rows to the next."""
        weights, is_packed = self._weights, self._is_packed
        num_rows = weights.ne[1].rounded_up(self._multiplier.num_rows)
        packed = self._claim.packed + matrix * num_rows * self._row_size
        in_file = _address(weights, 0, matrix % weights.ne[2], matrix // weights.ne[2])
        return is_packed.choose(packed, in_file), is_packed.choose(self._row_size, weights.nb[1])

    def _copy(self, source: Value, target: Value, count: Value, whole: int) -> None:
        for is_whole in self._code.branches(count.equals(whole)):
            if is_whole:
                target.store(source.load(vector(F32, whole)))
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


def _address(tensor: Struct, *indices: Value | int) -> Value:
    return sum((index * tensor.nb[n] for n, index in enumerate(indices, 1)), tensor.data)
