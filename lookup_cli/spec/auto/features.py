"""From evidence to a few candidates, each described by numbers of about unit size.

No feature names a token, so the same weights serve every tokenizer.
"""

import math

import numpy as np

from cache_formats.packed import follower_count
from cache_formats.support.jit import inline, subroutine
from lookup_cli.base.drafts import Source
from lookup_cli.spec.auto.evidence import gather
from lookup_cli.spec.auto.layout import (
    ALIGNED,
    ANSWER_LOG,
    BARE_IS_NAME,
    BARE_RANK,
    BYTE_LONGEST,
    BYTE_RECENT,
    BYTE_RESPLIT,
    BYTE_WORD,
    CONTEXT_LOG,
    CURSOR_FIELDS,
    CURSOR_IDLE,
    CURSOR_RUN,
    CURSOR_SIZE,
    CURSORS,
    DISTANCE,
    EXPECTED,
    HITS,
    LEVELS,
    LOG_FIELDS,
    LONGEST,
    MAX_CANDIDATES,
    NEAR_LENGTH,
    NEAR_OFFSET,
    NUM_BANDS,
    NUM_CURSORS,
    NUM_GENERATED,
    NUM_LOGS,
    NUM_LOOKUPS,
    PASSED_OVER,
    PROMPT_LOG,
    RECENT,
    RESUMES,
    SIMILAR,
    SKIP_SIMILAR,
    SKIPS,
    STORED,
    Floats,
    Integers,
    Position,
    Stores,
)
from lookup_cli.spec.auto.logs import START, UNIGRAM_MASK, WINDOW, bucket_of

_SMALL_LOGS = np.log1p(np.arange(128, dtype=np.float32)) / 3
_COMMON = int(Source.COMMON)
_LOG_TRUST = (1.0, 1.0, 0.5)
_CONTEXT, _REFERENCE, _HISTORY = int(Source.CONTEXT), int(Source.REFERENCE), int(Source.HISTORY)
_DYNAMIC, _STATIC, _LOGITS = int(Source.DYNAMIC), int(Source.STATIC), int(Source.LOGITS)


@subroutine
def describe(stores: Stores, position: Position, trail: Integers, end: int) -> int:
    """Fill in the position's candidates and their features. Return the number of candidates."""
    gather(stores, position, trail, end)
    size = _choose(position)
    _describe_shared(stores, position, trail, end)
    for candidate in range(size):
        position.tokens[candidate] = position.seen[position.rows[candidate]]
        _describe_candidate(stores, position, candidate, end)
    return size


@inline
def _log(count: float) -> float:
    if count < len(_SMALL_LOGS) and count == int(count):
        return float(_SMALL_LOGS[max(0, int(count))])
    return math.log(1 + count) / 3


@inline
def _support(evidence: Floats, row: int, log: int) -> float:
    """Return a rough weight for one log's evidence, used only to pick candidates and sources."""
    base = log * LOG_FIELDS
    support = 0.0
    if evidence[row, base + SKIPS]:
        support += 0.5 * evidence[row, base + SKIPS] / (evidence[0, base + SKIPS] + 1)
    if evidence[row, base + LONGEST]:
        support += evidence[row, base + SIMILAR] / (2 * WINDOW)
        for level in range(len(LEVELS)):
            if LEVELS[level] > evidence[row, base + LONGEST]:
                break
            support += (
                min(level + 1, 3) * evidence[row, base + level] / (evidence[0, base + level] + 1)
            )
    return _LOG_TRUST[log] * support


@inline
def _expected(evidence: Floats, row: int) -> float:
    by_key = evidence[row, EXPECTED] + 2 * evidence[row, EXPECTED + 1] + evidence[row, EXPECTED + 2]
    return by_key + 0.5 * evidence[row, EXPECTED + PASSED_OVER]


