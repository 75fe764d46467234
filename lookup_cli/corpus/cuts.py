"""Where a long text can be cut, so that its parts give the same tokens as the whole."""

import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from lookup_base.errors import InputError, UsageError
from lookup_cli.corpus.documents import Passage
from lookup_cli.corpus.encoder import Encoder

MAX_UNCUT_BYTES = 1 << 24
_WINDOW = 256
_MAX_TRIES = 40
# After a word, before a space, or at the start of a line. Never inside a run of one kind of
# character, whose tokens can depend on how long it is.
_CANDIDATE = re.compile(r"(?<=[^\W_])(?=[^\w'\u0300-\u036f])|(?<=\S)(?= )|(?<=\S\n)(?=\S)")


def recut(passages: Iterable[Passage], encoder: Encoder | None) -> Iterator[Passage]:
    """Move the ends of text passages to places that no token spans."""
    held, lead, opens = b"", b"", True
    for passage in passages:
        if not isinstance(passage.content, bytes):
            yield passage
            continue
        if encoder is None:
            raise needs_model(passage.where)
        text = held + passage.content
        if passage.closes:
            yield Passage(text, passage.where, opens, True, lead)
            held, lead, opens = b"", b"", True
        elif cut := _find_cut(text, len(held) - _WINDOW, encoder):
            yield Passage(text[:cut], passage.where, opens, False, lead)
            held, lead, opens = text[cut:], _lead(text, cut), False
        elif len(held := text) > MAX_UNCUT_BYTES:
            raise InputError(
                f"{passage.where}: has an unbroken run past the limit of {MAX_UNCUT_BYTES:,} bytes"
            )


def needs_model(where: str) -> InputError:
    return UsageError(
        f"{where}: is text, so it needs a model's tokenizer; give -m FILE or -hf REPO"
    )


def _find_cut(text: bytes, earliest: int, encoder: Encoder) -> int:
    """Return a place near the end where a cut does not change the tokens, or 0 if none is found."""
    for cut in itertools.islice(_candidates(text, max(earliest, _WINDOW)), _MAX_TRIES):
        lead = _lead(text, cut)
        alone = encoder.encode(lead)
        joined = encoder.encode(lead + text[cut : _character_start(text, cut + _WINDOW - 4)])
        if np.array_equal(alone, joined[: len(alone)]):
            return cut
    return 0


def _candidates(text: bytes, earliest: int) -> Iterator[int]:
    stop = _character_start(text, max(0, len(text) - _WINDOW))
    while stop > earliest:
        start = _character_start(text, max(earliest, stop - 4 * _WINDOW))
        window = text[start:stop].decode(errors="surrogateescape")
        for found in reversed(list(_CANDIDATE.finditer(window))):
            yield start + len(window[: found.start()].encode(errors="surrogateescape"))
        stop = start


def _lead(text: bytes, cut: int) -> bytes:
    return text[_character_start(text, max(0, cut - _WINDOW + 4)) : cut]


def _character_start(text: bytes, position: int) -> int:
    starts = range(position, max(-1, position - 4), -1)
    return next((at for at in starts if text[at] & 0xC0 != 0x80), position)
