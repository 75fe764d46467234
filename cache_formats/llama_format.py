"""llama.cpp's cache file: little-endian int32 records, with no header and in no order.

A record is four key tokens (unused ones are -1), the number of followers, and then that
many pairs of token and count.
"""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from cache_formats.support.errors import InputError, blaming
from cache_formats.support.jit import allocating_kernel, inline, kernel, prefetch
from cache_formats.tables import (
    BLOCK_ROWS,
    MAX_COUNT,
    MAX_TOKEN,
    TOKEN_BITS,
    Counts,
    PackedRows,
    Table,
    Totals,
    compare_rows,
    end_of_key,
    put_token,
    sorting_order,
    token_at,
    words_for,
)

Words = NDArray[np.int32]
Offsets = NDArray[np.int64]

KEY_SLOTS = 4
_HEAD = KEY_SLOTS + 1
_SMALLEST_RECORD = _HEAD + 2
_RADIX_BITS = 7
_RADIX_MASK = (1 << _RADIX_BITS) - 1
_BAD_TOKEN, _BAD_LENGTH, _BAD_COUNT = 1, 2, 3
_FAULTS = {
    _BAD_TOKEN: f"a token id of {{}} (ids run from 0 to {MAX_TOKEN})",
    _BAD_LENGTH: "a record with {} followers",
    _BAD_COUNT: "a count of {}",
}