@inline
def _by_bytes(evidence: Floats, row: int) -> float:
    weight = 0.5 if evidence[row, BYTE_WORD] else 0.15
    return weight * min(evidence[row, BYTE_RECENT], 1) + 0.5 * math.sqrt(evidence[row, BARE_RANK])


@subroutine
def _choose(position: Position) -> int:
    """Keep the best candidates by a fixed heuristic, and return how many were kept."""
    evidence, ranks, rows, size = position.evidence, position.ranks, position.rows, 0
    for row in range(1, position.seen[0] + 1):
        rank = evidence[row, STORED] + evidence[row, STORED + 1] + _expected(evidence, row)
        rank += _by_bytes(evidence, row)
        for log in range(NUM_LOGS):
            rank += _support(evidence, row, log)
        for base in range(CURSORS, EXPECTED, CURSOR_FIELDS):
            rank += 0.12 * (evidence[row, base + RESUMES] + evidence[row, base + ALIGNED])
            rank += 0.15 * min(evidence[row, base + NEAR_LENGTH], 4)
        place, size = size, min(size + 1, MAX_CANDIDATES)
        while place and ranks[place - 1] < rank:
            if place < size:
                ranks[place], rows[place] = ranks[place - 1], rows[place - 1]
            place -= 1
        if place < size:
            ranks[place], rows[place] = rank, row
    return size


@inline
def _is_near_cursor(evidence: Floats, row: int) -> bool:
    is_near = False
    for field in range(CURSORS, EXPECTED):
        is_near |= evidence[row, field] != 0
    return is_near


@subroutine
def source_of(stores: Stores, position: Position, candidate: int) -> int:
    """Return the Source that gives the candidate the most support."""
    evidence, row = position.evidence, position.rows[candidate]
    at = stores.logs[CONTEXT_LOG].size[0] - evidence[row, DISTANCE]
    source = _REFERENCE if at < stores.context_start else _CONTEXT
    best = _support(evidence, row, CONTEXT_LOG) + 1e-6 * _is_near_cursor(evidence, row)
    at = stores.logs[ANSWER_LOG].size[0] - evidence[row, ANSWER_LOG * LOG_FIELDS + DISTANCE]
    is_history = stores.history_start <= at < stores.logs[ANSWER_LOG].size[0]
    for other, support in (
        (_CONTEXT, _by_bytes(evidence, row) * (not best)),
        (_COMMON, 1e-9),
        (_HISTORY if is_history else _COMMON, _support(evidence, row, ANSWER_LOG)),
        (_HISTORY, _support(evidence, row, PROMPT_LOG)),
        (_DYNAMIC, 1.0 * evidence[row, STORED]),
        (_STATIC, 1.0 * evidence[row, STORED + 1]),
        (_LOGITS, 0.5 * _expected(evidence, row)),
    ):
        if support > best:
            source, best = other, support
    return source


@inline
def _put(features: Floats, at: int, value: float) -> int:
    features[at] = value
    return at + 1


@subroutine
def _describe_shared(stores: Stores, position: Position, trail: Integers, end: int) -> None:
    out, totals = position.shared, position.evidence[0]
    at = _put(out, 0, 1.0)
    for base in range(0, CURSORS, LOG_FIELDS):
        for level in range(len(LEVELS)):
            at = _put(out, at, _log(totals[base + level]))
        at = _put(out, at, _log(totals[base + LONGEST]))
        at = _put(out, at, totals[base + SIMILAR] / WINDOW)
        at = _put(out, at, _log(totals[base + SKIPS]))
    for own in range(0, HITS, CURSOR_SIZE):
        run, idle = trail[own + CURSOR_RUN], trail[own + CURSOR_IDLE]
        at = _put(out, at, _log(min(run, 500)))
        at = _put(out, at, _log(min(idle, 200)) if run else 0.0)
        at = _put(out, at, run > 0 and idle == 0)
    for kind in range(NUM_LOOKUPS):
        at = _put(out, at, totals[EXPECTED + kind])
    for cache in range(2):
        for band in range(NUM_BANDS):
            at = _put(out, at, _log(min(position.spans[cache, band, 2], 2000)))
    num_hits = 0
    for back in range(32):
        num_hits += trail[HITS] >> back & 1
        if back in (0, 3, 11, 31):
            at = _put(out, at, num_hits / (back + 1))
    at = _put(out, at, _log(min(trail[NUM_GENERATED], 500)) / 2)
    at = _put(out, at, _log(totals[BYTE_LONGEST]))
    at = _put(out, at, _log(totals[BYTE_WORD]))
    at = _put(out, at, totals[BARE_RANK] == 1)
    _put(out, at, totals[BARE_RANK] == 2)


