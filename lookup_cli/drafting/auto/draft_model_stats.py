"""A running estimate of how many tokens the draft model adds to the n-grams' drafts."""

import numpy as np

from lookup_cli.drafting.auto.draft_probs import INITIAL_WEIGHTS

_PRIOR_YIELD, _BLOCKS_PRIOR_YIELD = 0.6, 3.0  # Tokens for each miss. A block goes on past it.
_PRIOR_MISSES = 8.0  # The prior weighs as much as this many observed misses.
# Observations decay with each step, and faster while the model is not asked. So one that did badly
# is tried again within an answer.
_MEMORY, _IDLE_MEMORY = 0.995, 0.95


class DraftModelStats:
    def __init__(self, *, has_block: bool = False) -> None:
        self._prior = _BLOCKS_PRIOR_YIELD if has_block else _PRIOR_YIELD
        self.weights = np.array(INITIAL_WEIGHTS, np.float32)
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
