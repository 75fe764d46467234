"""Which cells a group of tokens attends to, in blocks."""

from lookup_cli.kernels.attention.cell_blocks import BLOCK
from lookup_cli.kernels.ir.code import Code, Scratch
from lookup_cli.kernels.ir.values import F16, F32, I8, I16, I32, I64, Array, Struct, Value, vector

_HIDDEN = -1024  # The 16 bits of minus infinity.
_SEEN, _BIASED = 1, 2  # By some token of the group.
_WIDTH = 16
_NEAR = 64  # Tokens whose masks differ in few more columns than this are worth one group.


def group_end(code: Code, mask: Struct, rows: Value, first: Value, most: Value) -> Value:
    """Return where the group from token `first` ends. Another sequence starts a new one."""
    end = code.variable(first + 1)
    with code.loop() as loop:
        loop.go_on_if(end.value < most)
        row = rows + end.value * mask.nb[1]
        seen, changed = (code.variable(code.constant(vector(I32, _WIDTH), 0)) for _ in range(2))
        for column in code.range(0, mask.ne[0] // _WIDTH):
            this, last = (
                Array(start, vector(I16, _WIDTH))[column].differs(_HIDDEN)
                for start in (row, row + -mask.nb[1])
            )
            seen.value += this.to(I32, signed=False)
            changed.value += (this ^ last).to(I32, signed=False)
        loop.go_on_if(changed.value.reduced("add") <= seen.value.reduced("add") // 8 + _NEAR)
        end.value += 1
    return end.value


class Visible:
    """One thread's list of the cells that some token of the group sees.

    A mask has a column for each cell that the batch may see. The threads of a team take blocks of
    columns in turns, so that each gets its part of a sequence wherever that lies.
    """

    def __init__(
        self, code: Code, scratch: Scratch, mask: Struct, max_tokens: Value, max_blocks: Value
    ) -> None:
        self._code, self._mask = code, mask
        room = (max_blocks + 2) * BLOCK
        self.cells, self._columns = (Array(scratch.take(4 * room), I32) for _ in range(2))
        self._kinds = Array(scratch.take(room), I8)  # Of each cell in the list.
        self.counts = Array(scratch.take(8 * max_tokens), I64)  # The cells that each token sees.
        self._biases = Array(scratch.take(4 * room * max_tokens), F32)

    def find(
        self, rows: Value, num_tokens: Value, cell_of: Value, member: Value, team_size: Value
    ) -> Value:
        """List the cells, and return the number of their blocks.

        `rows` are the group's rows of the mask. `cell_of` maps a column to its cell, or is null.
        """
        code, count, self._num_tokens = self._code, self._code.variable(0), num_tokens
        kinds = code.stack(BLOCK)
        for start in code.range(member * BLOCK, self._mask.ne[0], team_size * BLOCK):
            width = (self._mask.ne[0] - start).at_most(BLOCK)
            self._classify(rows + 2 * start, width, kinds)
            with code.when((kinds.load(vector(I8, BLOCK)).reduced("or") & _SEEN).differs(0)):
                for place in code.range(0, width):
                    column, kind = start + place, Array(kinds, I8)[place]
                    cell = code.variable(column.to(I32))
                    with code.when(cell_of.differs(0)):
                        cell.value = Array(cell_of, I32)[column]
                    at = count.value
                    self.cells[at], self._columns[at], self._kinds[at] = (
                        cell.value,
                        column.to(I32),
                        kind,
                    )
                    is_listed = (kind & _SEEN).differs(0) & (cell.value >= 0)
                    count.value = at + is_listed.to(I64, signed=False)
        num_blocks = count.value.divided_up(BLOCK)
        # The last block is filled with a hidden cell, and one more is there to be prefetched.
        for place in code.range(count.value, (num_blocks + 1) * BLOCK):
            self.cells[place], self._columns[place], self._kinds[place] = self.cells[0], -1, _BIASED
        for token in code.range(0, num_tokens):
            self.counts[token] = num_blocks * BLOCK
        for block in code.range(0, num_blocks):
            with code.when(self.is_biased(block)):
                self._gather_biases(rows, block)
        return num_blocks

    def is_biased(self, block: Value) -> Value:
        """Most blocks are wholly seen by all tokens, and need no mask."""
        kinds = self._kinds.at(block * BLOCK).load(vector(I8, BLOCK))
        return (kinds.reduced("or") & _BIASED).differs(0)

    def biases(self, block: Value, token: Value) -> Value:
        return self._biases.at((block * self._num_tokens + token) * BLOCK)

    def _classify(self, columns: Value, num_columns: Value, kinds: Value) -> None:
        code = self._code
        kinds.store(code.constant(vector(I8, BLOCK), 0))
        whole = num_columns // BLOCK * BLOCK
        for start, stop, width in ((0, whole, BLOCK), (whole, num_columns, 1)):
            for column in code.range(start, stop, width):
                some_differ, some_set = (
                    code.variable(code.constant(vector(I16, width), 0)) for _ in range(2)
                )
                for token in code.range(0, self._num_tokens):
                    bits = (columns + token * self._mask.nb[1] + 2 * column).load(
                        vector(I16, width)
                    )
                    some_differ.value |= bits ^ _HIDDEN
                    some_set.value |= bits
                seen, biased = (
                    found.value.differs(0).choose(found.value.like(kind), 0)
                    for found, kind in ((some_differ, _SEEN), (some_set, _BIASED))
                )
                (kinds + column).store((seen | biased).to(I8))

    def _gather_biases(self, rows: Value, block: Value) -> None:
        code, columns = self._code, Array(self._columns.at(block * BLOCK), I32)
        halves = code.stack(2 * BLOCK)
        for token in code.range(0, self._num_tokens):
            row = Array(rows + token * self._mask.nb[1], I16)
            for place in code.range(0, BLOCK):
                column = columns[place].to(I64)
                Array(halves, I16)[place] = (column >= 0).choose(row[column.at_least(0)], _HIDDEN)
            bits = halves.load(vector(I16, BLOCK))
            self.biases(block, token).store(bits.view(F16).to(F32))
            self.counts[token] -= bits.equals(_HIDDEN).to(I8, signed=False).reduced("add").to(I64)