@subroutine
def _describe_candidate(stores: Stores, position: Position, candidate: int, end: int) -> None:
    out, token, at = position.features[candidate], position.tokens[candidate], 0
    own, totals = position.evidence[position.rows[candidate]], position.evidence[0]
    for index in range(NUM_LOGS):
        base, log = index * LOG_FIELDS, stores.logs[index]
        for level in range(len(LEVELS)):
            at = _put(out, at, own[base + level] / (totals[base + level] + 0.5))
            at = _put(out, at, _log(own[base + level]))
        at = _put(out, at, _log(own[base + LONGEST]))
        at = _put(out, at, 0 < own[base + LONGEST] == totals[base + LONGEST])
        at = _put(out, at, own[base + SIMILAR] / WINDOW)
        at = _put(out, at, _log(min(own[base + DISTANCE], 4000)) / 3)
        for chain in range(3):
            at = _put(out, at, own[base + RECENT + chain] / 2)
        at = _put(out, at, own[base + SKIPS] / (totals[base + SKIPS] + 0.5))
        at = _put(out, at, own[base + SKIP_SIMILAR] / WINDOW)
        per_ten_thousand = 1e4 * log.unigrams[token & UNIGRAM_MASK] / (log.size[0] - START + 200)
        at = _put(out, at, _log(per_ten_thousand) / 2)
    for cursor in range(NUM_CURSORS):
        base = CURSORS + cursor * CURSOR_FIELDS
        at = _put(out, at, own[base + RESUMES])
        at = _put(out, at, own[base + ALIGNED])
        at = _put(out, at, _log(own[base + NEAR_LENGTH]))
        at = _put(out, at, (own[base + NEAR_LENGTH] > 0) * 4 / (4 + abs(own[base + NEAR_OFFSET])))
    for kind in range(NUM_LOOKUPS):
        at = _put(out, at, own[EXPECTED + kind])
        at = _put(out, at, _log(30 * own[EXPECTED + kind]))
    for cache in range(2):
        for band in range(NUM_BANDS):
            start = position.spans[cache, band, 0]
            stop = position.spans[cache, band, 1]
            total = position.spans[cache, band, 2]
            count = follower_count(stores.stored[cache].words, start, stop, token) if total else 0
            at = _put(out, at, min(count, total) / (total + 0.5))
            at = _put(out, at, _log(min(count, 1000)))
    context = stores.logs[CONTEXT_LOG]
    at = _put(out, at, token == context.tokens[end - 1])
    at = _put(out, at, token == context.tokens[end - 2])
    last_seen = context.latest[0, bucket_of(position.tokens, candidate + 1, 1)]
    at = _put(out, at, 1 - _log(min(end - last_seen, 8000)) / 3 if last_seen else 0.0)
    at = _put(out, at, _log(own[BYTE_LONGEST]))
    at = _put(out, at, 0 < own[BYTE_LONGEST] == totals[BYTE_LONGEST])
    at = _put(out, at, own[BYTE_RECENT] / 2)
    at = _put(out, at, _log(own[BYTE_WORD]))
    at = _put(out, at, own[BYTE_RESPLIT])
    at = _put(out, at, own[BARE_RANK])
    _put(out, at, own[BARE_IS_NAME])