def read_tables(path: Path, window_bytes: int | None = None) -> Iterator[Table]:
    """Yield tables that add up to the file, reading about `window_bytes` at a time.

    Without a window the tables form one sorted stream, order by order, with whole keys.
    """
    with blaming(path, "read"), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        position, wanted = 0, window_bytes or size
        while position < size:
            words = _map_words(file, position, min(wanted, size - position) // 4)
            offsets = np.empty(len(words) // _SMALLEST_RECORD + 1, np.int64)
            orders = np.empty(len(offsets), np.int8)
            num_records, stop, fault = _scan(words, offsets, orders)
            where = position + 4 * stop
            if fault:
                found = _FAULTS[fault].format(words[stop])
                raise InputError(f"{path}: damaged, or not a lookup cache: {found} at byte {where}")
            if where < size <= position + wanted:
                raise InputError(
                    f"{path}: damaged, or not a lookup cache: "
                    f"the file ends inside the record at byte {where}"
                )
            for order in range(1, KEY_SLOTS + 1):
                chosen = offsets[:num_records][orders[:num_records] == order]
                if len(chosen):
                    yield from _sorted_tables(words, chosen, order)
            if not num_records:
                wanted *= 2
            position = where


def write_tables(file: BinaryIO, blocks: Iterable[Table]) -> Totals:
    """Write a sorted stream with whole keys of at most KEY_SLOTS tokens."""
    totals = Totals()
    for block in blocks:
        words = np.empty(len(block) * _SMALLEST_RECORD, "<i4")
        file.write(words[: _encode(block.rows, block.counts, block.order, words)].data)
        totals.add(block)
    return totals


def _map_words(file: BinaryIO, position: int, count: int) -> Words:
    if not count:
        return np.frombuffer(b"", "<i4")
    return np.asarray(np.memmap(file, "<i4", "r", position, count))


def _sorted_tables(words: Words, offsets: Offsets, order: int) -> Iterator[Table]:
    keys = np.zeros((len(offsets), words_for(order)), np.int64)
    if not _pack_keys(words, offsets, order, keys):
        by_key = sorting_order(keys)
        keys, offsets = keys.take(by_key, axis=0), offsets.take(by_key)
    ends = np.cumsum(words[KEY_SLOTS:].take(offsets), dtype=np.int64)
    first = 0
    while first < len(offsets):
        rows_before = int(ends[first - 1]) if first else 0
        last = min(int(np.searchsorted(ends, rows_before + BLOCK_ROWS)), len(offsets) - 1)
        stop = _end_of_repeats(keys, last)
        table = Table.allocate(order, int(ends[stop - 1]) - rows_before)
        chosen = slice(first, stop)
        size = _gather(words, offsets[chosen], keys[chosen], order, table.rows, table.counts)
        yield table[:size]
        first = stop


@kernel
def _scan(words: Words, offsets: Offsets, orders: NDArray[np.int8]) -> tuple[int, int, int]:
    """List the whole records. Return their number, the word where they stop, and any fault."""
    num_records = start = 0
    while start + _HEAD <= len(words):
        order = KEY_SLOTS
        while order > 1 and words[start + order - 1] == -1:
            order -= 1
        for at in range(start, start + order):
            if not 0 <= words[at] <= MAX_TOKEN:
                return num_records, at, _BAD_TOKEN
        num_followers = words[start + KEY_SLOTS]
        if not 0 < num_followers <= MAX_TOKEN + 1:
            return num_records, start + KEY_SLOTS, _BAD_LENGTH
        end = start + _HEAD + 2 * num_followers
        if end > len(words):
            break
        for at in range(start + _HEAD, end, 2):
            if not 0 <= words[at] <= MAX_TOKEN:
                return num_records, at, _BAD_TOKEN
            if words[at + 1] <= 0:
                return num_records, at + 1, _BAD_COUNT
        offsets[num_records], orders[num_records] = start, order
        num_records += 1
        start = end
    return num_records, start, 0


@kernel
def _pack_keys(words: Words, offsets: Offsets, order: int, keys: PackedRows) -> bool:
    """Fill in `keys`. Return whether they are sorted already, as in the files that we write."""
    in_order = True
    for record in range(len(offsets)):
        for column in range(order):
            put_token(keys, record, column, words[offsets[record] + column])
        in_order = in_order and (record == 0 or compare_rows(keys, record - 1, keys, record) <= 0)
    return in_order


@kernel
def _end_of_repeats(keys: PackedRows, record: int) -> int:
    """Return the end of this key's records. Files joined with `cat` can repeat a key."""
    end = record + 1
    while end < len(keys) and compare_rows(keys, record, keys, end) == 0:
        end += 1
    return end


@inline
def _sort_by_token(pairs: Offsets, size: int, spare: Offsets, starts: Offsets) -> None:
    if size <= 40:
        for index in range(1, size):
            pair, place = pairs[index], index
            while place and pairs[place - 1] > pair:
                pairs[place] = pairs[place - 1]
                place -= 1
            pairs[place] = pair
        return
    for shift in range(32, 32 + TOKEN_BITS, _RADIX_BITS):
        for digit in range(len(starts)):
            starts[digit] = 0
        for index in range(size):
            spare[index] = pairs[index]
            starts[(pairs[index] >> shift & _RADIX_MASK) + 1] += 1
        for digit in range(_RADIX_MASK):
            starts[digit + 1] += starts[digit]
        for index in range(size):
            digit = spare[index] >> shift & _RADIX_MASK
            pairs[starts[digit]] = spare[index]
            starts[digit] += 1


@allocating_kernel
def _gather(
    words: Words, offsets: Offsets, keys: PackedRows, order: int, rows: PackedRows, counts: Counts
) -> int:
    spare, starts = np.empty(len(counts), np.int64), np.empty(_RADIX_MASK + 2, np.int64)
    pairs = np.empty(len(counts), np.int64)
    size = record = 0
    while record < len(offsets):
        stop = _end_of_repeats(keys, record)
        upcoming = offsets[min(record + 16, len(offsets) - 1)]  # Sorted keys lie all over the file.
        prefetch(words, upcoming + KEY_SLOTS)
        prefetch(words, upcoming + 16)
        num_pairs, in_order = 0, True
        for repeat in range(record, stop):
            start = offsets[repeat] + _HEAD
            for at in range(start, start + 2 * words[start - 1], 2):
                pairs[num_pairs] = np.int64(words[at]) << 32 | words[at + 1]
                in_order = in_order and (num_pairs == 0 or pairs[num_pairs - 1] < pairs[num_pairs])
                num_pairs += 1
        if not in_order:
            _sort_by_token(pairs, num_pairs, spare, starts)
        for pair in range(num_pairs):
            token, count = pairs[pair] >> 32, pairs[pair] & MAX_COUNT
            if pair and token == pairs[pair - 1] >> 32:
                counts[size - 1] = min(counts[size - 1] + count, MAX_COUNT)
                continue
            for word in range(keys.shape[1]):
                rows[size, word] = keys[record, word]
            put_token(rows, size, order, token)
            counts[size] = count
            size += 1
        record = stop
    return size


@kernel
def _encode(rows: PackedRows, counts: Counts, order: int, words: Words) -> int:
    size = start = 0
    while start < len(rows):
        end = end_of_key(rows, start, order)
        for slot in range(KEY_SLOTS):
            words[size + slot] = token_at(rows, start, slot) if slot < order else -1
        words[size + KEY_SLOTS] = end - start
        size += _HEAD
        for row in range(start, end):
            words[size], words[size + 1] = token_at(rows, row, order), counts[row]
            size += 2
        start = end
    return size
