"""llama.cpp's drafting rules, compiled. docs/speed.md states them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cache_formats.hashing import extend_hash, place_of
from cache_formats.packed import (
    SURE_PERCENT,
    SURE_TOTAL,
    Layout,
    Words,
    find_key,
    follower_count,
    followers_of_key,
    may_be_sure,
    summarize,
)
from cache_formats.support.jit import inline, kernel, wide
from cache_formats.tables import Tokens
from lookup_cli.base.drafts import Source
from lookup_cli.spec.ngram.trie import ABSENT, TOP, Trie, add, find, node_at

Integers = NDArray[np.int64]
Suffixes = tuple[int, int, int, int]  # One value for each of the last 1, 2, 3 and 4 tokens.
Caches = tuple[Trie, Trie, Integers, Words, Layout]  # Context, dynamic, its marks, static.

MAX_KEY = 4
NO_TOKEN = -1
CONTEXT, DYNAMIC, STATIC = int(Source.CONTEXT), int(Source.DYNAMIC), int(Source.STATIC)

# `state` has a row of Suffixes for each of these, then the thresholds of each cache.
HASHES, IN_CONTEXT, MIN_SAMPLE, MIN_PERCENT = 0, 1, 2, 5
STATE_ROWS = 8
DRAFTED, ACCEPTED = 0, 1

# The dynamic cache is too large for the processor's caches, and few of its keys meet the
# thresholds. The keys that do are marked in a Bloom filter, and only marked keys are looked up.
MARK_WORDS = 1 << 14


@inline
def _load(state: Integers, row: int) -> Suffixes:
    return state[row, 0], state[row, 1], state[row, 2], state[row, 3]


@inline
def _store(state: Integers, row: int, values: Suffixes) -> None:
    state[row, 0], state[row, 1], state[row, 2], state[row, 3] = values


@inline
def _next_hashes(hashes: Suffixes, token: int) -> Suffixes:
    return (
        extend_hash(0, token),
        extend_hash(hashes[0], token),
        extend_hash(hashes[1], token),
        extend_hash(hashes[2], token),
    )


@inline
def _next_nodes(trie: Trie, suffixes: Suffixes, hashes: Suffixes, token: int) -> Suffixes:
    return (
        find(trie, hashes[0], TOP, token),
        find(trie, hashes[1], suffixes[0], token),
        find(trie, hashes[2], suffixes[1], token),
        find(trie, hashes[3], suffixes[2], token),
    )


@inline
def _observe(context: Trie, state: Integers, token: int) -> None:
    before, old = _load(state, HASHES), _load(state, IN_CONTEXT)
    hashes = _next_hashes(before, token)
    _store(state, HASHES, hashes)
    state[IN_CONTEXT, 0] = add(context, hashes[0], TOP, token, 1)
    state[IN_CONTEXT, 1] = add(context, hashes[1], old[0], token, 1)
    state[IN_CONTEXT, 2] = add(context, hashes[2], old[1], token, 1)
    state[IN_CONTEXT, 3] = add(context, hashes[3], old[2], token, 1)
    add(context, extend_hash(before[3], token), old[3], token, 1)


@inline
def _misses(key: Any, state: Integers, cache: int, index: int) -> bool:
    """Whether even the key's commonest follower misses the thresholds."""
    needed = state[MIN_PERCENT + cache, index] * key.total
    return bool((key.total < state[MIN_SAMPLE + cache, index]) | (100 * key.best_count < needed))


@inline
def _mark_of(gram_hash: int) -> tuple[int, tuple[int, int, int]]:
    """Return a key's word of marks, and its three bits there."""
    bits = ((gram_hash >> 32) & 63, (gram_hash >> 38) & 63, (gram_hash >> 44) & 63)
    return place_of(gram_hash, MARK_WORDS), bits


@inline
def _is_marked(marks: Integers, gram_hash: int) -> bool:
    word, bits = _mark_of(gram_hash)
    found = marks[np.uint64(word)]
    return bool(found >> bits[0] & found >> bits[1] & found >> bits[2] & 1)


@inline
def _find_suffix(trie: Trie, tokens: Tokens, end: int, size: int) -> int:
    number, gram_hash = TOP if size <= end else ABSENT, 0
    for position in range(max(0, end - size), end):
        gram_hash = extend_hash(gram_hash, tokens[position])
        number = find(trie, gram_hash, number, tokens[position])
    return number


@inline
def _score(count: int, static_count: int) -> int:
    """Return a score that ranks like count * 100 * static_count.

    A follower that the static cache lacks scores its count alone.
    """
    if static_count == 0:
        return count
    # Past 2^32 no absent follower can compete, so the factor is dropped before it overflows.
    product = count * static_count
    return product + 99 * min(product, 1 << 32)


@inline
def _best_scorer(trie: Trie, first: int, words: Words, start: int, stop: int) -> int:
    best, best_score, number = first, 0, first
    while True:
        node = node_at(trie, number)
        score = _score(wide(node.count), follower_count(words, start, stop, node.token))
        if score > best_score or (score == best_score and node.token < node_at(trie, best).token):
            best, best_score = number, score
        number = node.sibling
        if number == first:
            return best


@inline
def _follower(
    trie: Trie, number: int, percent: int, words: Words, layout: Layout, tokens: Tokens, end: int
) -> int:
    """Return the key's best-scoring follower, or NO_TOKEN if its share is below `percent`."""
    key = node_at(trie, number)
    best = key.best
    if key.best_count < key.total:  # A lone follower wins whatever the static cache says.
        start, stop = followers_of_key(words, layout, 2, find_key(words, layout, tokens, end, 2))
        if start < stop:
            best = _best_scorer(trie, best, words, start, stop)
    node = node_at(trie, best)
    return wide(node.token) if 100 * node.count >= percent * key.total else NO_TOKEN


