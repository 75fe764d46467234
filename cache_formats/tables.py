"""Counts as sorted rows: the form in which they are counted, merged and converted."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cache_formats.support.jit import inline, kernel

Tokens = NDArray[np.int32]
PackedRows = NDArray[np.int64]
Counts = NDArray[np.int32]

TOKEN_BITS = 21
MAX_TOKEN = (1 << TOKEN_BITS) - 1
MAX_COUNT = 2**31 - 1
BREAK = -1  # Stands between two documents: no n-gram spans it.
NO_TOKENS: Tokens = np.empty(0, np.int32)
BLOCK_ROWS = 1 << 18


@dataclass(frozen=True)
class Table:
    """How often each token followed each key of `order` tokens.

    A row is a key and then one follower, packed three tokens to a word with the first token in the
    highest bits. The rows are distinct and sorted.
    """

    order: int
    rows: PackedRows
    counts: Counts

    @classmethod
    def allocate(cls, order: int, num_rows: int) -> "Table":
        rows = np.zeros((num_rows, words_for(order + 1)), np.int64)
        return cls(order, rows, np.empty(num_rows, np.int32))

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, which: slice | NDArray[Any]) -> "Table":
        return Table(self.order, self.rows[which], self.counts[which])

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + self.counts.nbytes

    def tokens(self) -> Tokens:
        """Unpack the rows, one token to a column."""
        columns = np.arange(self.order + 1)
        shifts = TOKEN_BITS * (2 - columns % 3)
        return ((self.rows[:, columns // 3] >> shifts) & MAX_TOKEN).astype(np.int32)


@dataclass
class Totals:
    """The size of a cache: distinct keys, (key, follower) pairs, and the sum of their counts."""

    num_keys: int = 0
    num_entries: int = 0
    total_count: int = 0
    max_token: int = -1

    def add(self, table: Table) -> None:
        """Add a table's sizes. The table must share no key with the tables added before."""
        num_keys, max_token = _survey(table.rows, table.order)
        self.num_keys += num_keys
        self.num_entries += len(table)
        self.total_count += int(table.counts.sum(dtype=np.int64))
        self.max_token = max(self.max_token, max_token)


def words_for(num_tokens: int) -> int:
    return (num_tokens + 2) // 3


def count_ngrams(tokens: Tokens, order: int) -> Table:
    """Count what follows each key. [1, 2, 1, 2] at order 1 gives (1, 2): 2 and (2, 1): 1."""
    table = Table.allocate(order, len(tokens))
    rows = table.rows[: _pack_windows(np.require(tokens, np.int32, ["C", "W"]), order, table.rows)]
    if rows.shape[1] == 1:
        rows.reshape(-1).sort()
    else:
        rows[:] = rows[sorting_order(rows)]
    size = _count_repeats(rows, table.counts)
    return Table(order, rows[:size].copy(), table.counts[:size].copy())


def sorting_order(rows: PackedRows) -> NDArray[np.int64]:
    return np.argsort(rows[:, 0]) if rows.shape[1] == 1 else np.lexsort(rows.T[::-1])


def add_tables(tables: Sequence[Table]) -> Table:
    """Sum one or more tables of one order. Counts stop at MAX_COUNT."""
    if len(tables) == 1:
        return tables[0]
    middle = len(tables) // 2
    left, right = add_tables(tables[:middle]), add_tables(tables[middle:])
    total = Table.allocate(left.order, len(left) + len(right))
    return total[: _add(left.rows, left.counts, right.rows, right.counts, total.rows, total.counts)]


def add_streams(streams: Iterable[Iterator[Table]]) -> Iterator[Table]:
    """Sum sorted streams of one order, holding one block of each in memory."""
    heads = [(block, stream) for stream in streams if (block := next(stream, None))]
    while heads:
        # Every stream has already yielded all of its rows up to the lowest of the blocks' last
        # rows.
        bound = np.array([min(block.rows[-1].tolist() for block, _ in heads)])
        cuts = [_rows_up_to(block.rows, bound) for block, _ in heads]
        yield add_tables([block[:cut] for (block, _), cut in zip(heads, cuts, strict=True) if cut])
        heads = [
            (rest, stream)
            for (block, stream), cut in zip(heads, cuts, strict=True)
            if (rest := block[cut:] or next(stream, None))
        ]


def in_blocks(table: Table, num_rows: int = BLOCK_ROWS) -> Iterator[Table]:
    return (table[start : start + num_rows] for start in range(0, len(table), num_rows))


