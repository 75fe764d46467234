"""Which cells a group of tokens attends to, in the order of writing, in blocks."""

from collections.abc import Iterator

from lookup_cli.kernels.cells import WriteLog
from lookup_cli.kernels.code import Code, Scratch
from lookup_cli.kernels.values import F16, F32, I8, I16, I32, I64, Array, Struct, Value, vector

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
    """A mask has a column for each cell that the batch may see. `cell_of` maps one to the other."""

    def __init__(
        self,
        code: Code,
        scratch: Scratch,
        log: WriteLog,
        mask: Struct,
        max_tokens: Value,
        block: int,
    ) -> None:
        self._code, self._log, self._mask, self._block = code, log, mask, block
        room = mask.ne[0].rounded_up(block) + block
        self.cells, self._columns = (Array(scratch.take(4 * room), I32) for _ in range(2))
        self._kinds = Array(scratch.take(room), I8)
        self._column_of = Array(scratch.take(4 * (log.claim.num_cells + _WIDTH)), I32)
        self._is_biased = Array(scratch.take(room // block), I8)
        self._biases = Array(scratch.take(4 * room * max_tokens), F32)

    def find(self, rows: Value, num_tokens: Value, cell_of: Value) -> Value:
        """`rows` are the group's in the mask, and `cell_of` may be null. Return the blocks."""
        self._num_tokens = num_tokens
        self._classify(rows)
        count = self._list_cells(cell_of)
        num_blocks = count.divided_up(self._block)
        # The last block is filled with a hidden cell, and one more is there to be prefetched.
        for place in self._code.range(count, (num_blocks + 1) * self._block):
            self.cells[place], self._columns[place] = self.cells[0], -1
        for block in self._code.range(0, num_blocks):
            self._gather_biases(rows, block)
        return num_blocks

    def is_biased(self, block: Value) -> Value:
        """Most blocks are wholly seen by all tokens, and need no mask."""
        return self._is_biased[block].differs(0)

    def biases(self, block: Value, token: Value) -> Value:
        return self._biases.at((block * self._num_tokens + token) * self._block)

    def _classify(self, rows: Value) -> None:
        code, num_columns = self._code, self._mask.ne[0]
        whole = num_columns // _WIDTH * _WIDTH
        for start, stop, width in ((0, whole, _WIDTH), (whole, num_columns, 1)):
            for column in code.range(start, stop, width):
                kinds = code.variable(code.constant(vector(I16, width), 0))
                for token in code.range(0, self._num_tokens):
                    bits = (rows + token * self._mask.nb[1] + 2 * column).load(vector(I16, width))
                    kinds.value |= bits.differs(_HIDDEN).choose(bits.like(_SEEN), 0)
                    kinds.value |= bits.differs(0).choose(bits.like(_BIASED), 0)
                self._kinds.at(column).store(kinds.value.to(I8))

    def _list_cells(self, cell_of: Value) -> Value:
        code, count = self._code, self._code.variable(0)

        def add(cell: Value, column: Value) -> None:
            self.cells[count.value], self._columns[count.value] = cell.to(I32), column.to(I32)
            count.value += 1

        for cell in code.range(0, self._log.claim.end, _WIDTH):
            self._column_of.at(cell).store(code.constant(vector(I32, _WIDTH), -1))
        for column, cell in self._seen(cell_of):
            for is_logged in code.branches(self._log.has(cell)):
                if is_logged:
                    self._column_of[cell] = column.to(I32)
                else:  # A saved state was restored into it.
                    add(cell, column)
        for cell in self._log.cells():
            column = self._column_of[cell]
            with code.when(column >= 0):
                add(cell, column)
        return count.value

    def _seen(self, cell_of: Value) -> Iterator[tuple[Value, Value]]:
        code = self._code
        for column in code.range(0, self._mask.ne[0]):
            with code.when((self._kinds[column] & _SEEN).differs(0)):
                cell = code.variable(column)
                with code.when(cell_of.differs(0)):
                    cell.value = Array(cell_of, I32)[column].to(I64)
                with code.when(cell.value >= 0):
                    yield column, cell.value

    def _gather_biases(self, rows: Value, block: Value) -> None:
        code, columns = self._code, Array(self._columns.at(block * self._block), I32)
        kinds = code.variable(code.constant(I8, 0))
        for place in code.range(0, self._block):
            column = columns[place].to(I64)
            kinds.value |= (column >= 0).choose(self._kinds[column.at_least(0)], _BIASED)
        self._is_biased[block] = kinds.value & _BIASED
        with code.when(self.is_biased(block)):
            for token in code.range(0, self._num_tokens):
                row, biases = Array(rows + token * self._mask.nb[1], I16), self.biases(block, token)
                for place in code.range(0, self._block):
                    column = columns[place].to(I64)
                    bits = (column >= 0).choose(row[column.at_least(0)], _HIDDEN)
                    Array(biases, F32)[place] = bits.view(F16).to(F32)
