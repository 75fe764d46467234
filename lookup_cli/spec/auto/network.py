"""Features to probabilities: two small hidden layers, then a softmax with "none of them".

The weights are rows of WIDTH numbers. The last rows are biases for particular tokens, found by
hash. Those biases start at zero and are learned only from the user's own text.
"""

import math
from collections.abc import Mapping

import numpy as np

from cache_formats.hashing import extend_hash, place_of
from cache_formats.support.jit import inline, subroutine
from lookup_cli.spec.auto.layout import (
    CANDIDATE_BYTE_FEATURES,
    CANDIDATE_FEATURES,
    MAX_CANDIDATES,
    SHARED_BYTE_FEATURES,
    SHARED_FEATURES,
    WIDTH,
    Floats,
    Position,
)

SHARED_ROWS = CANDIDATE_FEATURES
SECOND_ROWS = SHARED_ROWS + SHARED_FEATURES
SECOND_BIAS = SECOND_ROWS + WIDTH
OUTPUT_ROW = SECOND_BIAS + 1
TRAINED_ROWS = OUTPUT_ROW + 1
_NUM_BIASES = 1 << 16
NUM_ROWS = TRAINED_ROWS + _NUM_BIASES // WIDTH
# Weights are stored under this name. Change it when the features or the shape change.
SHAPE_NAME = "auto-3"

# Rows of Position.hidden, after two for each candidate.
_SHARED, _FIRST_ERROR, _SECOND_ERROR, _SHARED_ERROR = range(
    2 * MAX_CANDIDATES, 2 * MAX_CANDIDATES + 4
)
_MAX_SCORE, _MAX_WEIGHT = 30.0, 1e3


def migrated(stored: Mapping[str, Floats]) -> Floats | None:
    """Return a dynamic cache's weights in today's shape, if it has any that fit."""
    weights = stored.get(SHAPE_NAME)
    if weights is None and (older := stored.get("auto-2")) is not None:
        # That shape lacks the features of bytes. Zeros there leave its answers as they were.
        rows = [SHARED_ROWS - CANDIDATE_BYTE_FEATURES] * CANDIDATE_BYTE_FEATURES
        rows += [
            SECOND_ROWS - CANDIDATE_BYTE_FEATURES - SHARED_BYTE_FEATURES
        ] * SHARED_BYTE_FEATURES
        weights = np.insert(older, np.minimum(np.repeat(rows, WIDTH) * WIDTH, len(older)), 0)
    if weights is None or weights.size != NUM_ROWS * WIDTH or abs(weights).max() >= _MAX_WEIGHT:
        return None
    return weights.reshape(NUM_ROWS, WIDTH).copy()


@subroutine
def _add(target: Floats, row: int, scale: float, source: Floats, source_row: int) -> None:
    into, addend, factor = target[row], source[source_row], np.float32(scale)
    for column in range(WIDTH):
        into[column] += factor * addend[column]


@subroutine
def _dot(one: Floats, row: int, other: Floats, other_row: int) -> float:
    left, right, total = one[row], other[other_row], np.float32(0)
    for column in range(WIDTH):
        total += left[column] * right[column]
    return float(total)


@subroutine
def _layer(inputs: Floats, weights: Floats, first_row: int, hidden: Floats, row: int) -> None:
    for index in range(len(inputs)):
        if inputs[index]:  # Most features are zero.
            _add(hidden, row, inputs[index], weights, first_row + index)


@subroutine
def _learn_layer(
    inputs: Floats, changes: Floats, first_row: int, hidden: Floats, error_row: int
) -> None:
    for index in range(len(inputs)):
        if inputs[index]:
            _add(changes, first_row + index, inputs[index], hidden, error_row)


@inline
def _bias_place(kind: int, previous: int, token: int) -> tuple[int, int]:
    """Return the row and column of a bias: for the token (kind 0), the previous token, or both."""
    key = extend_hash(extend_hash(kind, previous if kind else 0), token if kind != 1 else 0)
    place = place_of(key, _NUM_BIASES)
    return TRAINED_ROWS + place // WIDTH, place % WIDTH


@subroutine
def predict(weights: Floats, position: Position, size: int, previous: int) -> None:
    hidden, probs, total = position.hidden, position.probs, 1.0
    for column in range(WIDTH):
        hidden[_SHARED, column] = 0
    _layer(position.shared, weights, SHARED_ROWS, hidden, _SHARED)
    for candidate in range(size):
        first, second = 2 * candidate, 2 * candidate + 1
        for column in range(WIDTH):
            hidden[first, column] = hidden[_SHARED, column]
            hidden[second, column] = weights[SECOND_BIAS, column]
        _layer(position.features[candidate], weights, 0, hidden, first)
        for column in range(WIDTH):
            hidden[first, column] = max(hidden[first, column], np.float32(0))
        _layer(hidden[first], weights, SECOND_ROWS, hidden, second)
        for column in range(WIDTH):
            hidden[second, column] = max(hidden[second, column], np.float32(0))
        score = _dot(hidden, second, weights, OUTPUT_ROW)
        for kind in range(3):
            score += weights[_bias_place(kind, previous, position.tokens[candidate])]
        probs[candidate] = math.exp(score if score < _MAX_SCORE else _MAX_SCORE)
        total += probs[candidate]
    for candidate in range(size):
        probs[candidate] /= total


@subroutine
def correct(
    weights: Floats,
    position: Position,
    size: int,
    previous: int,
    token: int,
    changes: Floats,
    rates: tuple[float, float],
) -> None:
    """After `predict`, add a gradient step toward `token` to `changes`.

    `changes` may be the weights themselves. `rates` are the learning rates of the network and of
    the per-token biases.
    """
    hidden = position.hidden
    for column in range(WIDTH):
        hidden[_SHARED_ERROR, column] = 0
    for candidate in range(size):
        error = (position.tokens[candidate] == token) - position.probs[candidate]
        if abs(error) < 1e-3:
            continue
        for kind in range(3):
            changes[_bias_place(kind, previous, position.tokens[candidate])] += rates[1] * error
        first, second, step = 2 * candidate, 2 * candidate + 1, rates[0] * error
        for column in range(WIDTH):
            hidden[_SECOND_ERROR, column] = (
                step * weights[OUTPUT_ROW, column] * (hidden[second, column] > 0)
            )
        for unit in range(WIDTH):
            is_active = hidden[first, unit] > 0
            hidden[_FIRST_ERROR, unit] = (
                _dot(weights, SECOND_ROWS + unit, hidden, _SECOND_ERROR) if is_active else 0
            )
        _add(changes, OUTPUT_ROW, step, hidden, second)
        _add(changes, SECOND_BIAS, 1.0, hidden, _SECOND_ERROR)
        _learn_layer(hidden[first], changes, SECOND_ROWS, hidden, _SECOND_ERROR)
        _learn_layer(position.features[candidate], changes, 0, hidden, _FIRST_ERROR)
        _add(hidden, _SHARED_ERROR, 1.0, hidden, _FIRST_ERROR)
    _learn_layer(position.shared, changes, SHARED_ROWS, hidden, _SHARED_ERROR)
