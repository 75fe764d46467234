"""The `auto` drafter: its logs and weights, and the calls into its kernels."""

import math
from importlib import resources

import numpy as np

from cache_formats.learned import MAX_HISTORY_TOKENS, History
from cache_formats.tables import BREAK, NO_TOKENS, Tokens
from lookup_cli.drafting.auto import napping, planner, recycling
from lookup_cli.drafting.auto.layout import (
    ANSWER_LOG,
    CONTEXT_LOG,
    MAX_CANDIDATES,
    PROMPT_LOG,
    TRAIL_SIZE,
    WIDTH,
    Floats,
    Stores,
    new_position,
)
from lookup_cli.drafting.auto.network import NUM_ROWS, SHAPE_NAME, TRAINED_ROWS
from lookup_cli.drafting.auto.stakes import Stakes
from lookup_cli.drafting.auto.token_log import START, Log, extended, new_log, truncate, with_space
from lookup_cli.drafting.interfaces import ROOT, Draft, Limits, StepLogits, common_prefix
from lookup_cli.drafting.knowledge import Knowledge
from lookup_cli.drafting.settings import Speculation

LEARNING_RATES = (0.003, 0.1)  # Of the network, and of the tokens' biases.
_LEAD_IN = 8  # An answer is kept with the end of its prompt, so that its start can be guessed.
# Of accepted tokens, and again of rejected ones. Each takes a pass over the vocabulary.
_MAX_RECYCLED_ROWS = 4
_MAX_WEIGHT = 1e3
_BREAK = np.array([BREAK], np.int32)


