"""`auto` with a draft model or a head, which is asked about doubtful nodes of the n-grams' tree.

A pass of the model reads several nodes at once. The tree is then planned again with what it said,
and passes go on while the doubt that is left is worth their time.
"""

import numpy as np

from cache_formats.tables import Tokens
from lookup_cli.drafting.auto import planner
from lookup_cli.drafting.auto.drafter import AutoDrafter
from lookup_cli.drafting.auto.experience import Experience
from lookup_cli.drafting.auto.layout import NUM_OPINED
from lookup_cli.drafting.auto.opinions import NOT_ASKED, learn_weights, new_opinions
from lookup_cli.drafting.interfaces import ROOT, Draft, Limits, Source, StepLogits
from lookup_cli.drafting.knowledge import Exploring, Knowledge
from lookup_cli.drafting.model_view import ModelView
from lookup_cli.drafting.settings import Speculation

_MAX_ASKED = 48  # Nodes in one step.
_OUTLOOK_MEMORY = 0.95  # Slow, since an answer often opens with words of its own, and then copies.
_USUAL_REST = 100  # An answer is taken to go on for so many tokens, or as many as it has.
_CATCH_UP_SHARE = 0.25  # Of what the model should save on those, so much may go to reading.


def make_auto(speculation: Speculation, knowledge: Knowledge) -> AutoDrafter:
    return (AutoWithModel if knowledge.draft_model else AutoDrafter)(speculation, knowledge)


class AutoWithModel(AutoDrafter):
    def __init__(
        self, speculation: Speculation, knowledge: Knowledge, experience: Experience | None = None
    ) -> None:
        super().__init__(speculation, knowledge, experience)
        assert knowledge.draft_model is not None, "the session loads it"
        self._model, self._view = knowledge.draft_model, ModelView(knowledge.draft_model)
        self._p_min = speculation.draft_p_min or 0.0
        self._record = self._experience.model_record
        self._opinions = new_opinions(_MAX_ASKED + 1)._replace(weights=self._record.weights)
        self._asked = Draft(_MAX_ASKED)
        self._alone: dict[tuple[int, int], int] = {}  # The edges of the n-grams' own draft.
        self._alone_rate = 1.0
        self._doubt_asked = self._saving = 0.0
        learn_weights(self._opinions, self._asked.tokens, self.position.chances)

    def sync(self, tokens: Tokens) -> None:
        super().sync(tokens)
        self._view.sync(tokens)
        self._saving = 0.0

    def propose(self, limits: Limits) -> Draft:
        self._opinions.size[0], self._asked.size, self._doubt_asked = 0, 0, 0.0
        draft = super().propose(limits)
        if self._is_napping or not min(limits.max_depth, self._max_depth):
            return draft
        if not self._view.can_explore(limits.states):
            return draft
        seconds = self._model.seconds(self._view.length)
        pass_cost, token_cost = (part / limits.plain_seconds for part in seconds)
        guesses, saving = self._worth_asking(pass_cost, token_cost)
        self._saving += (1 - _OUTLOOK_MEMORY) * (saving / self.gain - self._saving)
        if not (guesses and self._catches_up(saving, token_cost, limits.num_left)):
            return draft
        self._alone, self._alone_rate = draft.edges(), self.rate
        spent = 0.0
        with self._view.explore(_MAX_ASKED, limits.states) as exploring:
            while guesses and (num_asked := self._ask(exploring, guesses)):
                spent += pass_cost + token_cost * (num_asked - 1)
                self._plan(limits, spent)
                guesses, _ = self._worth_asking(pass_cost, token_cost)
        return draft

    def commit(self, tokens: Tokens, logits: StepLogits | None) -> None:
        gained = 0.0
        if self._opinions.size[0]:
            learn_weights(self._opinions, tokens, self.position.chances)
            node, gained = ROOT, len(tokens) - 1.0
            for token in tokens[:-1].tolist():
                node = self._alone.get((node, token), ROOT - 1)
                gained -= node >= 0
            extra_cost = self._cost[self._draft.size] - self._cost[len(self._alone)]
            gained -= self._alone_rate * extra_cost
        self._record.note(self._doubt_asked, gained)
        super().commit(tokens, logits)
        self._view.extend(tokens)

    def _worth_asking(self, pass_cost: float, token_cost: float) -> tuple[list[int], float]:
        """Choose the guesses for one more pass, and tell how many plain steps that should save."""
        tree = self._tree
        drafted = np.append(0, tree.chosen[: self._draft.size])
        unasked = drafted[tree.guesses[drafted, planner.OPINION] == NOT_ASKED]
        if self._model.reads_states:
            parents = tree.guesses[unasked, planner.PARENT]
            unasked = unasked[
                (unasked == 0) | (tree.guesses[parents, planner.OPINION] != NOT_ASKED)
            ]
        unasked = unasked[: _MAX_ASKED - self._asked.size]
        if not len(unasked):
            return [], 0.0
        worth = tree.doubts[unasked] * (self._record.tokens_per_doubt / self.rate)
        savings = np.cumsum(worth - token_cost) + token_cost - pass_cost
        best = int(savings.argmax())
        return (unasked[: best + 1].tolist(), savings[best]) if savings[best] > 0 else ([], 0.0)

    def _catches_up(self, saving: float, token_cost: float, num_left: int) -> bool:
        """Whether reading all that it lacks should be repaid."""
        rest = min(num_left, max(_USUAL_REST, len(self._text()) - self._answer_start))
        later = _CATCH_UP_SHARE * self._saving * rest
        return (self._view.num_unread - 1) * token_cost <= saving + later

    def _ask(self, exploring: Exploring, guesses: list[int]) -> int:
        """Have the model read these guesses, as far as it has room. Return how many it read."""
        tree, opinions, asked, room = self._tree, self._opinions, self._asked, exploring.limits
        first, rows = int(opinions.size[0]), tree.guesses[:, planner.OPINION]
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
                opinions.parents[row], opinions.nodes[row] = rows[parent], token
            rows[guess] = first + len(taken)
            taken.append(guess)
        if not taken:
            return 0
        new = slice(first, first + len(taken))
        tokens, chances = exploring.evaluate(asked).top(range(first - 1, asked.size), NUM_OPINED)
        is_usable = (tokens < self._model.shared_size) & (chances >= self._p_min)
        opinions.tokens[new], opinions.chances[new] = tokens, chances * is_usable
        opinions.num_weighed[new], opinions.size[0] = 0, new.stop
        self._doubt_asked += float(tree.doubts[taken].sum())
        return len(taken)
