"""llama.cpp's drafting rules, compiled. docs/drafters.md states them."""

import numpy as np
from numpy.typing import NDArray

from cache_formats.jit import inline, kernel
from cache_formats.packed import Layout, Words, find_key, follower_count, summarize
from cache_formats.tables import Tokens
from lookup_cli.drafting.interfaces import Source
from lookup_cli.drafting.trie import ABSENT, TOP, Nodes, Slots, add, extend_hash, find, node_at

Integers = NDArray[np.int64]
Suffixes = tuple[int, int, int, int]  # One value for each of the last 1, 2, 3 and 4 tokens.

MAX_KEY = 4
NO_TOKEN = -1
CONTEXT, DYNAMIC, STATIC = int(Source.CONTEXT), int(Source.DYNAMIC), int(Source.STATIC)

# `state` has a row of Suffixes for each of these, then the thresholds of each cache.
HASHES, IN_CONTEXT, IN_DYNAMIC, MIN_SAMPLE, MIN_PERCENT = 0, 1, 2, 3, 6
STATE_ROWS = 9
DRAFTED, ACCEPTED = 0, 1
_UNKNOWN = -1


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
def _next_nodes(nodes: Nodes, suffixes: Suffixes, hashes: Suffixes, token: int) -> Suffixes:
    return (
        find(nodes, hashes[0], TOP, token),
        find(nodes, hashes[1], suffixes[0], token),
        find(nodes, hashes[2], suffixes[1], token),
        find(nodes, hashes[3], suffixes[2], token),
    )


@inline
def _observe(context: Nodes, slots: Slots, dynamic: Nodes, state: Integers, token: int) -> None:
    before, old = _load(state, HASHES), _load(state, IN_CONTEXT)
    hashes = _next_hashes(before, token)
    _store(state, HASHES, hashes)
    _store(state, IN_DYNAMIC, _next_nodes(dynamic, _load(state, IN_DYNAMIC), hashes, token))
    state[IN_CONTEXT, 0] = add(context, slots, hashes[0], TOP, token, 1)
    state[IN_CONTEXT, 1] = add(context, slots, hashes[1], old[0], token, 1)
    state[IN_CONTEXT, 2] = add(context, slots, hashes[2], old[1], token, 1)
    state[IN_CONTEXT, 3] = add(context, slots, hashes[3], old[2], token, 1)
    add(context, slots, extend_hash(before[3], token), old[3], token, 1)


@inline
def _score(count: int, static_count: int) -> int:
    """Rank as count * 100 * static_count does, or as count alone if the static cache lacks it."""
    if static_count == 0:
        return count
    # Past 2^32 no absent follower can compete, so the factor is dropped before it overflows.
    product = count * static_count
    return product + 99 * min(product, 1 << 32)


@inline
def _best_scorer(nodes: Nodes, first: int, words: Words, start: int, stop: int) -> int:
    best, best_score, slot = first, 0, first
    while True:
        node = node_at(nodes, slot)
        score = _score(np.int64(node.count), follower_count(words, start, stop, node.token))
        if score > best_score or (score == best_score and node.token < node_at(nodes, best).token):
            best, best_score = slot, score
        slot = node.sibling
        if slot == first:
            return best


@inline
def _choose(
    nodes: Nodes,
    suffixes: Suffixes,
    state: Integers,
    cache: int,
    words: Words,
    layout: Layout,
    tokens: Tokens,
    end: int,
    span: tuple[int, int],
) -> tuple[int, tuple[int, int]]:
    """Try one cache's keys, longest first. `span` is the static key's, looked up on first need."""
    for index in range(MAX_KEY - 1, -1, -1):
        key = node_at(nodes, suffixes[index])
        needed = state[MIN_PERCENT + cache, index] * key.total
        if (key.total < state[MIN_SAMPLE + cache, index]) | (100 * key.best_count < needed):
            continue
        best = key.best
        if key.best_count < key.total:
            if span[0] == _UNKNOWN:
                span = find_key(words, layout, tokens, end, 2)
            if span[0] < span[1]:
                best = _best_scorer(nodes, best, words, span[0], span[1])
        if 100 * node_at(nodes, best).count >= needed:
            return node_at(nodes, best).token, span
    return NO_TOKEN, span