class AutoDrafter:
    def __init__(self, speculation: Speculation, knowledge: Knowledge) -> None:
        self._max_depth = speculation.max_length
        self._min_nodes = speculation.draft_n_min or 0
        self._max_nodes = speculation.max_nodes
        self._max_children = speculation.draft_top_k or MAX_CANDIDATES
        self.weights = _initial_weights(knowledge)
        self.rates = LEARNING_RATES
        self.position = new_position()
        self.num_candidates = 0
        self.rate = 1.0  # The last draft's expected tokens per plain step.
        self._num_unlearned = 0
        self._is_steep = self._may_nap = False
        self._is_first_step = True  # It runs every kernel, so that none compiles in mid-answer.
        self._stakes = Stakes()
        self._cost = np.ones(1)
        self._tree = planner.new_tree(self._max_nodes)
        self._draft = Draft(self._max_nodes)
        self._trail = np.zeros(TRAIL_SIZE, np.int64)

        context = new_log()
        for reference in knowledge.references:
            context = extended(extended(context, reference), _BREAK)
        self._stores = Stores(
            (context, new_log(), new_log()),
            (knowledge.dynamic, knowledge.static),
            recycling.new_expectations(),
            int(context.size[0]),
        )
        self._remember(knowledge.learned.history)
        self._last_request = NO_TOKENS
        self._answer_start = 0
        self._make_room(0)

    def learned_weights(self) -> dict[str, Floats]:
        self._catch_up()
        return {SHAPE_NAME: self.weights.ravel().copy()}

    def sync(self, tokens: Tokens) -> None:
        self._catch_up()
        context, start = self._stores.logs[CONTEXT_LOG], self._stores.context_start
        current = context.tokens[start : context.size[0]]
        if len(current) > self._answer_start:
            known = min(common_prefix(current, self._last_request), self._answer_start)
            lengths = [[self._answer_start - known, len(current) - self._answer_start]]
            self._last_request = current.copy()
            self._remember(History(self._last_request[known:], np.array(lengths, np.int32)))
        kept = common_prefix(current, tokens)
        truncate(context, start + kept)
        self._set_log(CONTEXT_LOG, extended(context, tokens[kept:]))
        self._answer_start = len(tokens)
        self._trail[:] = 0
        self._make_room(0)

    def propose(self, limits: Limits) -> Draft:
        draft = self._draft
        self._note_prices(limits)
        if self._naps() and not self._is_first_step:
            draft.size, self.rate = 0, 1.0
            return draft
        self._catch_up()
        shape = planner.Shape(
            self._min_nodes,
            min(self._max_nodes, limits.max_nodes),
            min(self._max_depth, limits.max_depth),
            limits.max_branches,
            self._max_children,
            limits.refeed_cost,
            limits.rewinds,
            self._stakes.winnings if self._is_steep else math.inf,
            self._stakes.min_safety,
        )
        draft.size, self.rate = planner.plan(
            self._stores, self.weights, self.position, self._tree, self._trail, shape, limits.cost
        )
        planner.write_draft(self._tree, draft.size, draft.tokens, draft.parents, draft.source)
        return draft

    def commit(self, tokens: Tokens, logits: StepLogits | None) -> None:
        self._make_room(len(tokens))
        context = self._stores.logs[CONTEXT_LOG]
        end = int(context.size[0]) + self._num_unlearned
        context.tokens[end : end + len(tokens)] = tokens
        self._num_unlearned += len(tokens)
        if self._draft.size:
            self._stakes.settle(len(tokens), float(self._cost[self._draft.size] / self._cost[0]))
        elif self._may_nap and not self._is_first_step:
            return
        self._is_first_step = False
        self._catch_up()
        if logits is not None:
            self._recycle(
                context.tokens[end - recycling.KEY_TOKENS : end].tolist(), tokens.tolist(), logits
            )

    def _catch_up(self) -> None:
        """Learn from the real tokens that wait after the context's end."""
        context = self._stores.logs[CONTEXT_LOG]
        size = self._num_unlearned
        self._num_unlearned = 0
        if size:
            self.learn(context.tokens[context.size[0] : context.size[0] + size].copy())

    def _note_prices(self, limits: Limits) -> None:
        if limits.cost is not self._cost:
            self._cost, self._is_steep = limits.cost, napping.is_steep(limits)
            self._may_nap = self._is_steep and limits.plain_seconds < napping.SLOW_STEP_SECONDS

    def _naps(self) -> bool:
        return (
            self._may_nap
            and self._num_unlearned < napping.MAX_NAP
            and not napping.glance(
                self._stores.logs,
                self._stores.stored,
                self._trail,
                self._num_unlearned,
                self._stakes.min_match,
            )
        )

    def learn(self, tokens: Tokens) -> None:
        self.num_candidates = planner.learn(
            self._stores, self.weights, self.position, self._trail, tokens, self.rates
        )

    def _recycle(self, ending: list[int], tokens: list[int], logits: StepLogits) -> None:
        """Keep the logits after the last accepted nodes, and after the first rejected ones."""
        draft, endings, accepted, rejected = self._draft, {ROOT: ending}, [ROOT], []
        for (parent, token), node in draft.edges().items():
            endings[node] = [*endings[parent][1:], token]
            depth = len(accepted) - 1
            if parent == accepted[-1] and depth < len(tokens) and token == tokens[depth]:
                accepted.append(node)
            else:
                rejected.append(node)
        nodes = rejected[:_MAX_RECYCLED_ROWS] + accepted[-_MAX_RECYCLED_ROWS:]
        keys = np.array([endings[node] for node in nodes], np.int32)
        expected, chances = logits.top(nodes, recycling.NUM_EXPECTED)
        recycling.remember(self._stores.expectations, keys, expected, chances)

    def _remember(self, history: History) -> None:
        prompts, answers, start = [], [], 0
        for num_prompt, num_answer in history.lengths.tolist():
            middle = start + num_prompt
            prompts += [history.tokens[start:middle], _BREAK]
            answers += [history.tokens[max(start, middle - _LEAD_IN) : middle + num_answer], _BREAK]
            start = middle + num_answer
        for index, parts in ((PROMPT_LOG, prompts), (ANSWER_LOG, answers)):
            if parts:
                log = extended(self._stores.logs[index], np.concatenate(parts))
                if log.size[0] > START + 2 * MAX_HISTORY_TOKENS:
                    log = extended(
                        new_log(), log.tokens[log.size[0] - MAX_HISTORY_TOKENS : log.size[0]]
                    )
                self._set_log(index, log)

    def _make_room(self, num_tokens: int) -> None:
        """A draft's path is written after the context, so that needs room too."""
        context = self._stores.logs[CONTEXT_LOG]
        larger = with_space(context, self._num_unlearned + num_tokens + self._max_nodes + 1)
        if larger is not context:
            self._set_log(CONTEXT_LOG, larger)

    def _set_log(self, index: int, log: Log) -> None:
        logs = self._stores.logs
        self._stores = self._stores._replace(logs=(*logs[:index], log, *logs[index + 1 :]))


def _initial_weights(knowledge: Knowledge) -> Floats:
    """Take the dynamic cache's weights if they fit, and else the shipped ones."""
    weights = np.zeros((NUM_ROWS, WIDTH), np.float32)
    stored = knowledge.learned.weights.get(SHAPE_NAME)
    if stored is not None and stored.size == weights.size and np.abs(stored).max() < _MAX_WEIGHT:
        weights[:] = stored.reshape(weights.shape)
    else:
        with resources.files(__package__).joinpath("weights.npy").open("rb") as file:
            weights[:TRAINED_ROWS] = np.load(file)
    return weights
