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
from lookup_cli.corpus.joints import find_joints
from lookup_cli.corpus.piece_memo import LEAD, Joints, PieceMemo, outer_joints

Item = TypeVar("Item")
Result = TypeVar("Result")

MEMO_BYTES = 1 << 26  # Where no --memory decides it.
_PLAIN_BYTES = 1 << 17  # Up to here, finding the joints would cost more than it saves.


class PassageTokenizer:
    """Gives the tokens that a passage has within its whole document. Threads may share it."""

    def __init__(self, encoder: Encoder | None, memo_bytes: int) -> None:
        self._encoder = encoder
        self._memo_bytes = memo_bytes  # For each thread.
        self._bytes_seen = 0
        self._joints: list[Joints | None] = []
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
        joints = self._find_joints(encoder, len(text))
        first, last = (0, 0) if joints is None else outer_joints(text, joints)
        if joints is None or last - first < 64:
            return [encode_after(encoder, lead, text)]
        if not hasattr(self._local, "memo"):
            self._local.memo = PieceMemo(encoder, joints, self._memo_bytes)
        return [
            encode_after(encoder, lead, text[:first]),
            self._local.memo.encode(text[first:last]),
            encode_after(encoder, LEAD, text[last:]),
        ]

    def _find_joints(self, encoder: Encoder, size: int) -> Joints | None:
        with self._lock:
            self._bytes_seen += size
            if self._bytes_seen > _PLAIN_BYTES and not self._joints:
                self._joints.append(find_joints(encoder))
                if self._joints[0] is None:
                    logging.getLogger("lookup").info(
                        "This tokenizer can merge across words, so every word is tokenized anew."
                    )
            return self._joints[0] if self._joints else None


def in_order(
    submit: Callable[[Item], "Future[Result]"], items: Iterable[Item], ahead: Callable[[], int]
) -> Iterator[Result]:
    """Yield each item's result in turn, with a bounded number under way."""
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
