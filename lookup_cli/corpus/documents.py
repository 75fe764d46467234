"""Inputs of any kind to documents, in passages of bounded size, and what is left out of them."""

import contextlib
import logging
import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import AnyStr, NamedTuple

from cache_formats.support.errors import InputError, UsageError, blaming
from lookup_cli.chat.messages import spoken
from lookup_cli.corpus.folders import Choice, Found, LeftOut, walk
from lookup_cli.corpus.logs import formats
from lookup_cli.corpus.logs.companions import companions_among
from lookup_cli.corpus.logs.conversations import Conversation, Gatherer
from lookup_cli.corpus.logs.formats import PARQUET, TEXT
from lookup_cli.corpus.logs.parquet import read_parquet
from lookup_cli.corpus.logs.records import Content, Record
from lookup_cli.corpus.logs.shapes import ShapeReader
from lookup_cli.corpus.settings import STDIN, Input, Reading
from lookup_cli.corpus.text import (
    BLOCK_BYTES,
    OnBytes,
    decode,
    ignore_bytes,
    numbered_lines,
    read_blocks,
    read_text,
    suffix_of,
    unescape,
    why_not_text,
)
from lookup_cli.corpus.token_files import TOKEN_SUFFIXES, read_tokens

_MAX_NAMED = 5
_MAX_SECRETS = 20
_log = logging.getLogger("lookup")


class Omissions:
    def __init__(self) -> None:
        self.files: Counter[str] = Counter()  # By the reason.
        self.parts: Counter[str] = Counter()  # Skipped parts of messages, by their type.
        self.num_records = 0
        self._first_records: list[InputError] = []

    def leave_out(self, path: Path, why: str) -> None:
        self.files[why] += 1
        if why == "secret" and self.files[why] <= _MAX_SECRETS:
            _log.warning(f"Skipped {path}, which may hold secrets. To read it, name it with -f.")

    def skip_file(self, error: InputError) -> None:
        self.files["unreadable"] += 1
        if self.files["unreadable"] <= _MAX_NAMED:
            _log.warning(f"Skipped {error}")

    def skip_record(self, error: InputError) -> None:
        self.num_records += 1
        self._first_records += [error][: _MAX_NAMED - len(self._first_records)]

    def why_nothing_is_left(self) -> str | None:
        return f"has no usable request: {self._first_records[0]}" if self.num_records else None

    def report(self) -> None:
        if self.files:
            _log.info(f"Skipped {_listed(self.files, 'file')}.")
        if self.num_records:
            causes = "; ".join(map(str, self._first_records))
            more = "; and more" * (self.num_records > _MAX_NAMED)
            noun = "request" if self.num_records == 1 else "requests"
            _log.warning(f"Skipped {self.num_records:,} {noun}: {causes}{more}.")
        if parts := +self.parts:
            _log.warning(f"Not read: {_listed(Counter(dict(parts.most_common(8))), 'part')}.")


def _listed(counts: Counter[str], noun: str) -> str:
    kinds = " and ".join(f"{count:,} {kind}" for kind, count in sorted(counts.items()))
    return f"{kinds} {noun}{'s' * (counts.total() != 1)}"


_MAX_HELD_BYTES = 1 << 20


class Passage(NamedTuple):
    """A stretch of one document."""

    content: Content
    where: str
    opens: bool = True
    closes: bool = True
    lead: bytes = b""  # The preceding text, which affects how the passage's start is tokenized.


class File(NamedTuple):
    source: Input
    size: int | None
    in_folder: bool = False
    is_private: bool = False
    input_format: str = TEXT


