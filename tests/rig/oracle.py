"""Slow, plain twins of the formats and kernels. Counts are {key: Counter of followers}."""

import struct
from collections import Counter, defaultdict
from pathlib import Path

from cache_formats.cache import Cache

THRESHOLDS = {
    "context": ((2, 2, 1, 1), (66, 50, 50, 50)),
    "dynamic": ((4, 3, 2, 2), (75, 66, 66, 66)),
    "static": (2, 50),
}


def count(documents, orders=(2,)):
    counts = defaultdict(Counter)
    for tokens in documents:
        tokens = [int(token) for token in tokens]
        for order in orders:
            for end in range(order, len(tokens)):
                counts[tuple(tokens[end - order : end])][tokens[end]] += 1
    return dict(counts)


def add(*caches):
    total = defaultdict(Counter)
    for cache in caches:
        for key, followers in cache.items():
            for token, times in followers.items():
                total[key][token] = min(total[key][token] + times, 2**31 - 1)
    return dict(total)


def llama_bytes(counts):
    words = []
    for key, followers in counts.items():
        words += [*key, *[-1] * (4 - len(key)), len(followers)]
        words += [number for pair in followers.items() for number in pair]
    return struct.pack(f"<{len(words)}i", *words)


def write_llama(path, counts):
    Path(path).write_bytes(llama_bytes(counts))
    return Path(path)


def read_llama(path):
    words = [word for (word,) in struct.iter_unpack("<i", Path(path).read_bytes())]
    counts, at = {}, 0
    while at < len(words):
        key, end = tuple(t for t in words[at : at + 4] if t != -1), at + 5 + 2 * words[at + 4]
        assert key not in counts
        counts[key] = Counter(
            dict(zip(words[at + 5 : end : 2], words[at + 6 : end : 2], strict=True))
        )
        at = end
    return counts


def from_tables(tables):
    counts = defaultdict(Counter)
    for table in tables:
        for (*key, token), times in zip(
            table.tokens().tolist(), table.counts.tolist(), strict=True
        ):
            assert token not in counts[tuple(key)]
            counts[tuple(key)][token] = times
    return dict(counts)


def read_any(path):
    return from_tables(Cache(Path(path)).tables())


def next_token(tokens, context, dynamic, static, thresholds):
    after_two = static.get(tuple(tokens[-2:]), {})
    for name, cache in (("context", context), ("dynamic", dynamic)):
        samples, percents = thresholds[name]
        for size in (4, 3, 2, 1):
            followers = cache.get(tuple(tokens[-size:])) if len(tokens) >= size else None
            if followers:
                scores = {t: n * (100 * after_two.get(t, 0) or 1) for t, n in followers.items()}
                best, total = max(sorted(scores), key=scores.get), sum(followers.values())
                if (
                    total >= samples[size - 1]
                    and 100 * followers[best] >= percents[size - 1] * total
                ):
                    return best, name
    if after_two:
        best, total = max(sorted(after_two), key=after_two.get), sum(after_two.values())
        sample, percent = thresholds["static"]
        if total >= sample and 100 * after_two[best] >= percent * total:
            return best, "static"
    return None


def draft(tokens, dynamic, static, length, thresholds=THRESHOLDS):
    """Return llama.cpp's draft, as pairs of token and source."""
    context, drafted = count([tokens], (1, 2, 3, 4)), []
    while len(tokens) >= 2 and len(drafted) < length:
        found = next_token(
            [*tokens, *(t for t, _ in drafted)], context, dynamic, static, thresholds
        )
        if not found:
            break
        drafted.append(found)
    return drafted
