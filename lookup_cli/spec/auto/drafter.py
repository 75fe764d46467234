"""The `auto` drafter: one request's context, and the calls into its kernels."""

import math

import numpy as np

from cache_formats.learned import Learned
from cache_formats.tables import Tokens
from lookup_cli.base.drafts import ROOT, Draft, Limits, StepLogits, common_prefix
from lookup_cli.spec.auto import backoff, planner, recycling
from lookup_cli.spec.auto.backoff import RiskBudget
from lookup_cli.spec.auto.draft_probs import new_draft_probs
from lookup_cli.spec.auto.experience import ONE_BREAK, Experience
from lookup_cli.spec.auto.grammar_mask import GrammarMaskBuilder
from lookup_cli.spec.auto.layout import (
    MAX_GUESSES,
    TRAIL_SIZE,
    Floats,
    Stores,
    new_position,
)
from lookup_cli.spec.auto.logs import (
    MAX_TOKEN_BYTES,
    extended,
    new_byte_log,
    new_log,
    truncate,
    with_byte_space,
    with_space,
    with_text,
)
from lookup_cli.spec.auto.network import SHAPE_NAME
from lookup_cli.spec.settings import Speculation
from lookup_cli.spec.sources import DraftSources

LEARNING_RATES = (0.003, 0.1)  # For the network, and for the per-token biases.
# Reading a row of logits takes a pass over the vocabulary, so a very short step recycles only some
# rows. The limit applies to accepted nodes and to rejected nodes separately.
_MIN_ROWS, _ROWS_PER_SECOND = 4, 1000
# A predicted output is stored after this many of the prompt's last tokens, so that its first tokens
# can be drafted too.
_LEAD_IN = 16
_MAX_REPLANS = 6  # Each replan uses the grammar mask that the plan before it added to.


