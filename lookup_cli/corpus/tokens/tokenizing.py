"""Passages to the very tokens of their whole document, on the calling thread or on every core."""

import itertools
import logging
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from cache_formats.support.errors import InputError, UsageError
from cache_formats.tables import NO_TOKENS, Tokens
from lookup_cli.corpus.documents import Passage, split_content
from lookup_cli.corpus.logs.records import Content
from lookup_cli.corpus.tokens.piece_memo import (
    LEAD,
    Encoder,
    PieceMemo,
    SplitPoints,
    encode_after,
    find_split_points,
    outer_split_points,
)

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


Item = TypeVar("Item")
Result = TypeVar("Result")

MEMO_BYTES = 1 << 26  # For commands that have no --memory.
# For less text than this, finding the split points would cost more than it saves.
_PLAIN_BYTES = 1 << 17


class PassageTokenizer:
    """Gives the tokens that a passage has within its whole document. Threads may share it."""

    def __init__(self, encoder: Encoder | None, memo_bytes: int) -> None:
        self._encoder = encoder
        self._memo_bytes = memo_bytes  # For each thread.
        self._bytes_seen = 0
        self._split_points: list[SplitPoints | None] = []
        self._lock = threading.Lock()
        self._local = threading.local()

    def __call__(self, passage: Passage) -> Tokens:
        if not isinstance(passage.content, bytes):
            return passage.content
        encoder = self._encoder
        assert encoder is not None, "recut refuses text without a tokenizer"
        try:
            parts = self._encode(encoder, passage.lead, passage.content)
        except InputError as error:
            raise InputError(f"{passage.where}: {error}") from error
        opening, closing = [encoder.opening] * passage.opens, [encoder.closing] * passage.closes
        return np.concatenate([*opening, *parts, *closing])

    def _encode(self, encoder: Encoder, lead: bytes, text: bytes) -> list[Tokens]:
        split_points = self._find_split_points(encoder, len(text))
        first, last = (0, 0) if split_points is None else outer_split_points(text, split_points)
        if split_points is None or last - first < 64:
            return [encode_after(encoder, lead, text)]
        if not hasattr(self._local, "memo"):
            self._local.memo = PieceMemo(encoder, split_points, self._memo_bytes)
        return [
            encode_after(encoder, lead, text[:first]),
            self._local.memo.encode(text[first:last]),
            encode_after(encoder, LEAD, text[last:]),
        ]

    def _find_split_points(self, encoder: Encoder, size: int) -> SplitPoints | None:
        with self._lock:
            self._bytes_seen += size
            if self._bytes_seen > _PLAIN_BYTES and not self._split_points:
                self._split_points.append(find_split_points(encoder))
                if self._split_points[0] is None:
                    logging.getLogger("lookup").info(
                        "This tokenizer can merge across words, so repeated words cannot be cached "
                        "and tokenizing is slower."
                    )
            return self._split_points[0] if self._split_points else None


def in_order(
    submit: Callable[[Item], "Future[Result]"], items: Iterable[Item], ahead: Callable[[], int]
) -> Iterator[Result]:
    """Submit the items and yield their results in order, with about `ahead()` in flight."""
    running: deque[Future[Result]] = deque()
    try:
        for item in items:
            running.append(submit(item))
            while len(running) > ahead():
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        for future in running:
            future.cancel()


def on_threads(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    with ThreadPoolExecutor(threads) as pool:
        yield from in_order(lambda item: pool.submit(function, item), items, lambda: threads + 1)


class Reader:
    def __init__(self, encoder: Encoder | None) -> None:
        self.encoder = encoder
        self.vocabulary_size = encoder.size if encoder else None
        self._tokenize = PassageTokenizer(encoder, MEMO_BYTES)

    def stream(self, passages: Iterable[Passage]) -> Iterator[tuple[Tokens, bool]]:
        """Yield each passage's tokens, and whether its document ends there."""
        for passage in recut(passages, self.encoder):
            yield self._tokenize(passage), passage.closes

    def documents(self, passages: Iterable[Passage], max_tokens: int) -> Iterator[Tokens]:
        """Yield each document whole. A document is cut short as soon as it passes `max_tokens`."""
        parts, size = [], 0
        for tokens, closes in self.stream(passages):
            parts.append(tokens)
            size += len(tokens)
            if closes or size > max_tokens:
                yield np.concatenate(parts)
                parts = []

    def part(self, content: Content, where: str, *, opens: bool) -> Tokens:
        """Tokenize a prompt (with BOS) or a completion (without)."""
        if not isinstance(content, bytes):
            return content
        passages = recut(split_content(content, where), self.encoder)
        parts = [
            self._tokenize(passage._replace(opens=False, closes=False)) for passage in passages
        ]
        opening = self.encoder.opening if opens and self.encoder else NO_TOKENS
        return np.concatenate([opening, *parts])
