"""A file's text: decompressed, decoded, and with one kind of line end."""

import codecs
import contextlib
import io
import itertools
import os
import re
import sys
from collections.abc import Callable, Generator, Iterable, Iterator

from xopen import xopen

from cache_formats.support.errors import InputError, blaming
from lookup_cli.corpus.settings import STDIN, Input, Reading

BLOCK_BYTES = 1 << 18
_COMPRESSED_SUFFIXES = (".gz", ".xz", ".zst", ".bz2")

OnBytes = Callable[[int], None]


def ignore_bytes(_size: int) -> None:
    """Do nothing: the default progress callback."""


def suffix_of(source: Input) -> str:
    """Return the suffix that tells what a file holds: ".jsonl" for "log.JSONL.gz"."""
    path = source.path
    if source.binary:
        return ""
    return (
        path.with_suffix("") if path.suffix.lower() in _COMPRESSED_SUFFIXES else path
    ).suffix.lower()


def read_blocks(source: Input, on_bytes: OnBytes = ignore_bytes) -> Generator[bytes, None, None]:
    """Yield the decompressed content. `on_bytes` gets the size of each read from the raw file."""
    with blaming(source, "read"), contextlib.ExitStack() as stack:
        raw = (
            sys.stdin.buffer
            if source.path == STDIN
            else stack.enter_context(source.path.open("rb"))
        )
        file, position = raw if source.binary else xopen(raw, "rb", threads=0), 0
        try:
            while block := file.read(BLOCK_BYTES):
                before, position = position, raw.tell() if raw.seekable() else position + len(block)
                on_bytes(position - before)
                yield block
        except Exception as error:  # Each decompressor has errors of its own.
            if file is raw or isinstance(error, MemoryError):
                raise
            raise InputError(f"{source}: cannot decompress: {error}") from error


def read_arriving() -> Iterator[bytes]:
    """Yield standard input as it arrives, since the other process may wait for each answer."""
    with blaming("standard input", "read"):
        yield from iter(lambda: os.read(sys.stdin.fileno(), BLOCK_BYTES), b"")


# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKED = ("utf-32-le", "utf-32-be", "utf-8", "utf-16-le", "utf-16-be")
_SNIFFED_BYTES = 8000
MAX_PROMPT_BYTES = 1 << 24
MAX_LINE_CHARACTERS = 1 << 26
_UNPACK = "not text; unpack it, and give the folder"
_NOT_TEXT = {
    **dict.fromkeys((".tar", ".tgz"), f"a tar archive, {_UNPACK}"),
    ".zip": f"a zip archive, {_UNPACK}",
    ".pdf": "a PDF, not text; take its text out first, as with pdftotext",
    ".parquet": "a Parquet file, not text; it can be a corpus, a log or a batch",
    ".xlsx": "an Excel workbook, not text; save it as CSV",
    ".gguf": "a GGUF model, not text; a model follows -m",
    ".lkc": "a lookup cache, not text; a cache follows -lcs or -lcd",
}
_HAS_ZEROS = "not text, since it has zero bytes; if it is in UTF-16, name that with --encoding"
_ESCAPE = re.compile(rb"""\\(?:([nrt'"\\])|x([0-9a-fA-F]{2}))""")
_ESCAPED = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}


def read_text(source: Input, reading: Reading, on_bytes: OnBytes = ignore_bytes) -> Iterator[bytes]:
    """Yield a document's bytes as `-f` or `-bf` gives them to the tokenizer."""
    blocks: Iterator[bytes] = read_blocks(source, on_bytes)
    if not source.binary:
        blocks = _without_last_newline(text.encode() for text in decode(source, blocks, reading))
    return _unescaped(blocks) if reading.escape else blocks


def read_small_text(source: Input, max_bytes: int, reading: Reading | None = None) -> bytes:
    """Read a prompt, a schema or the like, whole."""
    content = bytearray()
    for block in read_text(source, reading or Reading()):
        content += block
        if len(content) > max_bytes:
            raise InputError(f"{source}: is larger than the limit of {max_bytes:,} bytes")
    return bytes(content)


