"""An entry, and its file. docs/formats.md describes the layout."""

import struct
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from lookup_cli.prompt_cache.keys import KEY_BYTES

Bytes = NDArray[np.uint8]

MAGIC, VERSION = b"LOOKUPKV", 1
NOTHING: Bytes = np.empty(0, np.uint8)
_HEADER = struct.Struct(f"<8sI{KEY_BYTES}sfQQQ")
_CHECKSUM_BYTES = 16
_PIECE = 256 << 10  # A piece is summed while it is still in the processor's cache.


class Entry(NamedTuple):
    cells: Bytes  # In llama.cpp's own form, as is the next.
    recurrent_state: Bytes
    hidden_states: Bytes  # The floats that a head reads, token by token.
    prefill_seconds: float  # What these tokens took, and so what loading them may take.

    @property
    def size(self) -> int:
        """Of its file."""
        return _HEADER.size + sum(map(len, self[:3])) + _CHECKSUM_BYTES


def write_entry(file: BinaryIO, key: bytes, entry: Entry) -> None:
    checksum = xxhash.xxh3_128()
    header = _HEADER.pack(MAGIC, VERSION, key, entry.prefill_seconds, *map(len, entry[:3]))
    for part in (memoryview(header), *(part.data for part in entry[:3])):
        checksum.update(part)
        file.write(part)
    file.write(checksum.digest())


def read_entry(file: BinaryIO, file_size: int, key: bytes) -> Entry | None:
    """Return None for a file that is damaged, of another version, or another entry's."""
    if len(header := file.read(_HEADER.size)) < _HEADER.size:
        return None
    magic, version, own_key, seconds, *sizes = _HEADER.unpack(header)
    expected = MAGIC, VERSION, key, _HEADER.size + sum(sizes) + _CHECKSUM_BYTES
    if (magic, version, own_key, file_size) != expected:
        return None
    checksum, content = xxhash.xxh3_128(header), np.empty(sum(sizes), np.uint8)
    for start in range(0, len(content), _PIECE):
        piece = content[start : start + _PIECE].data
        file.readinto(piece)  # type: ignore[attr-defined]
        checksum.update(piece)
    if file.read(_CHECKSUM_BYTES) != checksum.digest():
        return None
    cells, recurrent_state, hidden_states = np.split(content, np.cumsum(sizes[:2]))
    return Entry(cells, recurrent_state, hidden_states, seconds)
