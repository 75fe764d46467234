"""The arrays that auto's kernels share, and what their columns mean."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cache_formats.packed import Packed
from cache_formats.tables import Tokens
from lookup_cli.spec.auto.logs import ByteLog, Log
from lookup_cli.spec.auto.recycling import NUM_KEY_KINDS, Expectations

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]

# The logs: references and then the context, earlier answers, and earlier prompts.
CONTEXT_LOG, ANSWER_LOG, PROMPT_LOG = range(3)
NUM_LOGS = 3
LEVELS = (1, 2, 3, 4, 6, 8, 16)  # A match is counted once at each of these lengths that it reaches.
NUM_BANDS = 4  # Stored caches are read at keys of 1, 2 and 3 tokens, and at the longest key beyond.
NUM_CURSORS = 2

# A trail is what a position inherits from the tokens before it. Each cursor marks where a copy
# left off: which log, where, how long the copy was, and how many tokens have come since.
CURSOR_LOG, CURSOR_AT, CURSOR_RUN, CURSOR_IDLE = range(4)
CURSOR_SIZE = 4
# A bit for each recent token: was it the heuristic's first candidate?
HITS = NUM_CURSORS * CURSOR_SIZE
NUM_GENERATED = HITS + 1
WORD_CURSOR = HITS + 2  # In the byte log, where the last word that was copied by bytes ends.
TRAIL_SIZE = HITS + 3

# The evidence columns of one token. Each log has a match count for each of LEVELS, and then these
# columns.
LONGEST, SIMILAR, DISTANCE, RECENT, SKIPS, SKIP_SIMILAR = (
    len(LEVELS) + n for n in (0, 1, 2, 3, 6, 7)
)
LOG_FIELDS = SKIP_SIMILAR + 1
# Each cursor has these columns.
RESUMES, ALIGNED, NEAR_LENGTH, NEAR_OFFSET = range(4)
CURSOR_FIELDS = 4
CURSORS = NUM_LOGS * LOG_FIELDS
EXPECTED = CURSORS + NUM_CURSORS * CURSOR_FIELDS
# Recycled logits have a column for each kind of key, and then one for the tokens that the model
# expected in place of the last token. Such a token often comes next.
PASSED_OVER = NUM_KEY_KINDS
NUM_LOOKUPS = PASSED_OVER + 1
STORED = EXPECTED + NUM_LOOKUPS  # A token's largest share in the dynamic and in the static cache.
# Matches by bytes: the longest, their weight by recency, how much of the current word the longest
# covers, whether it splits a token, and where it ends. A word that may come without its space has a
# rank, and may be capitalized.
BYTE_LONGEST, BYTE_RECENT, BYTE_WORD, BYTE_RESPLIT, BYTE_END, BARE_RANK, BARE_IS_NAME = range(
    STORED + 2, STORED + 9
)
NUM_FIELDS = BARE_IS_NAME + 1

MAX_SEEN = 512
MAX_CANDIDATES = 10
NUM_MODEL_CANDIDATES = 6  # A draft model's candidates.
MAX_GUESSES = MAX_CANDIDATES + NUM_MODEL_CANDIDATES
CANDIDATE_BYTE_FEATURES, SHARED_BYTE_FEATURES = 7, 4  # They come last.
CANDIDATE_FEATURES = CANDIDATE_BYTE_FEATURES + (
    NUM_LOGS * (2 * len(LEVELS) + 10) + NUM_CURSORS * 4 + 2 * NUM_LOOKUPS + 4 * NUM_BANDS + 3
)
SHARED_FEATURES = SHARED_BYTE_FEATURES + (
    NUM_LOGS * (len(LEVELS) + 3) + NUM_CURSORS * 3 + NUM_LOOKUPS + 2 * NUM_BANDS + 6
)
WIDTH = 64


class Stores(NamedTuple):
    """All the data that `auto` drafts from."""

    logs: tuple[Log, ...]
    stored: tuple[Packed, Packed]  # Dynamic, static.
    expectations: Expectations
    context_start: int  # In the context log, after the references.
    history_start: int  # In the log of answers, after the common text.
    frequent: Tokens  # The most frequent tokens, used when candidates are few.
    text: ByteLog  # The context log again, without the references.
    answer_start: int  # In `text`.


class Position(NamedTuple):
    """Scratch space for one position: from evidence, by way of features, to probabilities."""

    slots: Tokens  # A hash table from a token to its row, counted from 1.
    seen: Tokens  # [row]: token. Row 0 holds the number of tokens.
    evidence: Floats  # [row, field]. Row 0 holds the totals.
    spans: Integers  # [cache, band]: the followers' start and stop, and their total.
    ranks: Floats
    rows: Tokens  # The candidates' rows, in the heuristic's order.
    tokens: Tokens
    features: Floats
    shared: Floats
    hidden: Floats
    probs: Floats


def new_position() -> Position:
    return Position(
        np.zeros(2 * MAX_SEEN, np.int32),
        np.zeros(MAX_SEEN + 1, np.int32),
        np.zeros((MAX_SEEN + 1, NUM_FIELDS), np.float32),
        np.zeros((2, NUM_BANDS, 3), np.int64),
        np.zeros(MAX_CANDIDATES, np.float32),
        np.zeros(MAX_CANDIDATES, np.int32),
        np.zeros(MAX_GUESSES, np.int32),
        np.zeros((MAX_CANDIDATES, CANDIDATE_FEATURES), np.float32),
        np.zeros(SHARED_FEATURES, np.float32),
        np.zeros((2 * MAX_CANDIDATES + 4, WIDTH), np.float32),
        np.zeros(MAX_GUESSES, np.float32),
    )
