"""How well a draft model has served so far."""

import numpy as np

from lookup_cli.drafting.auto.opinions import FIRST_WEIGHTS

_USUAL_YIELD = 0.6
_PRIOR_DOUBT = 8.0  # The usual yield counts as much as this much asked about.
_MEMORY = 0.995  # What was seen fades by the step, so a model that missed is tried again.


class ModelRecord:
    def __init__(self) -> None:
        self.weights = np.array(FIRST_WEIGHTS, np.float32)
        self._doubt = self._gained = 0.0

    def note(self, doubt: float, gained: float) -> None:
        """Note a step: the doubt that the model was asked about, and the tokens that it added."""
        self._doubt = _MEMORY * self._doubt + doubt
        self._gained = _MEMORY * self._gained + gained

    @property
    def tokens_per_doubt(self) -> float:
        return (self._gained + _PRIOR_DOUBT * _USUAL_YIELD) / (self._doubt + _PRIOR_DOUBT)
