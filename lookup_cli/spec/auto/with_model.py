"""`auto` with a draft model or a head, which evaluates the uncertain nodes of the n-grams' tree.

One forward pass of the draft model evaluates several nodes. The tree is then planned again with the
model's probabilities. Passes continue while their expected gain is worth their time.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from cache_formats.tables import Tokens
from lookup_cli.base.drafts import ROOT, Draft, Limits, Source, StepLogits, cost_per_node
from lookup_cli.spec.auto import planner
from lookup_cli.spec.auto.draft_probs import NOT_ASKED, new_draft_probs
from lookup_cli.spec.auto.drafter import AutoDrafter
from lookup_cli.spec.auto.experience import Experience
from lookup_cli.spec.auto.layout import NUM_MODEL_CANDIDATES
from lookup_cli.spec.models.byte_tree import ByteTree
from lookup_cli.spec.models.views import view_of
from lookup_cli.spec.settings import Speculation
from lookup_cli.spec.sources import DraftSources

if TYPE_CHECKING:
    from lookup_cli.spec.models.runner import DraftPass

# The past decays slowly, since an answer often opens with new words and then copies.
_MEMORY = 0.95
_PRIOR_TOKENS = 16.0  # The saving starts from so many tokens on which nothing was saved,
_PRIOR_PLAIN_STEPS = 3.0  # and the n-grams' rate from so many steps without a draft.
# An answer is assumed to go on for this many tokens, or for its length so far if that is more.
_PRIOR_REMAINING = 100
# This share of the expected saving on the remaining tokens may be spent on prefill. It is less for
# a window, since the answer to a long prompt draws on text that the draft model will not see.
_PREFILL_SHARE, _WINDOW_PREFILL_SHARE = 0.8, 0.15
# A draft model's usual yield holds up to this rate of the n-grams alone.
_USUAL_RATE = 1.8
_VERIFIED_PER_TOKEN = 2  # About so many nodes are sent for each token that a draft model adds.


class DraftModelGain:
    """What a draft model should save on the rest of an answer, judged by its recent steps.

    Time is counted in plain steps, and a rate in tokens for each of those.
    """

    def __init__(self) -> None:
        # Decaying sums: what the n-grams' drafts promised and cost, and what asking would have
        # saved.
        self._tokens = self._cost = self._saving = 0.0
        self._prior_weight = 1.0

    def note_draft(self, tokens: float, cost: float) -> None:
        """Begin a step, with the draft of the n-grams alone."""
        self._tokens = _MEMORY * self._tokens + tokens
        self._cost = _MEMORY * self._cost + cost
        self._saving *= _MEMORY
        self._prior_weight *= _MEMORY

    def note_saving(self, saving: float) -> None:
        self._saving += saving

    def token_worth(self, rate: float, node_cost: float) -> float:
        """Return the time that one more accepted token saves, beside a draft of this `rate`.

        That is a token's average time, which is short while the answer copies. Most of it then goes
        to verifying, which the added token needs too.
        """
        prior = self._prior_weight * _PRIOR_PLAIN_STEPS
        rate = max(rate, (self._tokens + prior) / (self._cost + prior))
        verifying = _VERIFIED_PER_TOKEN * node_cost * max(0.0, rate - _USUAL_RATE)
        return max(0.0, 1 - verifying) / rate

    def prefill_budget(self, num_answered: int, num_left: int, *, sees_all: bool) -> float:
        """Return the time that the draft model's prefill may take, for the later steps' sake."""
        share = _PREFILL_SHARE if sees_all else _WINDOW_PREFILL_SHARE
        each = self._saving / (self._tokens + self._prior_weight * _PRIOR_TOKENS)
        return share * each * min(num_left, max(_PRIOR_REMAINING, num_answered))


_MAX_ASKED = 48  # The most nodes that the draft model evaluates in one step.
_MIN_ASKED_PROB, _MIN_FREE_PROB = 0.25, 0.04  # The second holds once a block has run.
# A block has at least so many places, and more while verifying them all takes so many plain steps.
_MIN_BLOCK, _BLOCK_STEP_COST = 3, 2.4


def make_auto(speculation: Speculation, sources: DraftSources) -> AutoDrafter:
    return (AutoWithModel if sources.draft_model else AutoDrafter)(speculation, sources)


class AutoWithModel(AutoDrafter):
    def __init__(
        self, speculation: Speculation, sources: DraftSources, experience: Experience | None = None
    ) -> None:
        super().__init__(speculation, sources, experience)
        assert sources.draft_model is not None, "the session loads it"
        self._model = sources.draft_model
        self._view = view_of(self._model, reads_all=False)
        self._own_prompt: Tokens | None = None
        self._p_min = speculation.draft_p_min or 0.0
        self._stats = self._experience.draft_model_stats
        self._draft_probs = new_draft_probs(_MAX_ASKED + 1)
        self._asked = Draft(_MAX_ASKED)
        self._alone: dict[tuple[int, int], int] = {}  # The edges of the n-grams' own draft.
        self._alone_rate = 1.0
        self._misses_asked = 0.0
        self._model_gain = DraftModelGain()

    def set_own_prompt(self, tokens: Tokens | None) -> None:
        self._own_prompt = tokens

    def sync(self, tokens: Tokens) -> None:
        super().sync(tokens)
        self._view.sync(tokens, self._own_prompt)
        self._model_gain = DraftModelGain()

    def propose(self, limits: Limits) -> Draft:
        self._draft_probs.size[0], self._asked.size, self._misses_asked = 0, 0, 0.0
        draft = super().propose(limits)
        if self._is_backing_off or not min(limits.max_depth, self._max_depth):
            return draft
        if not self._view.can_explore(limits.states):
            return draft
        seconds = self._model.seconds(self._view.length)
        pass_cost, token_cost, prefill_cost = (part / limits.plain_seconds for part in seconds)
        if depth := self._block_depth(limits):
            pass_cost, token_cost = pass_cost + token_cost * depth, 0.0
        self._model_gain.note_draft(self.gain, self.gain / self.rate)
        guesses, saving = self._worth_asking(pass_cost, token_cost)
        self._model_gain.note_saving(saving)
        if not (guesses and self._prefill_pays(saving, prefill_cost, limits.num_left)):
            return draft
        self._alone, self._alone_rate = draft.edges(), self.rate
        with self._view.explore(_MAX_ASKED, limits, depth) as passes:
            while passes and guesses and self._ask(passes, guesses):
                self._plan(limits, passes.seconds / limits.plain_seconds)
                # A block has answered for every node already.
                guesses, _ = self._worth_asking(0.0 if depth else pass_cost, token_cost)
        return draft

    def commit(self, tokens: Tokens, logits: StepLogits | None) -> None:
        gained = 0.0
        if self._draft_probs.size[0]:
            node, gained = ROOT, len(tokens) - 1.0
            for token in tokens[:-1].tolist():
                node = self._alone.get((node, token), ROOT - 1)
                gained -= node >= 0
            extra_cost = self._cost[self._draft.size] - self._cost[len(self._alone)]
            gained -= self._alone_rate * extra_cost
        self._stats.note(self._misses_asked, gained)
        super().commit(tokens, logits)
        self._view.extend(tokens)

    def _block_depth(self, limits: Limits) -> int:
        """Return a block head's places for this step: as many as are cheap enough to verify."""
        affordable = int(np.searchsorted(limits.cost, _BLOCK_STEP_COST * limits.cost[0])) - 1
        return min(self._model.max_block, self._max_depth, max(affordable, _MIN_BLOCK))

    def _worth_asking(self, pass_cost: float, token_cost: float) -> tuple[list[int], float]:
        """Return the guesses to evaluate in one more pass, and the plain steps it should save."""
        tree = self._tree
        # A guess that is not drafted yet counts too, since the pass may make it likely.
        least = _MIN_ASKED_PROB if pass_cost else _MIN_FREE_PROB
        likely = np.flatnonzero(tree.probs[: tree.size[0]] > least)
        likely = likely[np.argsort(-tree.probs[likely], kind="stable")]
        unasked = likely[tree.guesses[likely, planner.PROBS_ROW] == NOT_ASKED]
        if self._model.tap and not self._model.max_block:
            parents = tree.guesses[unasked, planner.PARENT]
            unasked = unasked[
                (unasked == 0) | (tree.guesses[parents, planner.PROBS_ROW] != NOT_ASKED)
            ]
        unasked = unasked[: _MAX_ASKED - self._asked.size]
        if not len(unasked):
            return [], 0.0
        token_worth = self._model_gain.token_worth(self.rate, cost_per_node(self._cost))
        worth = tree.miss_probs[unasked] * (self._stats.tokens_per_miss * token_worth)
        savings = np.cumsum(worth - token_cost) + token_cost - pass_cost
        best = int(savings.argmax())
        return (unasked[: best + 1].tolist(), savings[best]) if savings[best] > 0 else ([], 0.0)

    def _prefill_pays(self, saving: float, token_cost: float, num_left: int) -> bool:
        """Whether the draft model should save more time than its remaining prefill takes."""
        num_answered = len(self._text()) - self._answer_start
        budget = self._model_gain.prefill_budget(
            num_answered, num_left, sees_all=self._view.sees_all
        )
        return (self._view.num_to_prefill - 1) * token_cost <= saving + budget

    def _ask(self, passes: DraftPass | ByteTree, guesses: list[int]) -> int:
        """Run the draft model on as many of these guesses as fit, and return how many that was."""
        tree, draft_probs, asked = self._tree, self._draft_probs, self._asked
        room = passes.limits
        first, rows = int(draft_probs.size[0]), tree.guesses[:, planner.PROBS_ROW]
        taken: list[int] = []
        for guess in guesses:
            if guess:
                token, parent = tree.guesses[guess, [planner.TOKEN, planner.PARENT]].tolist()
                parents = asked.parents[: asked.size].tolist()
                num_branches = asked.size + 2 - len({*parents, rows[parent] - 1})
                if (
                    rows[parent] == NOT_ASKED
                    or token >= self._model.shared_size
                    or asked.size == room.max_nodes
                    or num_branches > room.max_branches
                ):
                    continue
                row = asked.add(token, rows[parent] - 1, Source.DRAFT_MODEL) + 1
                draft_probs.parents[row], draft_probs.nodes[row] = rows[parent], token
            rows[guess] = first + len(taken)
            taken.append(guess)
        if not taken:
            return 0
        # Through bytes, a pass also tells more about where earlier nodes' next tokens end.
        new = slice(0 if self._model.translation else first, first + len(taken))
        nodes = range(new.start - 1, asked.size)
        tokens, probs = passes.evaluate(asked).top(nodes, NUM_MODEL_CANDIDATES)
        is_usable = (tokens < self._model.shared_size) & (probs >= self._p_min)
        draft_probs.tokens[new], draft_probs.probs[new] = tokens, probs * is_usable
        draft_probs.size[0] = new.stop
        if not (first and self._model.max_block):  # Only what decided on a pass counts.
            self._misses_asked += float(tree.miss_probs[taken].sum())
        return len(taken)