def whole_keys(blocks: Iterable[Table]) -> Iterator[Table]:
    """Yield a sorted stream again, with block ends moved so that no key's followers are split."""
    held: Table | None = None
    for block in filter(None, blocks):
        if held and held.order == block.order:
            block = add_tables([held, block])
        elif held:
            yield held
        cut = _start_of_last_key(block.rows, block.order)
        if cut:
            yield block[:cut]
        held = block[cut:]
    if held:
        yield held


@inline
def token_at(rows: PackedRows, row: int, column: int) -> int:
    return (rows[row, column // 3] >> (TOKEN_BITS * (2 - column % 3))) & MAX_TOKEN


@inline
def put_token(rows: PackedRows, row: int, column: int, token: int) -> None:
    """Fill a column that still holds zero."""
    rows[row, column // 3] |= np.int64(token) << (TOKEN_BITS * (2 - column % 3))


@inline
def same_key(rows: PackedRows, one: int, other: int, order: int) -> bool:
    last = order // 3
    for word in range(last):
        if rows[one, word] != rows[other, word]:
            return False
    return (rows[one, last] ^ rows[other, last]) >> (TOKEN_BITS * (3 - order % 3)) == 0


@inline
def end_of_key(rows: PackedRows, start: int, order: int) -> int:
    end = start + 1
    while end < len(rows) and same_key(rows, start, end, order):
        end += 1
    return end


@inline
def compare_rows(left: PackedRows, left_row: int, right: PackedRows, right_row: int) -> int:
    for word in range(left.shape[1] - 1):
        if left[left_row, word] != right[right_row, word]:
            return left[left_row, word] - right[right_row, word]
    return left[left_row, left.shape[1] - 1] - right[right_row, left.shape[1] - 1]


@inline
def _copy_row(source: PackedRows, source_row: int, target: PackedRows, target_row: int) -> None:
    for word in range(source.shape[1]):
        target[target_row, word] = source[source_row, word]


@kernel
def _pack_windows(tokens: Tokens, order: int, rows: PackedRows) -> int:
    size = unbroken = 0
    for end in range(len(tokens)):
        unbroken = 0 if tokens[end] == BREAK else unbroken + 1
        if unbroken > order:
            for column in range(order + 1):
                put_token(rows, size, column, tokens[end - order + column])
            size += 1
    return size


@kernel
def _count_repeats(rows: PackedRows, counts: Counts) -> int:
    size = 0
    for row in range(len(rows)):
        if size and compare_rows(rows, size - 1, rows, row) == 0:
            counts[size - 1] += 1
        else:
            _copy_row(rows, row, rows, size)
            counts[size] = 1
            size += 1
    return size


@kernel
def _add(
    left: PackedRows,
    left_counts: Counts,
    right: PackedRows,
    right_counts: Counts,
    rows: PackedRows,
    counts: Counts,
) -> int:
    on_left = on_right = size = 0
    while on_left < len(left) or on_right < len(right):
        if on_left < len(left) and on_right < len(right):
            difference = compare_rows(left, on_left, right, on_right)
        else:
            difference = -1 if on_left < len(left) else 1
        count = 0
        if difference <= 0:
            _copy_row(left, on_left, rows, size)
            count += left_counts[on_left]
            on_left += 1
        if difference >= 0:
            _copy_row(right, on_right, rows, size)
            count += right_counts[on_right]
            on_right += 1
        counts[size] = min(count, MAX_COUNT)
        size += 1
    return size


@kernel
def _rows_up_to(rows: PackedRows, bound: PackedRows) -> int:
    low, high = 0, len(rows)
    while low < high:
        middle = (low + high) // 2
        if compare_rows(rows, middle, bound, 0) <= 0:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def _start_of_last_key(rows: PackedRows, order: int) -> int:
    start = len(rows) - 1
    while start and same_key(rows, start - 1, start, order):
        start -= 1
    return start


@kernel
def _survey(rows: PackedRows, order: int) -> tuple[int, int]:
    num_keys, max_token = 0, -1
    for row in range(len(rows)):
        num_keys += row == 0 or not same_key(rows, row - 1, row, order)
        for index in range(rows.shape[1]):
            word = rows[row, index]
            first, second = word >> 2 * TOKEN_BITS, (word >> TOKEN_BITS) & MAX_TOKEN
            max_token = max(max_token, first, second, word & MAX_TOKEN)
    return num_keys, max_token
