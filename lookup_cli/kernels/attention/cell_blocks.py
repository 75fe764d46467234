"""One head of a block of cells, laid out for whole-number dot products, and those products.

Both of attention's products take *words* of 32 bits, which hold two numbers. For keys a
lane is a cell, and a word holds neighbouring dimensions. For values a lane is a dimension, and a
word holds two cells. Each row of the other side brings one word at a time, to all lanes.
"""

from collections.abc import Iterator

from lookup_cli.kernels.attention.cache_rows import (
    CHUNK,
    Head,
    RowWriter,
    load_chunks,
    log_step_of,
    step_of,
)
from lookup_cli.kernels.ggml.library import F16_TYPE
from lookup_cli.kernels.ir.code import Code, Module
from lookup_cli.kernels.ir.isa import InstructionSet, Words
from lookup_cli.kernels.ir.prefetching import Prefetcher
from lookup_cli.kernels.ir.values import (
    F16,
    F32,
    I8,
    I16,
    I32,
    I64,
    POINTER,
    VOID,
    Array,
    Value,
    transposed_fours,
    vector,
)

BLOCK = 64  # Cells.
_UNROLLED = 8  # Words between two ticks of the prefetcher.


class Product:
    """Multiplies some rows with two vectors of lanes at a time, with all sums in registers."""

    def __init__(
        self,
        module: Module,
        isa: InstructionSet,
        head: Head,
        name: str,
        *,
        num_words: int,
        num_lanes: int,
        accumulates: bool = False,
    ) -> None:
        """Lanes are laid out as [pair of vectors][word][lane], and results as [row][lane]."""
        self._isa, self.num_words, self.num_lanes = isa, num_words, num_lanes
        self._functions = {}
        for count in range(1, isa.attention_rows + 1):
            code = Code(module, f"{name}_{count}", [POINTER] * 4)
            self._write(code, count, Prefetcher(code, code.args[3], head.num_bytes), accumulates)
            self._functions[count] = code.finish()

    def num_ticks(self, num_rows: Value) -> Value:
        each = self.num_lanes // (2 * self._isa.lanes) * self.num_words // _UNROLLED
        return num_rows.divided_up(self._isa.attention_rows) * each

    def multiply(
        self, code: Code, lanes: Value, rows: Value, num_rows: Value, results: Value, ahead: Value
    ) -> None:
        each = num_rows.divided_up(num_rows.divided_up(self._isa.attention_rows))
        for row in code.range(0, num_rows, each):
            own = rows + row * (4 * self.num_words), results + row * (4 * self.num_lanes)
            for count in code.cases((num_rows - row).at_most(each), self._functions):
                self._functions[count](lanes, *own, ahead)

    def _write(self, code: Code, count: int, prefetcher: Prefetcher, accumulates: bool) -> None:
        (lanes, rows, results, _), width = code.args, self._isa.lanes
        words = vector(I32, width)
        for first in code.range(0, self.num_lanes, 2 * width):
            places = [
                results + 4 * first + 4 * (row * self.num_lanes + half * width)
                for row in range(count)
                for half in (0, 1)
            ]
            starts = (at.load(words) if accumulates else at.zeros(words) for at in places)
            sums = [code.variable(start) for start in starts]
            for start in code.range(0, self.num_words, _UNROLLED):
                prefetcher.tick()
                pairs = Array(lanes + 4 * (first * self.num_words + start * 2 * width), words)
                own = Words(self._isa, rows + 4 * start)
                for word in range(_UNROLLED):
                    pair = pairs[2 * word].pinned(), pairs[2 * word + 1].pinned()
                    for row in range(count):
                        factor = own[row * self.num_words + word]
                        for half, total in zip(pair, sums[2 * row :], strict=False):
                            total.value = self._isa.dot_shorts(total.value, half, factor).pinned()
            for place, total in zip(places, sums, strict=True):
                place.store(total.value)


