"""Counting, packing and both file formats, against plain Python."""

import contextlib
import random
import struct
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cache_formats import llama_format
from cache_formats.cache import Cache, write_cache
from cache_formats.identity import Format
from cache_formats.learned import MAX_HISTORY_TOKENS, History, Run
from cache_formats.support.errors import InputError
from cache_formats.tables import BREAK, count_ngrams
from cache_formats.tally import Tally
from tests.rig import oracle
from tests.rig.strategies import any_tokens, caches, texts

pytestmark = pytest.mark.kernels


@given(st.lists(texts(any_tokens), max_size=3), st.integers(1, 8))
def test_counting_never_spans_a_break(documents, order):
    tokens = np.array([token for document in documents for token in (*document, BREAK)], np.int32)
    assert oracle.from_tables([count_ngrams(tokens, order)]) == oracle.count(documents, [order])


@given(caches())
def test_both_formats_round_trip(counts):
    source = Cache(oracle.write_llama("in.bin", counts))
    summary = write_cache(Path("a.lkc"), Format.MAPPED, source.tables())
    mapped = Cache(Path("a.lkc"))
    mapped.verify()
    write_cache(Path("back.bin"), Format.LLAMA, mapped.tables())
    assert oracle.read_llama("back.bin") == counts
    assert summary.n_ngrams == len(counts)
    assert summary.total_count == sum(followers.total() for followers in counts.values())


@given(texts(any_tokens), st.lists(any_tokens, min_size=1, max_size=8))
def test_packed_keys_of_any_length_are_found(tokens, other):
    tables = [count_ngrams(np.array(tokens, np.int32), order) for order in range(1, 9)]
    write_cache(Path("a.lkc"), Format.MAPPED, filter(None, tables))
    packed, counts = Cache(Path("a.lkc")).packed, oracle.count([tokens], range(1, 9))
    for key in [*counts, tuple(other)]:
        assert packed.followers(key) == counts.get(key, {})


def test_long_lists_in_any_order_are_sorted_and_searched():
    rng = random.Random(1)
    counts = {(7, second): Counter({second: 3}) for second in rng.sample(range(5000), 700)}
    counts[1, 2] = Counter({t: rng.choice([1, 9, 5000]) for t in rng.sample(range(2**21), 3000)})
    packed = Cache(oracle.write_llama("a.bin", counts)).packed
    for key in [(1, 2), *((7, second) for second in range(5001))]:
        assert packed.followers(key) == counts.get(key, {})


@given(st.lists(caches(), max_size=40), st.sampled_from([64, 2000, 1 << 20]))
def test_a_tally_is_the_sum_whatever_its_memory(parts, memory):
    Path("joined.bin").write_bytes(b"".join(map(oracle.llama_bytes, parts)))
    with Tally(memory, Path()) as tally:
        for table in llama_format.read_tables(Path("joined.bin"), window_bytes=memory):
            tally.add(table)
        assert oracle.from_tables(tally.blocks()) == oracle.add(*parts)


@pytest.mark.parametrize(
    ("tail", "cause"),
    [
        (struct.pack("<6i", 1, 2, -1, -1, 1, 3), "ends inside the record at byte 28"),
        (b"\1", "ends inside the record at byte 28"),
        (struct.pack("<7i", 1, 2, -1, -1, -5, 3, 1), "-5 followers at byte 44"),
        (struct.pack("<7i", 1, 2, -1, -1, 2**31 - 1, 3, 1), "2147483647 followers at byte 44"),
        (struct.pack("<7i", 1, 2, -1, -1, 1, 3, 0), "count of 0 at byte 52"),
        (struct.pack("<7i", 1, -1, 2, -1, 1, 3, 1), "token id of -1 .* at byte 32"),
    ],
)
@pytest.mark.parametrize("window", [None, 32])
def test_damage_to_llamas_format_is_located(tail, cause, window):
    Path("bad.bin").write_bytes(oracle.llama_bytes({(1, 2): {3: 1}}) + tail)
    with pytest.raises(InputError, match=f"bad.bin.*{cause}"):
        list(llama_format.read_tables(Path("bad.bin"), window))


def test_any_changed_byte_of_a_mapped_file_is_found_or_harmless():
    tokens = np.random.default_rng(0).integers(0, 12, 600, np.int32)
    write_cache(Path("a.lkc"), Format.MAPPED, [count_ngrams(tokens, 2)])
    original, counts, num_found = Path("a.lkc").read_bytes(), oracle.count([tokens]), 0
    for position in range(8, len(original), 7):
        damaged = bytearray(original)
        damaged[position] ^= 0xFF
        Path(f"{position}.lkc").write_bytes(damaged)
        num_found += 1
        with contextlib.suppress(InputError):
            cache = Cache(Path(f"{position}.lkc"))
            for key in counts:
                cache.packed.followers(key)  # Must stay inside the file.
            cache.verify()
            assert oracle.from_tables(cache.tables()) == counts  # Only padding was hit.
            num_found -= 1
    assert num_found > 0.9 * len(original) / 7


def test_history_drops_its_oldest_tokens():
    old = History.of([Run(np.full(10, 1), np.full(10, 2)), Run(np.full(5, 3), np.full(5, 4))])
    joined = old.followed_by(History.of([Run(np.full(MAX_HISTORY_TOKENS - 9, 5), np.full(2, 6))]))
    assert joined.lengths.tolist() == [[2, 5], [MAX_HISTORY_TOKENS - 9, 2]]
    assert joined.tokens[:8].tolist() == [3, 3, 4, 4, 4, 4, 4, 5]