class AutoDrafter:
    def __init__(
        self, speculation: Speculation, sources: DraftSources, experience: Experience | None = None
    ) -> None:
        self._made_from = speculation, sources
        self._experience = experience or Experience(sources)
        self._max_depth = speculation.max_length
        self._min_nodes = speculation.draft_n_min or 0
        self._max_nodes = speculation.max_nodes
        self._max_children = speculation.draft_top_k or MAX_GUESSES
        self.weights = self._experience.weights
        self.rates = LEARNING_RATES
        self.position = new_position()
        self.num_candidates = 0
        # The last draft's expected tokens, in all and for each plain step of its cost.
        self.gain = self.rate = 1.0
        self._num_unlearned = 0
        self._is_steep = self._may_back_off = self._is_backing_off = False
        self._max_rows = _MIN_ROWS
        self._risk_budget = RiskBudget()
        self._cost = np.ones(1)
        self._tree = planner.new_tree(self._max_nodes)
        self._draft_probs = new_draft_probs(0)
        self._mask_builder = GrammarMaskBuilder()
        self._draft = Draft(self._max_nodes)
        self._trail = np.zeros(TRAIL_SIZE, np.int64)

        self._context, self._bytes = new_log(), new_byte_log(self._experience.spelling)
        for reference in sources.references:
            self._context = extended(extended(self._context, reference), ONE_BREAK)
        self._references_end = self._context_start = int(self._context.size[0])
        self._prediction: Tokens | None = None
        self._stored = sources.dynamic, sources.static
        self._answer_start = self._answer_start_byte = 0
        self._make_room(0)
        self._warm_up()

    def sibling(self) -> "AutoDrafter":
        return type(self)(*self._made_from, self._experience)

    def successor(self) -> "AutoDrafter":
        self._experience.reset(self._made_from[1])
        return self.sibling()

    def learned(self) -> Learned:
        return Learned(
            weights={SHAPE_NAME: self.weights.ravel().copy()},
            expected=recycling.written(self._experience.expectations),
        )

    def finish(self) -> None:
        self._catch_up()
        current = self._text()
        if len(current) > self._answer_start:
            self._experience.remember_request(current.copy(), self._answer_start)
            self._answer_start = len(current)

    def expect(self, prediction: Tokens | None) -> None:
        self._prediction = prediction

    def sync(self, tokens: Tokens) -> None:
        self.finish()
        prediction, self._prediction = self._prediction, None
        if prediction is not None or self._context_start > self._references_end:
            truncate(self._context, self._references_end)
            if prediction is not None:
                reference = np.concatenate([tokens[-_LEAD_IN:], prediction, ONE_BREAK])
                self._context = extended(self._context, reference)
            self._context_start = int(self._context.size[0])
        kept = common_prefix(self._text(), tokens)
        truncate(self._context, self._context_start + kept)
        self._context = extended(self._context, tokens[kept:])
        self._bytes = with_text(self._bytes, self._text()[:kept], tokens[kept:])
        self._answer_start, self._answer_start_byte = len(tokens), int(self._bytes.folded.size[0])
        self._trail[:] = 0
        self._make_room(0)

    def _text(self) -> Tokens:
        return self._context.tokens[self._context_start : self._context.size[0]]

    def propose(self, limits: Limits) -> Draft:
        self._update_costs(limits)
        self._mask_builder.clear()
        self._is_backing_off = not limits.rules and self._should_back_off()
        if self._is_backing_off:
            self._draft.size = 0
        else:
            self._catch_up()
            self._plan(limits)
        return self._draft

    def _plan(self, limits: Limits, spent: float = 0.0) -> None:
        """Grow the draft, and again while the constraint changes it.

        `spent` is the time that has gone into this draft already, in plain steps.
        """
        self._grow(limits, spent)
        for _ in range(_MAX_REPLANS if limits.rules else 0):
            if not (limits.rules and self._mask_builder.update(limits.rules, self._draft)):
                break
            self._grow(limits, spent)

    def _grow(self, limits: Limits, spent: float) -> None:
        draft, cost = self._draft, limits.cost + spent if spent else limits.cost
        shape = planner.Shape(
            self._min_nodes,
            min(self._max_nodes, limits.max_nodes),
            min(self._max_depth, limits.max_depth),
            limits.max_branches,
            self._max_children,
            limits.refeed_cost,
            limits.max_undone,
            self._risk_budget.balance if self._is_steep else math.inf,
            self._risk_budget.min_break_even,
        )
        draft.size, self.gain = planner.plan(
            self._stores,
            self.weights,
            self.position,
            self._tree,
            self._trail,
            shape,
            cost,
            self._draft_probs,
            self._mask_builder.mask,
        )
        self.rate = self.gain / cost[draft.size]
        self._write_draft()

    def _write_draft(self) -> None:
        draft = self._draft
        columns = draft.tokens, draft.parents, draft.source, draft.probs
        planner.write_draft(self._tree, draft.size, *columns)

    def commit(self, tokens: Tokens, logits: StepLogits | None) -> None:
        self._make_room(len(tokens))
        context = self._context
        end = int(context.size[0]) + self._num_unlearned
        context.tokens[end : end + len(tokens)] = tokens
        self._num_unlearned += len(tokens)
        if self._draft.size:
            self._risk_budget.record(
                len(tokens), float(self._cost[self._draft.size] / self._cost[0])
            )
        elif self._may_back_off:
            return
        self._catch_up()
        if logits is not None:
            self._recycle(
                context.tokens[end - recycling.KEY_TOKENS : end].tolist(), tokens.tolist(), logits
            )

    def _catch_up(self) -> None:
        """Learn from the committed tokens that are still pending after the context's end."""
        context = self._context
        size = self._num_unlearned
        self._num_unlearned = 0
        if size:
            self.learn(context.tokens[context.size[0] : context.size[0] + size].copy())

    def _update_costs(self, limits: Limits) -> None:
        if limits.cost is not self._cost:
            self._cost, self._is_steep = limits.cost, backoff.is_steep(limits)
            self._max_rows = max(_MIN_ROWS, int(_ROWS_PER_SECOND * limits.plain_seconds))
            self._may_back_off = self._is_steep and limits.plain_seconds < backoff.SLOW_STEP_SECONDS

    def _should_back_off(self) -> bool:
        return (
            self._may_back_off
            and self._num_unlearned < backoff.MAX_BACKOFF
            and not backoff.should_resume(
                self._stores.logs,
                self._stores.stored,
                self._trail,
                self._num_unlearned,
                self._risk_budget.min_match,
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
        nodes = rejected[: self._max_rows] + accepted[-self._max_rows :]
        keys = np.array([endings[node] for node in nodes], np.int32)
        self.remember(keys, *logits.top(nodes, recycling.NUM_EXPECTED))

    def remember(self, keys: Tokens, expected: Tokens, probs: Floats) -> None:
        recycling.remember(self._experience.expectations, keys, expected, probs)

    def _make_room(self, num_tokens: int) -> None:
        """Grow the context log, with room for a draft's path, which is written after its end."""
        needed = self._num_unlearned + num_tokens + self._max_nodes + 1
        self._context = with_space(self._context, needed)
        self._bytes = with_byte_space(self._bytes, needed * MAX_TOKEN_BYTES)

    @property
    def _stores(self) -> Stores:
        """Rebuilt on each use: a log is reallocated as it grows, which other requests can cause."""
        shared = self._experience
        logs = (self._context, *shared.logs)
        starts = self._context_start, shared.history_start
        by_bytes = self._bytes, self._answer_start_byte
        return Stores(logs, self._stored, shared.expectations, *starts, shared.frequent, *by_bytes)

    def _warm_up(self) -> None:
        """Run every kernel on empty input, so that no kernel loads or compiles in mid-answer."""
        stores, nothing = self._stores, np.empty((0, 0), np.int32)
        shape = planner.Shape(0, 0, 0, 1, 1, 0.0, 0, 0.0, 0.0)
        planner.plan(
            stores,
            self.weights,
            self.position,
            self._tree,
            self._trail,
            shape,
            self._cost,
            self._draft_probs,
            self._mask_builder.mask,
        )
        self._write_draft()
        AutoDrafter.learn(self, nothing.ravel())
        backoff.should_resume(stores.logs, stores.stored, self._trail, 0, 1)
        recycling.remember(stores.expectations, nothing, nothing, nothing.astype(np.float32))