@inline
def _draft(
    context: Nodes,
    dynamic: Nodes,
    words: Words,
    layout: Layout,
    state: Integers,
    tokens: Tokens,
    length: int,
    sources: Tokens,
    max_size: int,
) -> int:
    """Write a draft after tokens[:length], and return its size."""
    if length < 2:
        return 0
    hashes = _load(state, HASHES)
    in_context, in_dynamic = _load(state, IN_CONTEXT), _load(state, IN_DYNAMIC)
    for size in range(max_size):
        end, source, span = length + size, CONTEXT, (_UNKNOWN, 0)
        token, span = _choose(context, in_context, state, CONTEXT, words, layout, tokens, end, span)
        if token == NO_TOKEN:
            source = DYNAMIC
            token, span = _choose(
                dynamic, in_dynamic, state, DYNAMIC, words, layout, tokens, end, span
            )
        if token == NO_TOKEN:
            source = STATIC
            if span[0] == _UNKNOWN:
                span = find_key(words, layout, tokens, end, 2)
            total, token, count = summarize(words, span[0], span[1])
            needed = state[MIN_PERCENT + STATIC, 0] * total
            if total < state[MIN_SAMPLE + STATIC, 0] or 100 * count < needed:
                return size
        tokens[end], sources[size] = token, source
        if size + 1 < max_size:
            hashes = _next_hashes(hashes, token)
            in_context = _next_nodes(context, in_context, hashes, token)
            in_dynamic = _next_nodes(dynamic, in_dynamic, hashes, token)
    return max_size


@kernel
def observe(
    context: Nodes,
    slots: Slots,
    dynamic: Nodes,
    state: Integers,
    tokens: Tokens,
    length: int,
    new: Tokens,
) -> None:
    for index in range(len(new)):
        tokens[length + index] = new[index]
        _observe(context, slots, dynamic, state, new[index])


@kernel
def locate(context: Nodes, dynamic: Nodes, state: Integers, last: Tokens) -> None:
    """Find the nodes of the current suffixes afresh, from the last few tokens."""
    hashes = in_context = in_dynamic = (ABSENT, ABSENT, ABSENT, ABSENT)
    for token in last:
        hashes = _next_hashes(hashes, token)
        in_context = _next_nodes(context, in_context, hashes, token)
        in_dynamic = _next_nodes(dynamic, in_dynamic, hashes, token)
    _store(state, HASHES, hashes)
    _store(state, IN_CONTEXT, in_context)
    _store(state, IN_DYNAMIC, in_dynamic)


@kernel
def propose(
    context: Nodes,
    dynamic: Nodes,
    words: Words,
    layout: Layout,
    state: Integers,
    tokens: Tokens,
    length: int,
    sources: Tokens,
    max_size: int,
    drafted: Tokens,
) -> int:
    size = _draft(context, dynamic, words, layout, state, tokens, length, sources, max_size)
    for index in range(size):
        drafted[index] = tokens[length + index]
    return size


@kernel
def replay(
    context: Nodes,
    slots: Slots,
    dynamic: Nodes,
    words: Words,
    layout: Layout,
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
    """The general loop's twin: draft, verify and commit until `truth` is used up."""
    min_size, max_size = sizes
    done = 0
    while done < len(truth):
        size = _draft(context, dynamic, words, layout, state, tokens, length, sources, max_size)
        size = size if size >= min_size else 0
        for index in range(size):
            by_source[DRAFTED, sources[index]] += 1
        num_accepted = 0
        while done < len(truth):
            token = truth[done]
            accepted = num_accepted < size and tokens[length] == token
            tokens[length] = token
            _observe(context, slots, dynamic, state, token)
            length += 1
            done += 1
            if not accepted:
                break
            by_source[ACCEPTED, sources[num_accepted]] += 1
            num_accepted += 1
        steps_by_accepted[num_accepted] += 1
        steps_by_sent[size] += 1
