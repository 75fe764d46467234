"""A file's bytes, in blocks, decompressed if need be."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import IO, Any

from lookup_base.errors import InputError, blaming
from lookup_cli.corpus.settings import STDIN, Input

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_BYTES = 1 << 18
_COMPRESSED_SUFFIXES = (".gz", ".xz", ".zst", ".bz2")
_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
}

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
        start = raw.read(16)
        file: IO[bytes] = io.BufferedReader(_Counted(start, raw, on_bytes))
        for magic, opener in _OPENERS.items():
            if not source.binary and re.match(magic, start):
                file = stack.enter_context(opener(file))
        try:
            while block := file.read(BLOCK_BYTES):
                yield block
        except (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise InputError(f"{source}: cannot decompress: {error}") from error


def read_arriving() -> Iterator[bytes]:
    """Yield standard input as it arrives, since the other process may wait for each answer."""
    with blaming("standard input", "read"):
        yield from iter(lambda: os.read(sys.stdin.fileno(), BLOCK_BYTES), b"")


class _Counted(io.RawIOBase):
    """Puts the first bytes back in front of a stream that cannot seek, and reports progress."""

    def __init__(self, start: bytes, rest: IO[bytes], on_bytes: OnBytes) -> None:
        self._start, self._rest, self._on_bytes = io.BytesIO(start), rest, on_bytes

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._start.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        self._on_bytes(len(data))
        return len(data)
