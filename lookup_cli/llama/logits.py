"""The logits of one step, by draft node."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cache_formats.support.jit import kernel
from cache_formats.tables import Tokens

Floats = NDArray[np.float32]

_STRIDE = 128
_LEAST_LOGPROB = -9999.0  # JSON has no infinity.
_NEGLIGIBLE = 9.0  # A logit this far below the best has about a ten-thousandth of its probability.


class Logprobs(NamedTuple):
    """By the model's own logits, before any sampling setting."""

    own: float
    top: list[tuple[int, float]]


def logprobs_of(logits: Floats, token: int, count: int) -> Logprobs:
    shifted = logits - logits.max()
    values = np.fmax(shifted - np.log(np.exp(shifted).sum()), _LEAST_LOGPROB)
    best = np.argpartition(values, -count)[len(values) - count :].tolist() if count else []
    top = sorted(((other, float(values[other])) for other in best), key=lambda p: (-p[1], p[0]))
    return Logprobs(float(values[token]), top)


class NodeLogits:
    def __init__(self, logits: Floats, first_node: int) -> None:
        self.rows = logits
        self._first_node = first_node

    def logits(self, node: int) -> Floats:
        row: Floats = self.rows[node - self._first_node]
        return row

    def top(self, nodes: Sequence[int], count: int) -> tuple[Tokens, Floats]:
        tokens = np.zeros((len(nodes), count), np.int32)
        probabilities = np.zeros((len(nodes), count), np.float32)
        for index, node in enumerate(nodes):
            row = self.logits(node)
            _top(row, row.max() - np.float32(_NEGLIGIBLE), tokens[index], probabilities[index])
        return tokens, probabilities


def warm_up() -> None:
    """Load or compile the kernel now, and not in mid-answer."""
    NodeLogits(np.zeros((1, 1), np.float32), 0).top([0], 1)


@kernel
def _top(logits: Floats, floor: float, tokens: Tokens, probabilities: Floats) -> None:
    """Softmax over the logits above `floor`. Places that none fills keep probability 0."""
    total = 0.0
    for start in range(0, len(logits), _STRIDE):
        block = logits[start : start + _STRIDE]
        num_above = np.int32(0)
        for index in range(len(block)):  # This count vectorizes, and skips most blocks.
            num_above += np.int32(block[index] > floor)
        if not num_above:
            continue
        for index in range(len(block)):
            if block[index] > floor:
                weight = np.exp(block[index] - floor)
                total += weight
                place = len(tokens)
                while place and probabilities[place - 1] < weight:
                    place -= 1
                    if place + 1 < len(tokens):
                        tokens[place + 1] = tokens[place]
                        probabilities[place + 1] = probabilities[place]
                if place < len(tokens):
                    tokens[place], probabilities[place] = start + index, weight
    for place in range(len(tokens)):
        probabilities[place] /= max(total, 1.0)
