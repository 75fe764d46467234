"""Counting a corpus shard by shard: the same code on a thread as on a cluster."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cache_formats.identity import MAX_ORDER
from cache_formats.tables import BREAK, Table, Tokens, count_ngrams
from lookup_cli.corpus.documents import Passage

Shard = list[Passage]

_BREAK = np.array([BREAK], np.int32)
_PASSAGE_OVERHEAD = 64


class ShardCounts(NamedTuple):
    tables: list[Table]
    head: Tokens  # The shard's first and last tokens, for n-grams that span two shards.
    tail: Tokens
    num_tokens: int


def into_shards(passages: Iterable[Passage], shard_bytes: int) -> Iterator[Shard]:
    shard: Shard = []
    size = 0
    for passage in passages:
        shard.append(passage)
        size += len(passage.content) + _PASSAGE_OVERHEAD
        if size >= shard_bytes:
            yield shard
            shard, size = [], 0
    if shard:
        yield shard


def count_shard(
    shard: Shard, tokenize: Callable[[Passage], Tokens], orders: Sequence[int]
) -> ShardCounts:
    parts = [part for passage in shard for part in (tokenize(passage), _BREAK[: passage.closes])]
    tokens = np.concatenate(parts)
    tables = [count_ngrams(tokens, order) for order in orders]
    num_tokens = len(tokens) - sum(passage.closes for passage in shard)
    return ShardCounts(tables, tokens[:MAX_ORDER].copy(), tokens[-MAX_ORDER:].copy(), num_tokens)


def with_seams(results: Iterable[ShardCounts], orders: Sequence[int]) -> Iterator[ShardCounts]:
    """Yield each shard's counts in order, plus the n-grams that span its start."""
    before = _BREAK
    for result in results:
        seams = [count_ngrams(np.concatenate([before[-n:], result.head[:n]]), n) for n in orders]
        yield result._replace(tables=[*seams, *result.tables])
        before = np.concatenate([before, result.tail])[-MAX_ORDER:]
