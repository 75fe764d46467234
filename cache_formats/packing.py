"""Converting tables to the sections of a .lkc, and back."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import numpy as np
from numpy.typing import NDArray

from cache_formats.container import Container, ContainerWriter, Section
from cache_formats.identity import MAX_ORDER
from cache_formats.packed import (
    BEST_COUNT,
    DIGIT_BITS,
    DIGIT_MASK,
    FENCE_STEP,
    FIRST_AT,
    LEADERS,
    MAX_PLAIN_WORDS,
    NUM_FIRST,
    NUM_KEYS,
    REST_AT,
    SUMMARY_WORDS,
    SURE_PERCENT,
    SURE_TOTAL,
    TOTAL_HIGH,
    TOTAL_LOW,
    Layout,
    Packed,
    Words,
    filter_place,
    first_follower,
    followers_of_key,
    pair_hash,
    read_follower,
    word_at,
)
from cache_formats.support.errors import InputError
from cache_formats.support.jit import inline, kernel, wide
from cache_formats.tables import (
    BLOCK_ROWS,
    MAX_TOKEN,
    Counts,
    PackedRows,
    Table,
    Totals,
    compare_rows,
    end_of_key,
    put_token,
    token_at,
)

MAX_WORDS = 2**32 - 1
_SURE_KEYS_PER_WORD = 3
_PARTS = ("first", "rest", "starts", "followers")


def write_counts(
    writer: ContainerWriter, blocks: Iterable[Table], open_scratch: Callable[[], IO[bytes]]
) -> Totals:
    """Add the sections for a sorted stream with whole keys."""
    totals = Totals()
    for order, same_order in itertools.groupby(blocks, lambda block: block.order):
        with open_scratch() as rest, open_scratch() as starts, open_scratch() as sure:
            if order == 2:
                same_order = _noting_sure_keys(same_order, sure)
            keys_by_first = np.zeros(MAX_TOKEN + 2, np.uint32)
            followers = _pack_blocks(same_order, keys_by_first, rest, starts, totals)
            writer.add(f"{order}.followers", followers)
            for name, file in (("rest", rest), ("starts", starts)):
                writer.add(f"{order}.{name}", _parts(file))
            if order == 2:
                writer.add(
                    "2.fences",
                    (np.frombuffer(part, "<u4")[::FENCE_STEP].tobytes() for part in _parts(rest)),
                )
                writer.add("2.sure", [_sure_filter(sure).data])
            used = np.trim_zeros(keys_by_first[: totals.max_token + 2], "b")
            writer.add(f"{order}.first", [np.cumsum(used, dtype="<u4").data])
    return totals


def _noting_sure_keys(blocks: Iterable[Table], file: IO[bytes]) -> Iterator[Table]:
    for block in blocks:
        hashes = np.empty(len(block), np.int64)
        file.write(hashes[: _sure_hashes(block.rows, block.counts, hashes)].tobytes())
        yield block


def _sure_filter(hashes: IO[bytes]) -> Words:
    words = np.zeros(hashes.tell() // (8 * _SURE_KEYS_PER_WORD) + 1, "<u4")
    for part in _parts(hashes):
        _mark(np.frombuffer(part, np.int64), words)
    return words


def _parts(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return iter(lambda: file.read(1 << 20), b"")


def _pack_blocks(
    blocks: Iterable[Table],
    keys_by_first: Words,
    rest: IO[bytes],
    starts: IO[bytes],
    totals: Totals,
) -> Iterator[memoryview]:
    """Yield the followers' words, and write the keys to the two scratch files meanwhile."""
    num_words = 0
    starts.write(bytes(4))
    for block in blocks:
        keys = np.empty((len(block), block.order - 1), "<u4")
        ends = np.empty(len(block), np.int64)
        # A follower takes three digits at most, and a third of a summary.
        words = np.empty(len(block) * 5 + SUMMARY_WORDS, "<u4")
        size = _pack(block.rows, block.counts, block.order, keys_by_first, keys, ends, words)
        used = int(ends[size - 1])
        if num_words + used > MAX_WORDS:
            raise InputError(f"a cache holds at most {MAX_WORDS:,} entries; use --min-count")
        rest.write(keys[:size].tobytes())
        starts.write((ends[:size] + num_words).astype("<u4").data)
        num_words += used
        totals.add(block)
        yield words[:used].data


