"""Looking inside a cache."""

from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from cache_formats.cache import Cache

if TYPE_CHECKING:
    from lookup_cli.llama.tokenizer import Tokenizer


def describe(cache: Cache, tokenizer: "Tokenizer | None", top: int) -> dict[str, Any]:
    """Return the cache's sizes, and its `top` commonest n-grams, which reads the whole file."""
    history = cache.learned.history
    facts: dict[str, Any] = {
        **asdict(cache.summary()),
        "tokenizer": cache.vocabulary and asdict(cache.vocabulary),
        "key_lengths": sorted({*cache.packed.orders, *history.orders}),
        "history_tokens": len(history),
        "history_runs": len(history.lengths),
        "has_weights": bool(cache.learned.weights),
    }
    if top:
        facts["top"] = [
            _entry(tokens, count, tokenizer) for tokens, count in _commonest(cache, top)
        ]
    return facts


def followers(
    cache: Cache, phrase: list[int], tokenizer: "Tokenizer | None", top: int
) -> dict[str, Any]:
    """Return the followers of the longest suffix of `phrase` that is a key in the cache."""
    packed = cache.all_packed()
    for order in reversed([order for order in packed.orders if order <= len(phrase)]):
        if counts := Counter(packed.followers(np.array(phrase[-order:]))):
            listed = [_entry([token], count, tokenizer) for token, count in counts.most_common(top)]
            return {**_entry(phrase[-order:], counts.total(), tokenizer), "followers": listed}
    return {**_entry(phrase, 0, tokenizer), "followers": []}


def _commonest(cache: Cache, top: int) -> list[tuple[list[int], int]]:
    best: list[tuple[list[int], int]] = []
    for table in cache.tables():
        floor = best[-1][1] if len(best) == top else 0
        rivals = table[table.counts > floor]
        rivals = rivals[np.argsort(-rivals.counts, kind="stable")[:top]]
        best += zip(rivals.tokens().tolist(), rivals.counts.tolist(), strict=True)
        best = sorted(best, key=lambda entry: -entry[1])[:top]
    return best


def _entry(tokens: list[int], count: int, tokenizer: "Tokenizer | None") -> dict[str, Any]:
    return {
        "tokens": tokens,
        "text": tokenizer.decode(tokens) if tokenizer else None,
        "count": count,
    }