def decode(
    source: Input, blocks: Iterator[bytes], reading: Reading, *, lenient: bool = False
) -> Iterator[str]:
    """Yield the text, without a byte order mark and with "\\n" for every line end."""
    first = next(blocks, b"")
    if not lenient and (kind := why_not_text(source, first, reading)):
        raise InputError(f"{source}: is {kind}")
    encoding, offset = encoding_of(first, reading.encoding)
    decoder = codecs.getincrementaldecoder(encoding)("replace" if lenient else "strict")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    for block in itertools.chain([first[offset:]], blocks, [None]):
        offset += len(block or b"")
        try:
            text = decoder.decode(block or b"", final=block is None)
            if encoding != "utf-8":
                text.encode()  # Some codecs let lone surrogates through.
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                offset -= len(error.object) - error.start
            # --encoding would garble the other files.
            advice = (
                "save it as UTF-8"
                if reading.is_one_of_many
                else "name its encoding with --encoding (such as cp1252)"
            )
            message = f"{source}: is not valid {encoding.upper()} at byte {offset}; {advice}"
            raise InputError(message) from None
        yield newlines.decode(text, final=block is None)


def numbered_lines(source: Input, texts: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Split at "\\n" alone: JSON strings may hold the other Unicode line separators."""
    held: list[str] = []
    number, held_size = 1, 0
    for text in itertools.chain(texts, ["\n"]):
        *ended, rest = text.split("\n")
        for end in ended:
            yield number, "".join([*held, end])
            number, held, held_size = number + 1, [], 0
        held.append(rest)
        held_size += len(rest)
        if held_size > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{source}: line {number}: is past the limit of {MAX_LINE_CHARACTERS:,} characters"
            )


def why_not_text(source: Input, start: bytes, reading: Reading) -> str | None:
    """Judge by the file's name, and else as git does."""
    has_zeros = "\0" in glimpse(start[:_SNIFFED_BYTES], reading)
    return _NOT_TEXT.get(suffix_of(source)) or (_HAS_ZEROS if has_zeros else None)


def glimpse(start: bytes, reading: Reading) -> str:
    encoding, offset = encoding_of(start, reading.encoding)
    return start[offset:].decode(encoding, errors="ignore")


def unescape(text: bytes) -> bytes:
    r"""Apply llama.cpp's escapes: \n, \r, \t, \', \", \\ and \xHH."""
    return _ESCAPE.sub(
        lambda found: bytes([int(found[2], 16)]) if found[2] else _ESCAPED.get(found[1], found[1]),
        text,
    )


def encoding_of(start: bytes, named: str | None) -> tuple[str, int]:
    """Return the encoding, and the length of its byte order mark."""
    for encoding in _MARKED:
        if start.startswith(mark := "\ufeff".encode(encoding)):
            return encoding, len(mark)
    # Python's "utf-16" insists on a mark. Windows, where such files come from, is little-endian.
    name = codecs.lookup(named or "utf-8").name
    return "utf-16-le" if name == "utf-16" else name, 0


def _without_last_newline(blocks: Iterable[bytes]) -> Iterator[bytes]:
    held = b""
    for block in filter(None, blocks):
        if held:
            yield held
        held = block
    yield held.removesuffix(b"\n")


def _unescaped(blocks: Iterable[bytes]) -> Iterator[bytes]:
    held = b""
    for block in blocks:
        text = held + block
        # An escape is four bytes at most, and starts at the first of a run of backslashes.
        last = text.rfind(b"\\", max(0, len(text) - 3))
        cut = len(text) if last < 0 else last - (last - len(text[:last].rstrip(b"\\"))) % 2
        yield unescape(text[:cut])
        held = text[cut:]
    yield unescape(held)
