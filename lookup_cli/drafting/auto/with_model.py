"""`auto` with a draft model: n-grams where they are sure, and the model where it pays."""

from dataclasses import replace

import numpy as np

from cache_formats.tables import Tokens
from lookup_cli.drafting.auto.drafter import AutoDrafter
from lookup_cli.drafting.auto.experience import Experience
from lookup_cli.drafting.draft_model import DraftModelDrafter
from lookup_cli.drafting.interfaces import Draft, Limits, StepLogits
from lookup_cli.drafting.knowledge import Knowledge
from lookup_cli.drafting.settings import Speculation

_MAX_DEPTH = 16
_USUAL_HIT_RATE = 0.7
_PRIOR_WEIGHT = 10  # The usual rate counts as this many tokens.
_MEMORY = 0.99  # What was seen fades by the step, so a model that missed is tried again.
_MARGIN = 1.05
_STEPS_TO_REPAY = 32  # Catching up serves later steps too.


def make_auto(speculation: Speculation, knowledge: Knowledge) -> AutoDrafter:
    return (AutoWithModel if knowledge.draft_model else AutoDrafter)(speculation, knowledge)


class AutoWithModel(AutoDrafter):
    def __init__(
        self, speculation: Speculation, knowledge: Knowledge, experience: Experience | None = None
    ) -> None:
        super().__init__(speculation, knowledge, experience)
        p_min = 0.3 if speculation.draft_p_min is None else speculation.draft_p_min
        self._helper = DraftModelDrafter(replace(speculation, draft_p_min=p_min), knowledge)
        self._helped: Draft | None = None
        self._hits = self._tries = 0.0
        self._outlook = (0, 0.0, 1.0, 0.0)
        self._outlook_cost: object = None

    def sync(self, tokens: Tokens) -> None:
        super().sync(tokens)
        self._helper.sync(tokens)

    def propose(self, limits: Limits) -> Draft:
        draft = super().propose(limits)
        if limits.cost is not self._outlook_cost or self._helped is not None:
            self._outlook, self._outlook_cost = self._best_depth(limits), limits.cost
        depth, gain, cost, lag_cost = self._outlook
        self._helped = None
        if gain > _MARGIN * self.rate * (cost + lag_cost * self._helper.lag):
            helped = self._helper.propose(replace(limits, max_depth=min(depth, limits.max_depth)))
            self._helped = helped
            if helped.size:
                draft.size = 0
                return helped
        return draft

    def commit(self, tokens: Tokens, logits: StepLogits | None) -> None:
        self._hits, self._tries = _MEMORY * self._hits, _MEMORY * self._tries
        if (helped := self._helped) is not None:
            # Giving up early counts as a miss, since its time was spent all the same.
            self._hits += len(tokens) - 1 if helped.size else 0
            self._tries += min(len(tokens), self._outlook[0]) if helped.size else 1
        super().commit(tokens, logits)
        self._helper.commit(tokens, logits)

    def _best_depth(self, limits: Limits) -> tuple[int, float, float, float]:
        """Return the depth that pays best, its tokens and cost, and that of a token of lag."""
        plain_seconds, token_seconds = self._helper.model.seconds(self._helper.length)
        depths = np.arange(1, min(_MAX_DEPTH, len(limits.cost) - 1) + 1)
        step = plain_seconds / limits.plain_seconds
        hit_rate = (self._hits + _PRIOR_WEIGHT * _USUAL_HIT_RATE) / (self._tries + _PRIOR_WEIGHT)
        gains, costs = 1 + np.cumsum(hit_rate**depths), limits.cost[depths] + step * depths
        best = int(np.argmax(gains / costs))
        return (
            best + 1,
            gains[best],
            costs[best],
            token_seconds / limits.plain_seconds / _STEPS_TO_REPAY,
        )
