"""What a draft model says after some nodes of a tree, weighed against what the n-grams say.

Each candidate of either gets a score that is linear in a few features, in a softmax with "none
of them". The weights take one gradient step on each real token that both had a say on.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from cache_formats.tables import Tokens
from lookup_base.jit import inline, kernel, subroutine
from lookup_cli.drafting.auto.layout import MAX_GUESSES, NUM_OPINED, Floats, Integers, Position

NOT_ASKED = -1
# A candidate's chance by the n-grams, and that by the model, are three features each: whether
# there is one, its logarithm, and how near it is to certain. The model's best guess has three more.
_OWN, _OPINED, _BEST, _SURE_BEST, _AGREED, _BIAS = 0, 3, 6, 7, 8, 9
# Where they settled with SmolLM2's 135M drafting for its 1.7B.
FIRST_WEIGHTS = (1.1, 0.25, 0.5, 2.3, 0.3, 0.85, 0.75, 0.5, 0.3, -2.0)
_RATE = 0.01


class Opinions(NamedTuple):
    """A row for each node that the model has read. The root's is the first."""

    size: Integers  # One number.
    parents: Tokens  # [row]: its parent's row,
    nodes: Tokens  # and its own token.
    tokens: Tokens  # [row, rank]: the model's likeliest next tokens,
    chances: Floats  # and their probabilities.
    num_weighed: Tokens  # [row]: the candidates there, once the planner has been there.
    weighed: Tokens  # [row, candidate]
    features: Floats
    weights: Floats


def new_opinions(max_rows: int) -> Opinions:
    return Opinions(
        np.zeros(1, np.int64),
        np.zeros(max_rows, np.int32),
        np.zeros(max_rows, np.int32),
        np.zeros((max_rows, NUM_OPINED), np.int32),
        np.zeros((max_rows, NUM_OPINED), np.float32),
        np.zeros(max_rows, np.int32),
        np.zeros((max_rows, MAX_GUESSES), np.int32),
        np.zeros((max_rows, MAX_GUESSES, _BIAS + 1), np.float32),
        np.zeros(_BIAS + 1, np.float32),
    )


@inline
def row_after(rows: Any, parent: int, token: int) -> int:
    """`rows` are opinions, or verdicts."""
    found = NOT_ASKED
    for row in range(1, rows.size[0] if parent != NOT_ASKED else 0):
        if rows.parents[row] == parent and rows.nodes[row] == token:
            found = row
    return found


@inline
def _describe(features: Floats, first: int, chance: float) -> None:
    features[first] = chance > 0
    features[first + 1] = math.log(chance + 0.003) if chance > 0 else 0
    features[first + 2] = -math.log(1.003 - min(chance, 1))


@subroutine
def reconsider(opinions: Opinions, row: int, position: Position, num_own: int) -> int:
    """Add the model's candidates to the position's, and give all new chances. Count them."""
    features, size = opinions.features[row], num_own
    for candidate in range(MAX_GUESSES):
        for feature in range(_BIAS + 1):
            features[candidate, feature] = feature == _BIAS
        if candidate < num_own:
            _describe(features[candidate], _OWN, position.chances[candidate])
    for rank in range(NUM_OPINED):
        chance = opinions.chances[row, rank]
        if chance:
            candidate = 0
            while candidate < size and position.tokens[candidate] != opinions.tokens[row, rank]:
                candidate += 1
            own = position.chances[candidate] if candidate < num_own else 0
            position.tokens[candidate], size = opinions.tokens[row, rank], max(size, candidate + 1)
            _describe(features[candidate], _OPINED, chance)
            if rank == 0:
                features[candidate, _BEST], features[candidate, _SURE_BEST] = 1, chance
                features[candidate, _AGREED] = own
    opinions.num_weighed[row] = size
    for candidate in range(size):
        opinions.weighed[row, candidate] = position.tokens[candidate]
    _weigh(opinions, row, position.chances)
    return size


@inline
def is_the_models(opinions: Opinions, row: int, candidate: int) -> bool:
    """Whether the model gave the candidate a better chance than the n-grams did."""
    features = opinions.features[row, candidate]
    return features[_OPINED + 2] > features[_OWN + 2] or not features[_OWN]


@subroutine
def _weigh(opinions: Opinions, row: int, chances: Floats) -> None:
    total = 1.0
    for candidate in range(opinions.num_weighed[row]):
        score = 0.0
        for feature in range(_BIAS + 1):
            score += opinions.weights[feature] * opinions.features[row, candidate, feature]
        chances[candidate] = math.exp(min(score, 30.0))
        total += chances[candidate]
    for candidate in range(opinions.num_weighed[row]):
        chances[candidate] /= total


@kernel
def learn_weights(opinions: Opinions, tokens: Tokens, chances: Floats) -> None:
    """Follow the real tokens down the rows. `chances` is scratch space."""
    row = 0 if opinions.size[0] else NOT_ASKED
    for token in tokens:
        if row == NOT_ASKED:
            break
        _weigh(opinions, row, chances)
        for candidate in range(opinions.num_weighed[row]):
            step = _RATE * ((opinions.weighed[row, candidate] == token) - chances[candidate])
            for feature in range(_BIAS + 1):
                opinions.weights[feature] += step * opinions.features[row, candidate, feature]
        row = row_after(opinions, row, token)