@inline
def _from_static(words: Words, layout: Layout, state: Integers, tokens: Tokens, end: int) -> int:
    sample, percent = state[MIN_SAMPLE + STATIC, 0], state[MIN_PERCENT + STATIC, 0]
    is_strict = sample >= SURE_TOTAL and percent >= SURE_PERCENT
    if is_strict and not may_be_sure(words, layout, tokens[end - 2], tokens[end - 1]):
        return NO_TOKEN
    start, stop = followers_of_key(words, layout, 2, find_key(words, layout, tokens, end, 2))
    total, token, count = summarize(words, start, stop)
    return token if total >= sample and 100 * count >= percent * total else NO_TOKEN


@inline
def _next_token(
    caches: Caches, state: Integers, hashes: Suffixes, suffixes: Suffixes, tokens: Tokens, end: int
) -> tuple[int, int]:
    context, dynamic, marks, words, layout = caches
    for index in range(MAX_KEY - 1, -1, -1):
        if not _misses(node_at(context, suffixes[index]), state, CONTEXT, index):
            percent = state[MIN_PERCENT + CONTEXT, index]
            token = _follower(context, suffixes[index], percent, words, layout, tokens, end)
            if token != NO_TOKEN:
                return token, CONTEXT
    for index in range(MAX_KEY - 1, -1, -1):
        if _is_marked(marks, hashes[index]):
            number = _find_suffix(dynamic, tokens, end, index + 1)
            if not _misses(node_at(dynamic, number), state, DYNAMIC, index):
                percent = state[MIN_PERCENT + DYNAMIC, index]
                token = _follower(dynamic, number, percent, words, layout, tokens, end)
                if token != NO_TOKEN:
                    return token, DYNAMIC
    return _from_static(words, layout, state, tokens, end), STATIC


@inline
def _draft(
    caches: Caches, state: Integers, tokens: Tokens, length: int, sources: Tokens, max_size: int
) -> int:
    """Write a draft after tokens[:length], and return its size."""
    if length < 2:
        return 0
    hashes, suffixes = _load(state, HASHES), _load(state, IN_CONTEXT)
    for size in range(max_size):
        token, source = _next_token(caches, state, hashes, suffixes, tokens, length + size)
        if token == NO_TOKEN:
            return size
        tokens[length + size], sources[size] = token, source
        hashes = _next_hashes(hashes, token)
        suffixes = _next_nodes(caches[0], suffixes, hashes, token)
    return max_size


@kernel
def observe(context: Trie, state: Integers, tokens: Tokens, length: int, new: Tokens) -> None:
    for index in range(len(new)):
        tokens[length + index] = new[index]
        _observe(context, state, new[index])


@kernel
def mark_keys(
    dynamic: Trie,
    marks: Integers,
    users: Tokens,
    change: int,
    state: Integers,
    changed: Trie,
    places: Integers,
) -> None:
    """Mark (+1) or unmark (-1) the keys of `changed` that meet the dynamic cache's thresholds.

    `users` counts the keys that need each bit.
    """
    places[TOP, 0], places[TOP, 1], places[TOP, 2] = TOP, 0, 0  # Number in `dynamic`, hash, length.
    for number in range(TOP + 1, len(places)):
        node = changed.nodes[number]
        gram_hash = extend_hash(places[node.parent, 1], node.token)
        size = places[node.parent, 2] + 1
        if size <= MAX_KEY:
            found = find(dynamic, gram_hash, places[node.parent, 0], node.token)
            places[number, 0], places[number, 1], places[number, 2] = found, gram_hash, size
            if not _misses(node_at(dynamic, found), state, DYNAMIC, size - 1):
                word, bits = _mark_of(gram_hash)
                for bit in bits:
                    users[word, bit] += change
                    marks[word] = marks[word] & ~(1 << bit) | int(users[word, bit] > 0) << bit


@kernel
def propose(
    caches: Caches,
    state: Integers,
    tokens: Tokens,
    length: int,
    sources: Tokens,
    max_size: int,
    drafted: Tokens,
) -> int:
    size = _draft(caches, state, tokens, length, sources, max_size)
    for index in range(size):
        drafted[index] = tokens[length + index]
    return size


@kernel
def replay(
    caches: Caches,
    state: Integers,
    tokens: Tokens,
    length: int,
    sources: Tokens,
    sizes: tuple[int, int],
    truth: Tokens,
    by_source: Integers,
    steps_by_accepted: Integers,
    steps_by_sent: Integers,
) -> None:
    """Draft, verify and commit until `truth` is used up, exactly as the general loop does."""
    min_size, max_size = sizes
    done = 0
    while done < len(truth):
        size = _draft(caches, state, tokens, length, sources, max_size)
        size = size if size >= min_size else 0
        for index in range(size):
            by_source[DRAFTED, sources[index]] += 1
        num_accepted = 0
        while done < len(truth):
            token = truth[done]
            accepted = num_accepted < size and tokens[length] == token
            tokens[length] = token
            _observe(caches[0], state, token)
            length += 1
            done += 1
            if not accepted:
                break
            by_source[ACCEPTED, sources[num_accepted]] += 1
            num_accepted += 1
        steps_by_accepted[num_accepted] += 1
        steps_by_sent[size] += 1
