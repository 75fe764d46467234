"""Inputs of any kind to documents, in passages of bounded size."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cache_formats.errors import InputError, UsageError, blaming
from lookup_cli.corpus.records import RECORD_SUFFIXES, Content, Record, read_records
from lookup_cli.corpus.settings import STDIN, Input, Reading
from lookup_cli.corpus.streams import BLOCK_BYTES, OnBytes, ignore_bytes, read_blocks, suffix_of
from lookup_cli.corpus.text import looks_binary, read_text, unescape
from lookup_cli.corpus.token_files import TOKEN_SUFFIXES, read_tokens

_MAX_HELD_BYTES = 1 << 20
_MAX_WARNINGS = 5
_NOTABLE_BYTES = 1 << 25
_log = logging.getLogger("lookup")


class Passage(NamedTuple):
    """A stretch of one document."""

    content: Content
    where: str
    opens: bool = True
    closes: bool = True
    lead: bytes = b""  # The text just before it, which decides how its start is tokenized.


class File(NamedTuple):
    source: Input
    size: int | None
    in_folder: bool = False


class Corpus:
    """Lists its files at once, so that a missing one is found before any work."""

    def __init__(
        self, inputs: Sequence[Input], reading: Reading, text: bytes | None = None
    ) -> None:
        self.reading = reading
        self.name = ", ".join(["-p"] * (text is not None) + [str(source) for source in inputs])
        self._text = text
        self.skipped: Counter[str] = Counter()
        self.files = [file for source in inputs for file in self._list(source)]
        if reading.field and not any(self.holds_records(file) for file in self.files):
            raise UsageError(f"--field: applies to .jsonl files, and {self.name} has none")

    @property
    def size(self) -> int | None:
        sizes = [file.size for file in self.files if file.size is not None]
        return sum(sizes) if len(sizes) == len(self.files) else None

    def holds_records(self, file: File) -> bool:
        is_piped = file.size is None and not file.source.binary
        return suffix_of(file.source) in RECORD_SUFFIXES or (is_piped and bool(self.reading.field))

    def passages(
        self, vocabulary_size: int | None, on_bytes: OnBytes = ignore_bytes
    ) -> Iterator[Passage]:
        yield from self.inline_passages()
        for file in self.files:
            yield from self.passages_of(file, vocabulary_size, on_bytes)

    def inline_passages(self) -> Iterator[Passage]:
        return split_content(self._text or b"", "-p")

    def passages_of(
        self, file: File, vocabulary_size: int | None, on_bytes: OnBytes
    ) -> Iterable[Passage]:
        if not file.in_folder:
            return self._read(file, vocabulary_size, on_bytes)
        # One odd file must not end a run over a whole tree, so each is tried before it counts.
        try:
            held = self._try_reading(file, vocabulary_size)
        except InputError as error:
            self.skip(error)
            held = []
        if held is None:
            return self._read(file, vocabulary_size, on_bytes)
        on_bytes(file.size or 0)
        return held

    def skip(self, error: InputError) -> None:
        self.skipped["unreadable"] += 1
        if self.skipped["unreadable"] <= _MAX_WARNINGS:
            _log.warning(f"Skipped {error}")

    def report_skipped(self) -> None:
        if self.skipped:
            counts = (f"{count:,} {kind}" for kind, count in sorted(self.skipped.items()))
            noun = "file" if self.skipped.total() == 1 else "files"
            _log.info(f"Skipped {' and '.join(counts)} {noun}.")

    def _list(self, source: Input) -> Iterator[File]:
        if source.path == STDIN:
            yield File(source, None)
            return
        with blaming(source, "read"):
            size = source.path.stat().st_size
            if source.path.is_dir():
                yield from self._list_folder(source.path, source.binary)
            else:
                yield File(source, size if source.path.is_file() else None)

    def _list_folder(self, folder: Path, binary: bool) -> Iterator[File]:
        from lookup_cli.corpus.folders import walk

        for path in walk(folder):
            if path is None:
                self.skipped["ignored"] += 1
            elif isinstance(path, InputError):
                self.skip(path)
            else:
                yield File(Input(path, binary), path.stat().st_size, in_folder=True)

    def _try_reading(self, file: File, vocabulary_size: int | None) -> list[Passage] | None:
        """Read a file through. Return its passages, or None if they are too many to hold."""
        if not file.source.binary and suffix_of(file.source) != ".npy":
            with contextlib.closing(read_blocks(file.source)) as blocks:
                if looks_binary(next(blocks, b""), self.reading):
                    self.skipped["binary"] += 1
                    return []
        if (file.size or 0) > _NOTABLE_BYTES:
            _log.info(f"Checking {file.source} before it is counted.")
        held, size = [], 0
        for passage in self._read(file, vocabulary_size, ignore_bytes):
            size += len(passage.content) + 100
            if size <= _MAX_HELD_BYTES:
                held.append(passage)
        return held if size <= _MAX_HELD_BYTES else None

    def _read(
        self, file: File, vocabulary_size: int | None, on_bytes: OnBytes
    ) -> Iterator[Passage]:
        source = file.source
        if suffix_of(source) in TOKEN_SUFFIXES:
            yield from _document(
                read_tokens(source, self.reading, vocabulary_size, on_bytes), str(source)
            )
        elif self.holds_records(file):
            for record in read_records(source, self.reading, on_bytes):
                for content in self._contents(record, vocabulary_size):
                    yield from split_content(self.unescaped(content), record.where)
        else:
            yield from _document(read_text(source, self.reading, on_bytes), str(source))

    def unescaped(self, content: Content) -> Content:
        return unescape(content) if self.reading.escape and isinstance(content, bytes) else content

    def _contents(self, record: Record, vocabulary_size: int | None) -> list[Content]:
        names = [self.reading.field] if self.reading.field else ["text", "completion", "messages"]
        name = record.first_of(*names)
        if record.holds_messages(name):
            return [record.spoken(message) for message in record.messages(name)]
        return [record.content(name, vocabulary_size)]


def split_content(content: Content, where: str) -> Iterator[Passage]:
    starts = range(0, len(content), BLOCK_BYTES)
    return _document((content[start : start + BLOCK_BYTES] for start in starts), where)


def _document(blocks: Iterable[Content], where: str) -> Iterator[Passage]:
    """Mark the first and the last block. An empty document gives nothing."""
    held, opens = None, True
    for block in filter(len, blocks):
        if held is not None:
            yield Passage(held, where, opens, closes=False)
            opens = False
        held = block
    if held is not None:
        yield Passage(held, where, opens, closes=True)
