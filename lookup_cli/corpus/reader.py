"""Passages to tokens on the calling thread, so that nothing runs beside a timed replay."""

from collections.abc import Iterable, Iterator

import numpy as np

from cache_formats.tables import NO_TOKENS, Tokens
from lookup_cli.corpus.cuts import recut
from lookup_cli.corpus.documents import Passage, split_content
from lookup_cli.corpus.encoder import Encoder
from lookup_cli.corpus.records import Content
from lookup_cli.corpus.tokenizing import MEMO_BYTES, PassageTokenizer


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
