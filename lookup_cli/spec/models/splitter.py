"""Cutting any bytes into one vocabulary's ordinary tokens, and finding tokens by their prefix."""

import bisect
import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from cache_formats.tables import Tokens

_NOT_UTF8 = re.compile("([\udc80-\udcff]+)")
_CACHED_SPLITS, _MAX_CACHED_BYTES = 1 << 14, 256
_LONGEST_FALLBACK = 8


class Splitter:
    def __init__(
        self, pieces: Sequence[bytes], special: Collection[int], encode: Callable[[bytes], Tokens]
    ) -> None:
        """`encode` tokenizes text that goes on from other text, and finds no special tokens."""
        self.pieces, self._encode, self.special = pieces, encode, frozenset(special)
        self.ids = {p: token for token, p in enumerate(pieces) if p and token not in self.special}
        self._sorted = sorted(self.ids)
        self._sorted_ids = np.array([self.ids[piece] for piece in self._sorted], np.int32)
        self._cached_split = functools.lru_cache(_CACHED_SPLITS)(self._split)

    def join(self, tokens: Sequence[int]) -> bytes:
        return b"".join(map(self.pieces.__getitem__, tokens))

    def split(self, text: bytes) -> tuple[int, ...]:
        """Return tokens that spell the text, but for any bytes that the vocabulary lacks."""
        return (self._cached_split if len(text) <= _MAX_CACHED_BYTES else self._split)(text)

    def split_unfinished(self, text: bytes) -> tuple[int, ...]:
        """Split text that will go on. White space at a text's very end may be split otherwise."""
        word = b"A" if text.endswith(b"\n") else b" A" if text[-1:].isspace() else b""
        tokens = self.split(text + word)
        if word and tokens and self.pieces[tokens[-1]] == word:
            return tokens[:-1]
        return self.split(text)

    def longer_than(self, prefix: bytes) -> Tokens:
        """Return the tokens that start with `prefix` and go on."""
        first = bisect.bisect_right(self._sorted, prefix)
        last = bisect.bisect_left(self._sorted, prefix + b"\xff\xff", first)
        return self._sorted_ids[first:last]

    def begins_a_token(self, text: bytes) -> bool:
        place = bisect.bisect_left(self._sorted, text)
        return place < len(self._sorted) and self._sorted[place].startswith(text)

    def _split(self, text: bytes) -> tuple[int, ...]:
        """The tokenizer replaces a broken character, and some tokenizers change other text too."""
        tokens: list[int] = []
        for number, part in enumerate(_NOT_UTF8.split(text.decode(errors="surrogateescape"))):
            run = part.encode(errors="surrogateescape")
            own = self._encode(run).tolist() if run and not number % 2 else []
            is_right = self.join(own) == run and self.special.isdisjoint(own)
            tokens += own if is_right else self._longest_first(run)
        return tuple(tokens)

    def _longest_first(self, text: bytes) -> list[int]:
        tokens, at = [], 0
        while at < len(text):
            sizes = range(_LONGEST_FALLBACK, 0, -1)
            piece = next((p for size in sizes if (p := text[at : at + size]) in self.ids), b"")
            tokens += [self.ids[piece]] if piece else []
            at += len(piece) or 1
        return tokens


class Translation(NamedTuple):
    """The two vocabularies of a draft model that does not share the main model's."""

    main: Splitter
    own: Splitter
