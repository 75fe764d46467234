"""The .lkc container: a header, aligned sections, and a checksummed table of the sections.

docs/formats.md is the specification.
"""

import json
import mmap
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from cache_formats.support.errors import InputError

MAGIC = b"\x89LKC\r\n\x1a\n"
VERSION = 1
_HEADER = struct.Struct("<8sIIQQ")  # Magic, version, the table's checksum, offset and size.
_ALIGNMENT = 64
_MAX_TABLE_BYTES = 1 << 20
_CHECK_STEP = 1 << 24

Buffer = mmap.mmap | memoryview


@dataclass
class Section:
    offset: int
    size: int = 0
    crc32: int = 0


class ContainerWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.sections: dict[str, Section] = {}
        file.write(bytes(_HEADER.size))

    def add(self, name: str, parts: Iterable[bytes | memoryview]) -> None:
        section = self.sections[name] = Section(self._align())
        for part in parts:
            section.size += self._file.write(part)
            section.crc32 = zlib.crc32(part, section.crc32)

    def finish(self, facts: dict[str, Any]) -> None:
        sections = {name: vars(section) for name, section in self.sections.items()}
        table = json.dumps({**facts, "sections": sections}, sort_keys=True).encode()
        offset = self._align()
        self._file.write(table)
        self._file.seek(0)
        self._file.write(_HEADER.pack(MAGIC, VERSION, zlib.crc32(table), offset, len(table)))

    def _align(self) -> int:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        return self._file.tell()


class Container:
    """A .lkc in memory. Opening reads the header and the table, and checks both."""

    def __init__(self, buffer: Buffer, name: str) -> None:
        self.buffer = buffer
        self.name = name
        if len(buffer) < _HEADER.size:
            raise self.damaged(f"the file ends inside its header, at byte {len(buffer)}")
        magic, version, crc32, offset, size = _HEADER.unpack_from(buffer)
        if magic != MAGIC:
            raise self.damaged("its first bytes were altered, as by a transfer in text mode")
        if version != VERSION:
            raise InputError(
                f"{name}: is .lkc version {version}, and this lookup reads version {VERSION}; "
                "upgrade lookup, or rebuild the cache"
            )
        if offset + size != len(buffer):
            raise self.damaged(f"it ends at byte {len(buffer)}, not at byte {offset + size}")
        if size > _MAX_TABLE_BYTES or zlib.crc32(buffer[offset:]) != crc32:
            raise self.damaged(f"the table at byte {offset} fails its checksum")
        with self.reading_table():
            self.facts: dict[str, Any] = json.loads(bytes(buffer[offset:]))
            self.sections = {
                title: Section(*(natural(entry[key]) for key in ("offset", "size", "crc32")))
                for title, entry in self.facts.pop("sections").items()
            }
        for title, section in self.sections.items():
            if section.offset % _ALIGNMENT or section.offset + section.size > offset:
                raise self.damaged(f"section {title!r} is misplaced, at byte {section.offset}")

    def damaged(self, cause: str) -> InputError:
        return InputError(f"{self.name}: damaged cache: {cause}")

    @contextmanager
    def reading_table(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise self.damaged("its table of sections is malformed") from error

    def array(self, name: str, dtype: DTypeLike) -> NDArray[Any]:
        """Return a section as an array, without copying. A missing section gives an empty array."""
        section = self.sections.get(name, Section(0))
        count = section.size // np.dtype(dtype).itemsize
        return np.frombuffer(self.buffer, dtype, count, section.offset)

    def verify(self, names: Iterable[str]) -> None:
        """Read these sections whole, and compare their checksums."""
        for name in names:
            if section := self.sections.get(name):
                crc32, content = 0, self.array(name, np.uint8)
                for start in range(0, len(content), _CHECK_STEP):
                    crc32 = zlib.crc32(content[start : start + _CHECK_STEP].data, crc32)
                    self.release_pages()
                if crc32 != section.crc32:
                    raise self.damaged(
                        f"section {name!r} at byte {section.offset} fails its checksum"
                    )

    def release_pages(self) -> None:
        """Drop the mapped pages, so that a pass over the file does not add to the RSS."""
        if isinstance(self.buffer, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            self.buffer.madvise(mmap.MADV_DONTNEED)


def natural(value: object) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(value)
    return value