class Corpus:
    """A command's input files. They are listed at once, so a missing file is found before any work.

    With `expects_logs`, a .json or .csv file that the user names is read as records. Otherwise it
    is read as plain text.
    """

    def __init__(
        self,
        inputs: Sequence[Input],
        reading: Reading,
        text: bytes | None = None,
        *,
        expects_logs: bool = False,
    ) -> None:
        self.reading, self._text, self._expects_logs = reading, text, expects_logs
        self.name = ", ".join(["-p"] * (text is not None) + [str(source) for source in inputs])
        self.omissions, self._origins = Omissions(), dict[object, str]()
        choice = Choice(reading)
        listed = [file for source in inputs for file in self._list(source, choice)]
        listed = [file._replace(input_format=self._format_of(file)) for file in listed]
        for source, _, in_folder, _, input_format in listed:  # A name such as .zip tells at once.
            is_decoded = not (in_folder or source.binary or input_format == PARQUET)
            if is_decoded and (kind := why_not_text(source, b"", reading)):
                raise InputError(f"{source}: is {kind}")
        self.files = listed if reading.include else self._without_companions(listed)
        self.reading = replace(reading, is_one_of_many=len(self.files) > 1)
        if reading.include and not any(source.path.is_dir() for source in inputs):
            raise UsageError(
                f"--include: chooses among a folder's files, and {self.name} is not a folder"
            )
        if not self.files and text is None and self.omissions.files["excluded"]:
            raise UsageError(f"{self.name}: --include and --exclude leave no file")
        for flag, name in (("--field", reading.field), ("--prompt-field", reading.prompt_field)):
            if name and all(file.input_format == TEXT for file in self.files):
                raise UsageError(
                    f"{flag}: applies to .jsonl, .json, .csv and .parquet files, and {self.name} "
                    "has none; --input-format names the kind of any other"
                )

    @property
    def paths(self) -> list[Path]:
        return [file.source.path for file in self.files]

    @property
    def is_private(self) -> bool:
        """Whether any of the text is not in a file that everyone may read."""
        return bool(self._text) or any(file.is_private for file in self.files)

    @property
    def size(self) -> int | None:
        sizes = [file.size for file in self.files if file.size is not None]
        return sum(sizes) if len(sizes) == len(self.files) else None

    def records(self, file: File, on_bytes: OnBytes = ignore_bytes) -> Iterator[Record]:
        for record in self._records(file, on_bytes):
            if isinstance(record, InputError):
                raise record
            yield record

    def requests(self) -> Iterator[Record | InputError]:
        """Yield a request for each record of a log, and for each non-blank line of a text file."""
        field = self.reading.field or "prompt"
        for passage in self.inline_passages():
            yield Record({field: bytes(passage.content).decode(errors="replace")}, "-p")
        for file in self.files:
            if file.input_format != TEXT:
                for record in self._records(file, ignore_bytes):
                    yield from record.requests() if isinstance(record, Conversation) else [record]
                continue
            texts = decode(file.source, read_blocks(file.source), self.reading)
            for number, line in numbered_lines(file.source, self._watching_for_a_log(file, texts)):
                if line.strip():
                    yield Record({field: line.strip()}, f"{file.source}: line {number}")

    def count_records(self) -> int | None:
        """Return the number of records, or None unless all inputs are logs that can be reread."""
        if self.size is None or any(file.input_format == TEXT for file in self.files):
            return None
        kept, self.omissions = self.omissions, Omissions()  # The real reading counts those.
        try:
            return sum(1 for _ in self.requests())
        except InputError:
            return None
        finally:
            self.omissions = kept

    def shapes(self, vocabulary_size: int | None) -> ShapeReader:
        return ShapeReader(self.reading, vocabulary_size, self.omissions.parts)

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
        is_known = suffix_of(file.source) == ".npy" or file.input_format == PARQUET
        may_be_binary = not (file.source.binary or is_known)
        try:
            if not (
                may_be_binary and why_not_text(file.source, self._start_of(file), self.reading)
            ):
                return self._as_far_as_sound(self._read(file, vocabulary_size, on_bytes))
            self.omissions.leave_out(file.source.path, "binary")
        except InputError as error:
            self.omissions.skip_file(error)
        on_bytes(file.size or 0)
        return []

    def _records(self, file: File, on_bytes: OnBytes) -> Iterator[Record | InputError]:
        if file.input_format == PARQUET:
            return read_parquet(file.source, on_bytes)
        texts = decode(file.source, read_blocks(file.source, on_bytes), self.reading)
        records = formats.read_records(file.source, texts, file.input_format, self.reading)
        if file.input_format == "csv" or self.reading.field or self.reading.prompt_field:
            return records
        parts, skip = self.omissions.parts, self.omissions.skip_record
        return Gatherer(str(file.source), self._origins, parts, skip).read(records)

    def _list(self, source: Input, choice: Choice) -> Iterator[File]:
        if source.path == STDIN:
            yield File(source, None, is_private=True)
            return
        with blaming(source, "read"):
            status = source.path.stat()
        if stat.S_ISDIR(status.st_mode):
            for entry in walk(source.path, choice):
                if isinstance(entry, Found):
                    yield File(Input(entry.path, source.binary), entry.size, True, entry.is_private)
                elif isinstance(entry, LeftOut):
                    self.omissions.leave_out(entry.path, entry.why)
                else:
                    self.omissions.skip_file(entry)
        elif choice.excludes(os.path.normpath(source.path)):
            self.omissions.leave_out(source.path, "excluded")
        elif stat.S_ISREG(status.st_mode):
            yield File(source, status.st_size, is_private=not status.st_mode & stat.S_IROTH)
        else:
            yield File(source, None, is_private=True)

    def _without_companions(self, files: list[File]) -> list[File]:
        found = [it for it in files if it.in_folder]
        if all(it.input_format == TEXT for it in found):
            return files
        companions, kept = companions_among([it.source.path for it in found]), []
        for file in files:
            if file.in_folder and file.input_format == TEXT and file.source.path in companions:
                self.omissions.leave_out(file.source.path, "bookkeeping")
            else:
                kept.append(file)
        others = (it for it in kept if it.in_folder and it.size and it.input_format == TEXT)
        if self._expects_logs and (text := next(filter(self._is_text, others), None)):
            _log.warning(
                f"Beside the logs, other files such as {text.source} are read as plain text. "
                "--exclude leaves them out."
            )
        return kept

    def _is_text(self, file: File) -> bool:
        with contextlib.suppress(InputError):  # Reading it will name the cause.
            return not why_not_text(file.source, self._start_of(file), self.reading)
        return False

    def _format_of(self, file: File) -> str:
        reading, by_name = self.reading, formats.BY_SUFFIX.get(suffix_of(file.source))
        if file.source.binary or suffix_of(file.source) in TOKEN_SUFFIXES:
            return TEXT
        if reading.input_format or by_name in ("jsonl", PARQUET):
            return reading.input_format or by_name or TEXT
        if by_name == "json" and not (reading.field or reading.prompt_field):
            with contextlib.suppress(InputError):  # Reading it will name the cause.
                if file.size and formats.is_an_export(file.source, self._start_of(file), reading):
                    return by_name
        if file.in_folder:  # A source tree has .json and .csv files that are no logs.
            return TEXT
        if reading.field or reading.prompt_field:
            return by_name or ("jsonl" if file.size is None else TEXT)
        if not (by_name and self._expects_logs):
            return TEXT
        if not file.size or formats.has_known_names(self._start_of(file), by_name, reading):
            return by_name
        _log.warning(
            f"{file.source} is read as plain text, since it has no field such as 'prompt' or "
            "'completion'. If it is a log, name its fields with --field and --prompt-field."
        )
        return TEXT

    def _watching_for_a_log(self, file: File, blocks: Iterator[AnyStr]) -> Iterator[AnyStr]:
        is_watched = not (file.in_folder or file.source.binary or self.reading.input_format)
        for block in blocks:
            if is_watched and block:
                is_watched = False
                start = block.decode(errors="replace") if isinstance(block, bytes) else block
                if kind := formats.recognise(start):
                    _log.warning(
                        f"{file.source} looks like a log, and is read as plain text. "
                        f"For its records, add --input-format {kind}."
                    )
            yield block

    def _start_of(self, file: File) -> bytes:
        with contextlib.closing(read_blocks(file.source)) as blocks:
            return next(blocks, b"")

    def _as_far_as_sound(self, passages: Iterator[Passage]) -> Iterator[Passage]:
        """Yield a file's passages up to its first error, so that one bad file does not end the run.

        A small file with an error is left out whole.
        """
        held: list[Passage] = []
        size = 0
        try:
            for passage in passages:
                size += len(passage.content) + 100
                if size > _MAX_HELD_BYTES:
                    yield from held
                    held = []
                held.append(passage)
        except InputError as error:
            is_large = size > _MAX_HELD_BYTES
            self.omissions.skip_file(InputError(f"the rest of {error}") if is_large else error)
            held = [held[-1]._replace(closes=True)] if is_large else []
        yield from held

    def _read(
        self, file: File, vocabulary_size: int | None, on_bytes: OnBytes
    ) -> Iterator[Passage]:
        source = file.source
        if suffix_of(source) in TOKEN_SUFFIXES:
            yield from _document(
                read_tokens(source, self.reading, vocabulary_size, on_bytes), str(source)
            )
        elif file.input_format == TEXT:
            blocks = read_text(source, self.reading, on_bytes)
            yield from _document(self._watching_for_a_log(file, blocks), str(source))
        else:
            shapes = self.shapes(vocabulary_size)
            for record in self.records(file, on_bytes):
                if isinstance(record, Conversation):
                    texts: list[Content] = [
                        record.utf8(spoken(it)) for it in record.messages[record.num_copied :]
                    ]
                else:
                    texts = shapes.texts(record)
                if not texts:
                    self.omissions.skip_record(record.error("it has no answer"))
                for content in texts:
                    yield from split_content(self.unescaped(content), record.where)

    def unescaped(self, content: Content) -> Content:
        return unescape(content) if self.reading.escape and isinstance(content, bytes) else content


def split_content(content: Content, where: str) -> Iterator[Passage]:
    starts = range(0, len(content), BLOCK_BYTES)
    return _document((content[start : start + BLOCK_BYTES] for start in starts), where)


def _document(blocks: Iterable[Content], where: str) -> Iterator[Passage]:
    """Yield the blocks as passages, marking the first and last. Empty blocks are skipped."""
    held, opens = None, True
    for block in filter(len, blocks):
        if held is not None:
            yield Passage(held, where, opens, closes=False)
            opens = False
        held = block
    if held is not None:
        yield Passage(held, where, opens, closes=True)
