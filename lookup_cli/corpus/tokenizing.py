"""Passages to tokens, on every core."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from cache_formats.tables import Tokens
from lookup_base.errors import InputError
from lookup_cli.corpus.documents import Passage
from lookup_cli.corpus.encoder import Encoder, encode_after
from lookup_cli.corpus.piece_memo import LEAD, PieceMemo, SplitPoints, outer_split_points
from lookup_cli.corpus.split_points import find_split_points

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
