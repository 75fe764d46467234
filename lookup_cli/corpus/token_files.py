"""Token files: .npy (one array of integers) and .tokens (ids as text)."""

import io
import itertools
import re
import tokenize
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from cache_formats.support.errors import InputError
from cache_formats.support.files import replacing
from cache_formats.tables import MAX_TOKEN, Tokens
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.corpus.text import OnBytes, decode, read_blocks, suffix_of

TOKEN_SUFFIXES = (".npy", ".tokens")
_SEPARATORS = ",[] \t\n\f\v\xa0\ufeff"
_TO_SPACES = str.maketrans(dict.fromkeys(_SEPARATORS, " "))
_NOT_AN_ID = re.compile(r"[^0-9 ]|[0-9]{19}")


def read_tokens(
    source: Input, reading: Reading, vocabulary_size: int | None, on_bytes: OnBytes
) -> Iterator[Tokens]:
    blocks = read_blocks(source, on_bytes)
    if suffix_of(source) == ".npy":
        arrays = _parse_npy(source, blocks)
    else:
        arrays = _parse_ids(source, decode(source, blocks, reading))
    position = 0
    for ids in arrays:
        yield checked_ids(ids, vocabulary_size, source, position)
        position += len(ids)


def checked_ids(
    ids: NDArray[Any], vocabulary_size: int | None, subject: object, position: int = 0
) -> Tokens:
    highest = MAX_TOKEN if vocabulary_size is None else vocabulary_size - 1
    if len(outside := np.flatnonzero((ids < 0) | (ids > highest))):
        raise InputError(
            f"{subject}: token id {ids[outside[0]]} at position {position + outside[0]} "
            f"is outside the vocabulary (ids run from 0 to {highest})"
        )
    return ids.astype(np.int32)


def write_tokens(path: Path, arrays: Iterable[Tokens], *, private: bool = False) -> int:
    """Write a token file of the kind that its name says, and return the number of tokens."""
    as_npy, total = path.suffix.lower() == ".npy", 0
    with replacing(path, private=private) as file:
        file.write(_npy_header(0) if as_npy else b"[")
        for ids in filter(len, arrays):
            if as_npy:
                file.write(ids.astype("<i4").data)
            else:
                file.write(((", " if total else "") + str(ids.tolist())[1:-1]).encode())
            total += len(ids)
        if as_npy:
            file.seek(0)
        file.write(_npy_header(total) if as_npy else b"]\n")
    return total


def _npy_header(length: int) -> bytes:
    """Return a .npy header. numpy pads headers, so the length can be changed in place."""
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": "<i4", "fortran_order": False, "shape": (length,)})
    return header.getvalue()


def _parse_npy(source: Input, blocks: Iterator[bytes]) -> Iterator[NDArray[Any]]:
    start = io.BytesIO(next(blocks, b""))
    try:
        is_first_version = npy.read_magic(start) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        with warnings.catch_warnings(action="ignore"):  # numpy warns about old headers.
            shape, _, dtype = read_header(start)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError, RecursionError):
        raise InputError(f"{source}: is not a .npy file, or its header is damaged") from None
    if dtype.kind not in "iu" or sum(size != 1 for size in shape) > 1:
        raise InputError(f"{source}: holds {dtype} of shape {shape}, not one row of integer ids")
    held, total = b"", 0
    for block in itertools.chain([start.read()], blocks):
        held += block
        ids = np.frombuffer(held, dtype, len(held) // dtype.itemsize)
        held, total = held[ids.nbytes :], total + len(ids)
        yield ids
    if held or {total, 1} != {*shape, 1}:
        raise InputError(f"{source}: is damaged: its header says {shape}, and it holds {total} ids")


def _parse_ids(source: Input, texts: Iterator[str]) -> Iterator[NDArray[Any]]:
    held, line = "", 1
    for block in itertools.chain(texts, [" "]):
        text = held + block
        spaced = text.translate(_TO_SPACES)
        if wrong := _NOT_AN_ID.search(spaced):
            word = spaced[spaced.rfind(" ", 0, wrong.start()) + 1 :][:24].split(" ")[0]
            line += text.count("\n", 0, wrong.start())
            raise InputError(f"{source}: line {line}: {word!r} is not a token id")
        whole, _, held = spaced.rpartition(" ")
        line += text.count("\n")
        yield np.array(whole.split(), np.int64)
