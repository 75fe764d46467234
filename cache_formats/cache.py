"""A cache file of either format: opening it, and writing it."""

import io
import itertools
import mmap
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, BinaryIO

from cache_formats import llama_format
from cache_formats.container import MAGIC, Container, ContainerWriter, natural
from cache_formats.identity import Format, Vocabulary
from cache_formats.learned import Learned, read_learned, write_learned
from cache_formats.packed import Packed
from cache_formats.packing import read_counts, view_counts, write_counts
from cache_formats.support.errors import InputError, blaming
from cache_formats.support.files import replacing
from cache_formats.tables import Table, Totals, add_streams, whole_keys
from cache_formats.tally import scratch_file

_FILE_FOR_EACH = "keep it, and use a dynamic cache of its own for each tokenizer"


@dataclass(frozen=True)
class CacheSummary:
    """A cache's size. The field names are the JSON keys of `create`, `merge` and `inspect`."""

    format: str
    n_ngrams: int
    n_entries: int
    total_count: int
    bytes: int

    @classmethod
    def of(cls, cache_format: Format, totals: Totals, size: int) -> "CacheSummary":
        return cls(str(cache_format), totals.num_keys, totals.num_entries, totals.total_count, size)


class Cache:
    """An open cache. A .lkc is memory-mapped; a llama.cpp cache is converted to one in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.format = detect_format(path)
        with blaming(path, "read"), path.open("rb") as file:
            self.size = file.seek(0, 2)
            if self.format is Format.MAPPED:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self._container = Container(mapping, str(path))
            else:
                self._container = _pack_in_memory(llama_format.read_tables(path), str(path))
        self.packed = view_counts(self._container)
        with self._container.reading_table():
            facts = self._container.facts
            sizes = [natural(facts[key]) for key in ("num_keys", "num_entries", "total_count")]
            self._stored = Totals(*sizes)
            self._stored.max_token = natural(facts["max_token"] + 1) - 1
            named = facts["vocabulary"]
            self.vocabulary = named and Vocabulary(
                str(named["name"]), str(named["fingerprint"]), natural(named["size"])
            )

    @cached_property
    def learned(self) -> Learned:
        return read_learned(self._container)

    def check_fits(self, vocabulary: Vocabulary) -> None:
        self.check_tokenizer(vocabulary)
        max_token = max(self._stored.max_token, self.learned.max_token)
        check_ids_fit(self.path, max_token, vocabulary)

    def check_tokenizer(self, wanted: Vocabulary) -> None:
        if self.vocabulary and self.vocabulary.fingerprint != wanted.fingerprint:
            # No corpus can give earlier runs back.
            is_dynamic = bool(self.learned) or 1 in self.packed.orders
            raise InputError(
                f"{self.path}: was made with the tokenizer of {self.vocabulary}, not that of "
                f"{wanted}; {_FILE_FOR_EACH if is_dynamic else 'rebuild it with `lookup create`'}"
            )

    def stored_tables(self) -> Iterator[Table]:
        """Yield the stored counts, without those of the history."""
        return read_counts(self._container, self.packed)

    def tables(self) -> Iterator[Table]:
        """Yield all counts, the history's too, as a sorted stream with whole keys."""
        return with_tables(self.stored_tables(), self.learned.history.tables())

    def all_packed(self) -> Packed:
        """Return `packed` with the history's counts added."""
        if not self.learned.history:
            return self.packed
        return view_counts(_pack_in_memory(self.tables(), str(self.path)))

    def summary(self) -> CacheSummary:
        totals = self._stored
        if self.learned.history:
            totals = Totals()
            for table in self.tables():
                totals.add(table)
        return CacheSummary.of(self.format, totals, self.size)

    def verify(self) -> None:
        """Read the whole file, and check that repacking gives the same bytes and totals."""
        self._container.verify(self._container.sections)
        with scratch_file(None) as file:
            writer = ContainerWriter(file)
            totals = write_counts(writer, self.stored_tables(), lambda: scratch_file(None))
        if totals != self._stored:
            raise self._container.damaged("its totals disagree with its counts")
        for name, section in writer.sections.items():
            if section.crc32 != self._container.sections[name].crc32:
                raise self._container.damaged(f"section {name!r} contradicts itself")


