"""Tokenizing each distinct piece of a text only once, which pays because words repeat."""

import string
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from cache_formats.hashing import extend_hash
from cache_formats.support.jit import inline, kernel
from cache_formats.tables import NO_TOKENS, Tokens


class Encoder(Protocol):
    size: int
    merges_bytes: bool  # Whether tokens spell out the text, as with BPE and SentencePiece.
    opening: Tokens
    closing: Tokens

    @property
    def pieces(self) -> list[bytes]: ...

    @property
    def special_tokens(self) -> list[int]: ...

    def encode(self, text: bytes) -> Tokens: ...


def encode_after(encoder: Encoder, lead: bytes, text: bytes) -> Tokens:
    """Tokenize `text` as it would be after `lead`, given that no token spans the two."""
    return (
        encoder.encode(lead + text)[len(encoder.encode(lead)) :] if lead else encoder.encode(text)
    )


Bytes = NDArray[np.uint8]
SplitPoints = NDArray[np.bool_]  # [x, y]: whether text may be cut between the bytes x and y.
Integers = NDArray[np.int64]

# New pieces go to the tokenizer in one text, with this separator between them. No piece can contain
# the separator, since it has a split point inside.
SEPARATOR = b" J Q"
LEAD = SEPARATOR[-1:]
_BYTES_PER_PIECE = 96  # A piece's slot, text, tokens and offsets, with room to spare.
_TEXT, _TOKENS = 0, 1


