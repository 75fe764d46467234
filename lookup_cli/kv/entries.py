"""The KV store's entries: their keys, their files, their eviction, and those kept in memory."""

import hashlib
import struct
from collections.abc import Iterable
from typing import BinaryIO, Generic, NamedTuple, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from cache_formats.tables import Tokens

KEY_BYTES = 32


class Span(NamedTuple):
    """The tokens whose cells an entry holds: a whole block, or the beginning of one."""

    start: int
    end: int
    is_checkpoint: bool = False  # Whether the entry also has the recurrent state at `end`.


def digest(*parts: bytes) -> bytes:
    return hashlib.blake2b(b"".join(parts), digest_size=KEY_BYTES).digest()


class Keys:
    """The keys of one text, which may grow. Each block's key is hashed into those after it."""

    def __init__(self, root: bytes, block_size: int) -> None:
        self._chain, self._block_size = [root], block_size

    def span(self, end: int, *, is_checkpoint: bool = False) -> Span:
        return Span((end - 1) // self._block_size * self._block_size, end, is_checkpoint)

    def of(self, span: Span, tokens: Tokens) -> bytes:
        number = span.start // self._block_size
        while len(self._chain) <= number:
            self._chain.append(self.of(self.span(len(self._chain) * self._block_size), tokens))
        own = tokens[span.start : span.end].astype("<i4").tobytes()
        return digest(self._chain[number], bytes([span.is_checkpoint]), own)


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


Name = TypeVar("Name")

_REFILL = 0.9  # Eviction frees a tenth of the room, so that few writes have to look at all entries.
_NANOSECONDS_A_TOKEN = 10


class Held(NamedTuple, Generic[Name]):
    stamp: int
    size: int
    name: Name


def stamp_of(used_ns: int, end: int) -> int:
    """A block is useless without those before it, so it counts as a little older than they are."""
    return used_ns - _NANOSECONDS_A_TOKEN * end


def victims(held: Iterable[Held[Name]], limit: int, size: int, stamp: int) -> list[Held[Name]]:
    """Return what to evict for a new entry. No newer entry goes, so that may not be enough."""
    ordered = sorted(held)
    total, chosen = sum(entry.size for entry in ordered) + size, []
    for entry in ordered if total > limit >= size else ():
        if total <= _REFILL * limit or entry.stamp > stamp:
            break
        chosen.append(entry)
        total -= entry.size
    return chosen


class MemoryCache:
    """Only the step thread adds and evicts. Any thread may look an entry up."""

    def __init__(self, limit: int) -> None:
        self.limit, self.size = limit, 0
        self._entries: dict[bytes, Entry] = {}
        self._stamps: dict[bytes, int] = {}

    def get(self, key: bytes) -> Entry | None:
        return self._entries.get(key)

    def touch(self, key: bytes, stamp: int) -> bool:
        """Mark an entry as used, and return whether it is there."""
        if key in self._entries:
            self._stamps[key] = stamp
        return key in self._entries

    def put(self, key: bytes, entry: Entry, stamp: int) -> bool:
        """Return whether there was room."""
        if self.touch(key, stamp):
            return True
        if self.size + entry.size > self.limit:
            held = (Held(self._stamps[key], it.size, key) for key, it in self._entries.items())
            for victim in victims(held, self.limit, entry.size, stamp):
                del self._entries[victim.name], self._stamps[victim.name]
                self.size -= victim.size
        if self.size + entry.size > self.limit:
            return False
        self._entries[key], self._stamps[key] = entry, stamp
        self.size += entry.size
        return True

    def clear(self) -> None:
        self._entries, self._stamps, self.size = {}, {}, 0
