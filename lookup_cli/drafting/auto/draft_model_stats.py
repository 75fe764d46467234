"""How well a draft model has served so far."""

import numpy as np

from lookup_cli.drafting.auto.draft_probs import INITIAL_WEIGHTS

_PRIOR_YIELD = 0.6
_PRIOR_MISSES = 8.0  # The usual yield counts as much as this much asked about.
_MEMORY = 0.995  # What was seen fades by the step, so a model that missed is tried again.


class DraftModelStats:
    def __init__(self) -> None:
        self.weights = np.array(INITIAL_WEIGHTS, np.float32)
        self._expected_misses = self._gained = 0.0

    def note(self, expected_misses: float, gained: float) -> None:
        """Note a step: the doubt that the model was asked about, and the tokens that it added."""
        self._expected_misses = _MEMORY * self._expected_misses + expected_misses
        self._gained = _MEMORY * self._gained + gained

    @property
    def tokens_per_miss(self) -> float:
        return (self._gained + _PRIOR_MISSES * _PRIOR_YIELD) / (
            self._expected_misses + _PRIOR_MISSES
        )