class CellBlocks:
    """The functions that lay a block out. Each takes the addresses of the block's rows."""

    def __init__(self, module: Module, isa: InstructionSet, keys: Head, values: Head) -> None:
        self._isa, self.keys, self.values = isa, keys, values
        self.writer = RowWriter(module, keys, values)
        num_words = -(-keys.size // (2 * CHUNK)) * CHUNK
        self.scoring = Product(module, isa, keys, "score", num_words=num_words, num_lanes=BLOCK)
        num_lanes = -(-values.size // (2 * CHUNK)) * 2 * CHUNK
        self.mixing = Product(
            module, isa, values, "mix", num_words=BLOCK // 2, num_lanes=num_lanes, accumulates=True
        )
        self.num_key_ticks = BLOCK * num_words // isa.lanes**2
        self.num_value_ticks = BLOCK // 2
        self.lay_out_keys = self._write_keys(Code(module, "lay_out_keys", [POINTER] * 4))
        self.lay_out_values = self._write_values(Code(module, "lay_out_values", [POINTER] * 3))

    @property
    def converted_bytes(self) -> int:
        """The room that `convert` needs."""
        return 0 if self.keys.is_ours else (BLOCK + 2) * self._converted_row

    @property
    def _converted_row(self) -> int:
        return 2 * max(self.keys.stored_size, self.values.stored_size)

    def convert(
        self, code: Code, keys: Array | None, values: Array, widen: tuple[Value, Value], room: Value
    ) -> None:
        """Round rows that ggml wrote into our form, and point `keys`, or else `values`, there."""
        floats, spare = code.stack(2 * self._converted_row), room + BLOCK * self._converted_row
        for cell in code.range(0, BLOCK):
            row = room + cell * self._converted_row
            if keys:
                _widen(code, self.keys, widen[0], keys[cell], floats)
                self.writer.store_keys(floats, row)
            _widen(code, self.values, widen[1], values[cell], floats)
            self.writer.store_values(floats, *((spare, row) if keys else (row, spare)))
            (keys or values)[cell] = row

    def values_of(self, laid_out: Value, cell: Value) -> Iterator[Value]:
        """Yield one cell's values from their layout, a vector at a time."""
        width, shift = self._isa.lanes, ((cell + 1) % 2 * 16).to(I32)
        for first in range(0, self.mixing.num_lanes, width):
            words = self._value_place(laid_out, cell // 2, first).load(vector(I32, width))
            yield (words << shift).signed_shift(16)

    def _write_keys(self, code: Code) -> Code:
        """lay_out_keys(rows, lanes, steps, prefetcher)

        `steps` gets three floats for each cell, kind by kind: the keys' step, the values' step, and
        the logarithm of that.
        """
        (rows, lanes, steps, ahead), head, width = code.args, self.keys, self._isa.lanes
        prefetcher, num_words = Prefetcher(code, ahead, head.num_bytes), self.scoring.num_words
        form = self.writer.key_form
        for first in code.range(0, BLOCK, width):
            own = Array(Array(rows, POINTER).at(first), POINTER)
            corner = lanes + 4 * (
                first // (2 * width) * 2 * width * num_words + first % (2 * width)
            )
            multipliers = self._key_multipliers(own)
            for start in range(0, num_words, width):
                prefetcher.tick()
                loaded = [form.load(own[n], 2 * start, 2 * width).to(I16) for n in range(width)]
                for word, column in enumerate(_transposed([it.view(I32) for it in loaded]), start):
                    if multipliers and 2 * word < head.size:
                        column = column.view(I16) * self._in_halves(multipliers, 2 * word // CHUNK)
                    (corner + 8 * width * word).store(column)
            codes = form.codes_in(multipliers) if multipliers else self._codes_in_numbers(corner)
            key_code, value_code = codes & 255, codes >> 16
            found = step_of(key_code), step_of(value_code), log_step_of(value_code)
            for kind, floats in enumerate(found):
                Array(steps, F32).at(kind * BLOCK + first).store(floats)
        return code.finish()

    def _key_multipliers(self, rows: Array) -> list[Value]:
        """Return the multipliers' bytes, four to a word, with a lane for each cell."""
        found = []
        for start in range(0, self.keys.size // CHUNK, 4) if self.keys.element == I8 else ():
            words = rows.address.zeros(vector(I32, self._isa.lanes))
            for cell in range(self._isa.lanes):
                own = self.writer.key_form.multipliers(rows[cell], start, 4)
                words = words.with_element(cell, own.view(I32))
            found.append(words)
        return found

    def _in_halves(self, multipliers: list[Value], number: int) -> Value:
        """Return each cell's multiplier of that number, in both halves of its lane."""
        places = [at // 4 * 4 + number % 4 for at in range(4 * self._isa.lanes)]
        everywhere = multipliers[number // 4].view(I8).shuffled(places)
        return everywhere.view(I16) & self.writer.key_form.largest_multiplier

    def _codes_in_numbers(self, corner: Value) -> Value:
        """Return each cell's two codes, as the halves of a word."""
        codes = corner.zeros(vector(I32, self._isa.lanes))
        for bit in range(8):
            codes |= (Array(corner, codes.type)[2 * bit] & 0x10001) << bit
        return codes

    def _write_values(self, code: Code) -> Code:
        """lay_out_values(rows, lanes, prefetcher)"""
        (rows, lanes, ahead), head, width = code.args, self.values, self._isa.lanes
        prefetcher, form = Prefetcher(code, ahead, head.num_bytes), self.writer.value_form
        num_chunks = self.mixing.num_lanes // CHUNK
        room = code.stack(4 * num_chunks)
        for pair in code.range(0, BLOCK // 2):
            prefetcher.tick()
            both = [Array(rows, POINTER)[2 * pair + n] for n in (0, 1)]
            if head.element == I8:  # From memory, a word reaches all lanes without a shuffle.
                pairs = _in_turns(*(form.multipliers(row, 0, num_chunks) for row in both))
                room.store(pairs.to(I16) & form.largest_multiplier)
                multipliers = Array(room.pinned(), I32)
            each = width if head.element == I8 else 2 * width  # It needs the fewest shuffles.
            for first in range(0, self.mixing.num_lanes, each):
                numbers = _in_turns(*(form.load(row, first, each) for row in both)).to(I16)
                if head.element == I8:
                    numbers *= multipliers[first // CHUNK].splat(width).view(I16)
                self._value_place(lanes, pair, first).store(numbers)
        return code.finish()

    def _value_place(self, laid_out: Value, pair: Value, dimension: int) -> Value:
        both = 2 * self._isa.lanes
        offset = dimension // both * both * (BLOCK // 2) + dimension % both
        return laid_out + 4 * (pair * both + offset)


def _widen(code: Code, head: Head, function: Value, row: Value, floats: Value) -> None:
    if head.type_id == F16_TYPE:  # ggml's own function converts these one by one.
        for number, chunk in enumerate(load_chunks(row, I16, head.size)):
            (floats + 4 * CHUNK * number).store(chunk.view(F16).to(F32))
    else:
        function.call(VOID, row, floats, code.constant(I64, head.size))


def _in_turns(one: Value, other: Value) -> Value:
    count = one.type.count
    return one.shuffled([place // 2 + place % 2 * count for place in range(2 * count)], other)


def _transposed(rows: list[Value]) -> list[Value]:
    """First within each four lanes, and then between them, as the processor's shuffles go."""
    lanes = len(rows)
    mixed = [row for at in range(0, lanes, 4) for row in transposed_fours(rows[at : at + 4])]
    for _ in range(lanes.bit_length() - 3):
        mixed = [
            mixed[first + n]
            .shuffled(
                [8 * (at // 4) + 4 * odd + at % 4 for at in range(lanes)], mixed[first + n + 4]
            )
            .pinned()
            for odd in (0, 1)
            for first in range(0, lanes, 8)
            for n in range(4)
        ]
    return mixed