class PieceMemo:
    """Caches the tokens of pieces in about `memory` bytes, and is cleared when full."""

    def __init__(self, encoder: Encoder, split_points: SplitPoints, memory: int) -> None:
        self._encoder, self._split_points = encoder, split_points
        self._separator = encode_after(encoder, LEAD, SEPARATOR)
        capacity = min(max(memory // _BYTES_PER_PIECE, 16), 1 << 23)
        # Each holds a piece's hash in the high bits, and its number (from 1) in the low bits.
        self._slots = np.zeros(1 << 10, np.int64)
        # Where each piece's text and tokens end.
        self._ends = np.zeros((capacity + 1, 2), np.int32)
        self._text = np.empty(capacity * 24, np.uint8)
        self._tokens = np.empty(capacity * 8, np.int32)
        self._size = 0

    def encode(self, text: bytes) -> Tokens:
        """Tokenize a text that starts and ends at split points."""
        codes = np.frombuffer(text, np.uint8)
        numbers = np.empty(len(text), np.int32)
        parts, position = [NO_TOKENS], 0
        while position < len(text):
            start, known = position, self._size
            position, count, self._size = _look_up(
                codes,
                start,
                self._split_points,
                self._slots,
                self._ends,
                self._text,
                known,
                numbers,
            )
            if position > start and self._learn(known):
                parts.append(np.empty(_expanded_size(numbers[:count], self._ends), np.int32))
                _expand(numbers[:count], self._ends, self._tokens, parts[-1])
            elif position > start or not known:
                # These pieces do not fit even an empty memo, or could not be told apart.
                position = (
                    position if position > start else _piece_end(codes, start, self._split_points)
                )
                parts.append(encode_after(self._encoder, LEAD, text[start:position]))
                self._forget()
            elif 2 * self._size >= len(self._slots):
                slots, self._slots = self._slots, np.zeros(4 * len(self._slots), np.int64)
                _rehash(slots, self._slots)
            else:
                self._forget()
        return np.concatenate(parts)

    def _learn(self, known: int) -> bool:
        """Tokenize the pieces after the first `known`. Return whether they were all stored."""
        if known == self._size:
            return True
        ends = self._ends[known : self._size + 1]
        new = self._text[ends[0, _TEXT] : ends[-1, _TEXT]]
        separator = np.frombuffer(SEPARATOR, np.uint8)
        places = np.repeat(ends[1:, _TEXT] - ends[0, _TEXT], len(separator))
        joined = np.insert(new, places, np.tile(separator, len(ends) - 1)).tobytes()
        return _store(
            encode_after(self._encoder, LEAD, joined), self._separator, ends, self._tokens
        )

    def _forget(self) -> None:
        self._slots[:] = 0
        self._size = 0


def outer_split_points(text: bytes, split_points: SplitPoints) -> tuple[int, int]:
    """Return the first and the last split point, or the text's end twice if there is none."""
    return _outer_split_points(np.frombuffer(text, np.uint8), split_points)


@kernel
def _piece_end(codes: Bytes, start: int, split_points: SplitPoints) -> int:
    end = start + 1
    while end < len(codes) and not split_points[codes[end - 1], codes[end]]:
        end += 1
    return end


@kernel
def _outer_split_points(codes: Bytes, split_points: SplitPoints) -> tuple[int, int]:
    first = min(_piece_end(codes, 0, split_points), len(codes))
    last = max(first, len(codes) - 1)
    while last > first and not split_points[codes[last - 1], codes[last]]:
        last -= 1
    return first, last


@inline
def _is_piece(codes: Bytes, start: int, end: int, text: Bytes, at: int, stop: int) -> bool:
    if stop - at != end - start:
        return False
    difference = 0
    for index in range(end - start):
        difference |= codes[np.uint64(start + index)] ^ text[np.uint64(at + index)]
    return difference == 0


@kernel
def _look_up(
    codes: Bytes,
    start: int,
    split_points: SplitPoints,
    slots: Integers,
    ends: Tokens,
    text: Bytes,
    size: int,
    numbers: Tokens,
) -> tuple[int, int, int]:
    """Number the pieces from `start` on, adding new ones until something is full.

    Return the position reached, how many pieces came before it, and the memo's new size.
    """
    count, mask = 0, len(slots) - 1
    while start < len(codes):
        previous = codes[start]
        digest, end = extend_hash(0, previous), start + 1
        while end < len(codes):
            code = codes[np.uint64(end)]
            if split_points[previous, code]:
                break
            digest, previous, end = extend_hash(digest, code), code, end + 1
        digest = digest >> 33 & 0x7FFFFFFF
        slot = digest & mask
        while slots[slot]:
            number = slots[slot] & 0xFFFFFFFF
            if slots[slot] >> 32 == digest and _is_piece(
                codes, start, end, text, ends[number - 1, _TEXT], ends[number, _TEXT]
            ):
                break
            slot = (slot + 1) & mask
        if not slots[slot]:
            at = ends[size, _TEXT]
            if size + 1 == len(ends) or 2 * size > mask or at + end - start > len(text):
                break
            for index in range(end - start):
                text[at + index] = codes[start + index]
            size += 1
            ends[size, _TEXT], slots[slot] = at + end - start, digest << 32 | size
        numbers[count] = slots[slot] & 0xFFFFFFFF
        count += 1
        start = end
    return start, count, size


@kernel
def _rehash(old: Integers, new: Integers) -> None:
    for entry in old:
        if entry:
            slot = (entry >> 32) & (len(new) - 1)
            while new[slot]:
                slot = (slot + 1) & (len(new) - 1)
            new[slot] = entry


@kernel
def _store(joined: Tokens, separator: Tokens, ends: Tokens, tokens: Tokens) -> bool:
    """Split `joined` at its separators, and store each piece's tokens.

    Return False if the tokens do not fit, or if there is not exactly one separator for each piece.
    """
    size, piece, at = ends[0, _TOKENS], 1, 0
    while at < len(joined) and piece < len(ends) and size < len(tokens):
        matched = 0
        while (
            matched < min(len(separator), len(joined) - at)
            and joined[at + matched] == separator[matched]
        ):
            matched += 1
        if matched == len(separator):
            ends[piece, _TOKENS] = size
            piece += 1
            at += matched
        else:
            tokens[size] = joined[at]
            size += 1
            at += 1
    return at == len(joined) and piece == len(ends)


@kernel
def _expanded_size(numbers: Tokens, ends: Tokens) -> int:
    size = 0
    for number in numbers:
        size += ends[number, _TOKENS] - ends[number - 1, _TOKENS]
    return size


@kernel
def _expand(numbers: Tokens, ends: Tokens, tokens: Tokens, expanded: Tokens) -> None:
    size = 0
    for number in numbers:
        for at in range(ends[number - 1, _TOKENS], ends[number, _TOKENS]):
            expanded[np.uint64(size)] = tokens[np.uint64(at)]
            size += 1


_WORD = list((string.ascii_letters + string.digits).encode())
_MARKS = list(string.punctuation.replace("'", "").encode())  # An apostrophe can start "'s".
_VISIBLE = slice(ord("!"), ord("~") + 1)
_SAMPLES = [
    "the quick fox's tail, and it'll go; I'M 1234567 3.14159 1,000,000 x86_64 camelCase snake_case",
    "def f(a, b):\n    return a[0]+b['k']->c  # note\n\n\n\tif (x<=y) {\r\n  z++;\r\n}\n",
    "two  spaces   three \n trailing \n\n  \t \n x\u00a0y \u3000z.\n \n/usr/bin/env https://a.b/c?d=1",
    "naïve café, Ünï 你好，世界。\n日本語のtext、한국어 12月3日 мир. 😀 a😀 (é) e\u0301, ▁x a▁",
    "of the in the to be as well as <a> <b> </p> \"quoted\" 'single' a--b ... $5 50% @x #1 \\n J Q",
]


def find_split_points(encoder: Encoder) -> SplitPoints | None:
    """Return the split points, or None if text must be tokenized without splitting.

    A split point lies after a word or before a space, where common pre-tokenizers end a piece, and
    no token may contain its two bytes. The result is then tested against the tokenizer.
    """
    if not encoder.merges_bytes:
        return None
    at_spaces = np.zeros((256, 256), bool)
    at_spaces[_VISIBLE, ord(" ")] = True
    after_words = at_spaces.copy()
    after_words[np.ix_(_WORD, [*_MARKS, *b"\n\t"])] = True

    allowed = np.ones((256, 256), bool)
    spellings = np.frombuffer(b"\0".join(encoder.pieces), np.uint8)
    allowed[spellings[:-1], spellings[1:]] = False
    # A special token can change how the text after it is tokenized.
    for token in encoder.special_tokens:
        allowed[list(encoder.pieces[token][-1:])] = False
    # A piece is tokenized between two separators, so its borders with them must be split points
    # too.
    allowed &= allowed[:, [ord(" ")]] & allowed[[LEAD[0]], :]
    if not allowed[SEPARATOR[1], ord(" ")]:
        return None
    choices = (after_words & allowed, at_spaces & allowed)
    return next((split_points for split_points in choices if _holds(encoder, split_points)), None)


def _holds(encoder: Encoder, split_points: SplitPoints) -> bool:
    specials = [encoder.pieces[token] for token in encoder.special_tokens[:8]]
    probes = [sample.encode() for sample in _SAMPLES]
    probes += [b"a%s b %s\nc1%s" % (special, special, special) for special in specials]
    for before in (b"word", b"A", b"12", b"1234", b"x_y"):
        for after in (b"", b"s", b"Word", b"5", b"5678", b" ", b"  x", b"\n", b"\n\n y", b")"):
            probes += [before + bytes([mark]) + after for mark in (*_MARKS, *b" \n\t")]
    text = b" " + b" ".join(probes) + b" end"
    memoized = PieceMemo(encoder, split_points, 1 << 20).encode(text)
    return np.array_equal(memoized, encode_after(encoder, LEAD, text))