def open_for(path: Path, vocabulary: Vocabulary | None) -> Cache:
    """Open a cache, and raise InputError if it does not fit the vocabulary."""
    cache = Cache(path)
    if vocabulary:
        cache.check_fits(vocabulary)
    return cache


def detect_format(path: Path) -> Format:
    with blaming(path, "read"):
        if path.exists() and not path.is_dir() and not path.is_file():
            raise InputError(f"{path}: cannot read: a cache must be a regular file")
        with path.open("rb") as file:
            start = file.read(len(MAGIC))
    return Format.MAPPED if start[:4] == MAGIC[:4] else Format.LLAMA


def check_ids_fit(subject: object, max_token: int, vocabulary: Vocabulary) -> None:
    if max_token >= vocabulary.size:
        raise InputError(
            f"{subject}: token id {max_token} is outside the vocabulary of {vocabulary}; "
            "was it made with another tokenizer?"
        )


def with_tables(stream: Iterable[Table], extra: Iterable[Table]) -> Iterator[Table]:
    """Yield a sorted stream with `extra` added, which has at most one table of each order."""
    waiting = {table.order: table for table in extra}
    for order, blocks in itertools.groupby(stream, lambda block: block.order):
        yield from (waiting.pop(lower) for lower in sorted(waiting) if lower < order)
        if order in waiting:
            yield from whole_keys(add_streams([blocks, iter([waiting.pop(order)])]))
        else:
            yield from blocks
    yield from (waiting[order] for order in sorted(waiting))


def write_cache(
    path: Path,
    cache_format: Format,
    blocks: Iterable[Table],
    *,
    vocabulary: Vocabulary | None = None,
    learned: Learned | None = None,
    private: bool = False,
    backup: Path | None = None,
    scratch: Path | None = None,
) -> CacheSummary:
    """Write a sorted stream with whole keys atomically, and return the cache's size.

    llama.cpp's format cannot hold `learned`, so it gets only the history's n-gram counts.
    """
    learned = learned or Learned()
    with replacing(path, private=private or bool(learned), backup=backup) as file:
        if cache_format is Format.LLAMA:
            totals = llama_format.write_tables(file, with_tables(blocks, learned.history.tables()))
        else:
            folder = scratch or path.resolve().parent
            totals = _write_mapped(file, blocks, vocabulary, learned, lambda: scratch_file(folder))
        size = file.seek(0, 2)
    return CacheSummary.of(cache_format, totals, size)


def _pack_in_memory(blocks: Iterable[Table], name: str) -> Container:
    file = io.BytesIO()
    _write_mapped(file, _made_ahead(iter(blocks)), None, Learned(), io.BytesIO)
    return Container(file.getbuffer(), name)


def _made_ahead(blocks: Iterator[Table]) -> Iterator[Table]:
    """Yield the blocks, making each on another thread while the caller uses the previous block."""
    # The first block is made on this thread. Kernels load then, and `clock` pauses during a load,
    # so it would miss the other thread's work.
    yield from itertools.islice(blocks, 1)
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, blocks, None)
        while (block := coming.result()) is not None:
            coming = pool.submit(next, blocks, None)
            yield block


def _write_mapped(
    file: BinaryIO,
    blocks: Iterable[Table],
    vocabulary: Vocabulary | None,
    learned: Learned,
    open_scratch: Callable[[], IO[bytes]],
) -> Totals:
    writer = ContainerWriter(file)
    totals = write_counts(writer, blocks, open_scratch)
    write_learned(writer, learned)
    writer.finish({**asdict(totals), "vocabulary": vocabulary and asdict(vocabulary)})
    return totals