def view_counts(container: Container) -> Packed:
    """Locate the sections of each order, and check that their sizes agree."""
    layout = Packed.empty().layout
    for order in range(1, MAX_ORDER + 1):
        sections = [container.sections.get(f"{order}.{part}") for part in _PARTS]
        first, rest, starts, followers = sections
        if not any(sections):
            continue
        if not (first and rest and starts and followers):
            raise container.damaged(f"a section for {order}-token keys is missing")
        num_keys = starts.size // 4 - 1
        if (
            num_keys < 1
            or rest.size != 4 * num_keys * (order - 1)
            or first.size > 4 * MAX_TOKEN + 8
        ):
            raise container.damaged(f"the sections for {order}-token keys disagree in size")
        fences, sure = (
            container.sections.get(f"{order}.{part}", Section(0)) for part in ("fences", "sure")
        )
        if order == 2 and (
            fences.size != 4 * -(-num_keys // FENCE_STEP) or not 4 <= sure.size < 2**33
        ):
            raise container.damaged("the indexes of the 2-token keys have the wrong size")
        in_bytes = [first.offset, first.size, rest.offset, starts.offset, 4 * num_keys]
        in_bytes += [followers.offset, followers.size, fences.offset, sure.offset, sure.size]
        layout[order] = np.array(in_bytes) // 4
    words = np.frombuffer(container.buffer, np.uint32, len(container.buffer) // 4)
    words.flags.writeable = False
    return Packed(words, layout)


def read_counts(container: Container, packed: Packed) -> Iterator[Table]:
    """Yield all counts as a sorted stream with whole keys, checking them on the way."""
    for order in packed.orders:
        container.verify(f"{order}.{part}" for part in _PARTS)
        first = container.array(f"{order}.first", "<u4").astype(np.int64)
        starts = container.array(f"{order}.starts", "<u4")
        num_keys, key = len(starts) - 1, 0
        if len(first) < 2 or first[0] or first[-1] != num_keys or np.any(np.diff(first) < 0):
            raise container.damaged(f"the index of the {order}-token keys is out of order")
        previous: list[int] = []
        while key < num_keys:
            ahead = starts[key : key + BLOCK_ROWS + 1].astype(np.int64) - int(starts[key])
            size = max(1, int(np.searchsorted(ahead, BLOCK_ROWS, "right")) - 1)
            table = Table.allocate(order, int(np.clip(ahead[size], 0, 4 * MAX_TOKEN)))
            key_range = (key, key + size)
            table = table[: _unpack(*packed, order, *key_range, table.rows, table.counts)]
            if not table or table[:1].tokens()[0, :-1].tolist() <= previous:
                raise container.damaged(
                    f"the {order}-token keys are out of order, from key {key} on"
                )
            previous = table[-1:].tokens()[0, :-1].tolist()
            container.release_pages()
            yield table
            key += size


@kernel
def _sure_hashes(rows: PackedRows, counts: Counts, hashes: NDArray[np.int64]) -> int:
    size = start = 0
    while start < len(rows):
        end, total, best = end_of_key(rows, start, 2), 0, 0
        for row in range(start, end):
            total, best = total + counts[row], max(best, counts[row])
        hashes[size] = pair_hash(token_at(rows, start, 0), token_at(rows, start, 1))
        size += total >= SURE_TOTAL and 100 * best >= SURE_PERCENT * total
        start = end
    return size


@kernel
def _mark(hashes: NDArray[np.int64], words: Words) -> None:
    for key_hash in hashes:
        word, bits = filter_place(key_hash, len(words))
        words[word] |= bits


@inline
def _write_summary(
    rows: PackedRows, counts: Counts, order: int, start: int, end: int, words: Words, at: int
) -> None:
    total = 0
    first = second = third = 0  # Followers rank by count, and then by the lower id.
    for row in range(start, end):
        total += counts[row]
        rank = wide(counts[row]) << 32 | (MAX_TOKEN - token_at(rows, row, order))
        third = max(third, min(second, rank))
        second = max(second, min(first, rank))
        first = max(first, rank)
    words[at + TOTAL_LOW], words[at + TOTAL_HIGH] = total & MAX_WORDS, total >> 32
    words[at + BEST_COUNT] = first >> 32
    for place, rank in enumerate((first, second, third)):
        words[at + LEADERS + place] = MAX_TOKEN - (rank & MAX_TOKEN)


@kernel
def _pack(
    rows: PackedRows,
    counts: Counts,
    order: int,
    keys_by_first: Words,
    rest: Words,
    ends: NDArray[np.int64],
    words: Words,
) -> int:
    num_keys = size = start = 0
    while start < len(rows):
        end = end_of_key(rows, start, order)
        keys_by_first[token_at(rows, start, 0) + 1] += 1
        for column in range(1, order):
            rest[num_keys, column - 1] = token_at(rows, start, column) << DIGIT_BITS
        num_words = end - start
        for row in range(start, min(end, start + MAX_PLAIN_WORDS)):
            num_words += int(counts[row] >> DIGIT_BITS > 0) + int(counts[row] >> 2 * DIGIT_BITS > 0)
        if num_words > MAX_PLAIN_WORDS:
            _write_summary(rows, counts, order, start, end, words, size)
            size += SUMMARY_WORDS
        for row in range(start, end):
            count = wide(counts[row])
            while count:
                words[size] = token_at(rows, row, order) << DIGIT_BITS | count & DIGIT_MASK
                count >>= DIGIT_BITS
                size += 1
        ends[num_keys] = size
        num_keys += 1
        start = end
    return num_keys


@kernel
def _unpack(
    words: Words,
    layout: Layout,
    order: int,
    start: int,
    stop: int,
    rows: PackedRows,
    counts: Counts,
) -> int:
    """Fill in the rows of keys `start` to `stop`. Return the row count, or 0 for damaged keys."""
    size = first = 0
    for key in range(start, min(stop, layout[order, NUM_KEYS])):
        while (
            first + 2 < layout[order, NUM_FIRST]
            and word_at(words, layout[order, FIRST_AT] + first + 1) <= key
        ):
            first += 1
        at, end = followers_of_key(words, layout, order, key)
        at = first_follower(at, end)
        if at == end:
            return 0
        while at < end:
            token, count, at = read_follower(words, at, end)
            if size == len(rows) or count == 0:
                return 0
            put_token(rows, size, 0, first)
            for column in range(1, order):
                other = word_at(words, layout[order, REST_AT] + key * (order - 1) + column - 1)
                put_token(rows, size, column, other >> DIGIT_BITS)
            put_token(rows, size, order, token)
            counts[size] = count
            if size and compare_rows(rows, size - 1, rows, size) >= 0:
                return 0
            size += 1
    return size
