"""A draft model's probabilities after some nodes of a tree, combined with the n-grams' own.

Each candidate from either side gets a score that is linear in a few features, in a softmax with
"none of them".
"""

import math
from typing import Any, NamedTuple

import numpy as np

from cache_formats.support.jit import inline, subroutine
from cache_formats.tables import Tokens
from lookup_cli.spec.auto.layout import (
    MAX_GUESSES,
    NUM_MODEL_CANDIDATES,
    Floats,
    Integers,
    Position,
)

NOT_ASKED = -1
# A candidate's n-gram probability and its draft model probability are three features each: whether
# it is above zero, its logarithm, and how near it is to 1. The model's top token has three more.
_NGRAM, _MODEL, _BEST, _SURE_BEST, _AGREED, _BIAS = 0, 3, 6, 7, 8, 9
# Fitted with SmolLM2's 135M drafting for SmolLM3-3B.
_WEIGHTS = np.array([1.15, 0.28, 0.45, 2.55, 0.4, 0.75, 0.4, 0.38, 0.17, -2.45], np.float32)


class DraftProbs(NamedTuple):
    """One row for each node that the draft model has evaluated. Row 0 is the root."""

    size: Integers  # One number.
    parents: Tokens  # [row]: its parent's row,
    nodes: Tokens  # and its own token.
    tokens: Tokens  # [row, rank]: the model's likeliest next tokens,
    probs: Floats  # and their probabilities.
    features: Floats  # [candidate, feature], of the row that was combined last.


def new_draft_probs(max_rows: int) -> DraftProbs:
    return DraftProbs(
        np.zeros(1, np.int64),
        np.zeros(max_rows, np.int32),
        np.zeros(max_rows, np.int32),
        np.zeros((max_rows, NUM_MODEL_CANDIDATES), np.int32),
        np.zeros((max_rows, NUM_MODEL_CANDIDATES), np.float32),
        np.zeros((MAX_GUESSES, _BIAS + 1), np.float32),
    )


@inline
def row_after(rows: Any, parent: int, token: int) -> int:
    """Return the row of the child of row `parent` that holds `token`, or NOT_ASKED.

    `rows` is a DraftProbs or a GrammarMask.
    """
    found = NOT_ASKED
    for row in range(1, rows.size[0] if parent != NOT_ASKED else 0):
        if rows.parents[row] == parent and rows.nodes[row] == token:
            found = row
    return found


@inline
def _describe(features: Floats, first: int, prob: float) -> None:
    features[first] = prob > 0
    features[first + 1] = math.log(prob + 0.003) if prob > 0 else 0
    features[first + 2] = -math.log(1.003 - min(prob, 1))


@subroutine
def combine(draft_probs: DraftProbs, row: int, position: Position, num_ngram: int) -> int:
    """Add the model's candidates to the position's, rescore them all, and return their number."""
    features, size = draft_probs.features, num_ngram
    for candidate in range(MAX_GUESSES):
        for feature in range(_BIAS + 1):
            features[candidate, feature] = feature == _BIAS
        if candidate < num_ngram:
            _describe(features[candidate], _NGRAM, position.probs[candidate])
    for rank in range(NUM_MODEL_CANDIDATES):
        prob = draft_probs.probs[row, rank]
        if prob:
            candidate = 0
            while candidate < size and position.tokens[candidate] != draft_probs.tokens[row, rank]:
                candidate += 1
            ngram_prob = position.probs[candidate] if candidate < num_ngram else 0
            position.tokens[candidate], size = (
                draft_probs.tokens[row, rank],
                max(size, candidate + 1),
            )
            _describe(features[candidate], _MODEL, prob)
            if rank == 0:
                features[candidate, _BEST], features[candidate, _SURE_BEST] = 1, prob
                features[candidate, _AGREED] = ngram_prob
    total = 1.0
    for candidate in range(size):
        score = 0.0
        for feature in range(_BIAS + 1):
            score += _WEIGHTS[feature] * features[candidate, feature]
        position.probs[candidate] = math.exp(score)
        total += position.probs[candidate]
    for candidate in range(size):
        position.probs[candidate] /= total
    return size


@inline
def is_from_model(draft_probs: DraftProbs, candidate: int) -> bool:
    """Whether the model gave the candidate a higher probability than the n-grams did."""
    features = draft_probs.features[candidate]
    return features[_MODEL + 2] > features[_NGRAM + 2] or not features[_NGRAM]


_PRIOR_YIELD, _BLOCKS_PRIOR_YIELD = 0.6, 3.0  # Tokens for each miss. A block goes on past it.
_PRIOR_MISSES = 8.0  # The prior weighs as much as this many observed misses.
# Observations decay with each step, and faster while the model is not asked. So one that did badly
# is tried again within an answer.
_MEMORY, _IDLE_MEMORY = 0.995, 0.95


class DraftModelStats:
    """A running estimate of how many tokens the draft model adds to the n-grams' drafts."""

    def __init__(self, *, has_block: bool = False) -> None:
        self._prior = _BLOCKS_PRIOR_YIELD if has_block else _PRIOR_YIELD
        self._expected_misses = self._gained = 0.0

    def note(self, expected_misses: float, gained: float) -> None:
        """Record a step.

        `expected_misses` is the sum of the n-grams' miss probabilities over the nodes that the
        draft model evaluated, and `gained` is the number of tokens that the model added.
        """
        memory = _MEMORY if expected_misses else _IDLE_MEMORY
        self._expected_misses = memory * self._expected_misses + expected_misses
        self._gained = memory * self._gained + gained

    @property
    def tokens_per_miss(self) -> float:
        return (self._gained + _PRIOR_MISSES * self._prior) / (
            self._expected_misses + _PRIOR_MISSES
        )
