"""Gemma 4's assistants, which have no KV cache of their own, and attend to the main model's.

They write nothing to it, and every drafted token takes the position of the last real one. So a
tree's nodes need no branches.
"""

import contextlib
import time
from collections.abc import Iterator

from cache_formats.tables import Tokens
from lookup_cli.base.drafts import ROOT, Draft, Limits, StepLogits
from lookup_cli.engine.scheduler import Scheduler
from lookup_cli.llama.heads.context import HeadContext, HeadWeights, Tap
from lookup_cli.llama.logits import Floats, NodeLogits
from lookup_cli.spec.costs.curve import linear_cost
from lookup_cli.spec.models.heads.base import Setting
from lookup_cli.spec.models.runner import DraftRunner, Exploring
from lookup_cli.spec.runner import Runner
from lookup_cli.spec.sources import Asking

_ANY_LENGTH = 1 << 30  # It has no context to overflow.


class _Attached:
    """The head's context on the main model's KV cache. Making one empties that cache."""

    def __init__(self, weights: HeadWeights, scheduler: Scheduler) -> None:
        self._weights = weights
        self.context: HeadContext | None = None
        scheduler.preempt_all()
        scheduler.runner.slots.clear()
        self.follow(scheduler.runner)
        scheduler.followers.add(self)

    def follow(self, runner: Runner | None) -> None:
        self.context = None
        if runner:
            main = runner.context
            self.context = HeadContext(self._weights, main.size, main.num_sequences, main)


class AssistantRunner(DraftRunner):
    def __init__(self, setting: Setting) -> None:
        weights, self._scheduler = setting.weights, setting.scheduler
        self._attached = _Attached(weights, self._scheduler)
        self.tap = Tap(weights.facts, weights.model)
        max_batch = min(weights.engine.batch_size, weights.engine.ubatch_size)
        super().__init__(weights.model, _ANY_LENGTH, max_batch, setting.main_size)

    @contextlib.contextmanager
    def after(self, tokens: Tokens, asking: Asking) -> Iterator[Exploring | None]:
        main = self._scheduler.runner
        # llama.cpp finds free cells for a pass, though it leaves them free.
        room = min(main.slots.num_spare_cells, self.context.prompt_batch)
        if (
            not room
            or main.context.length_of(asking.sequence) != asking.num_skipped + len(tokens) - 1
        ):
            yield None  # Some accepted tokens are about to be fed to the main model again.
        else:
            limits = Limits(room - 1, room - 1, room, linear_cost(0))
            yield from _Assisting(self, limits, tokens, asking).lent()

    @property
    def context(self) -> HeadContext:
        assert self._attached.context, "the main model has a KV cache"
        return self._attached.context

    def run(self, tokens: list[int], sequence: int) -> Floats:
        main, size = self._scheduler.runner, len(tokens)
        main.slots.make_room(size)
        position = main.context.length_of(sequence)
        return self.context.decode(tokens, [position] * size, size, [[sequence]] * size)

    def _time_pass(self, size: int, num_outputs: int) -> float:
        """It needs no prefill. While the main model's cells are all taken, it cannot run at all."""
        fitting = min(size, self.context.prompt_batch, self._scheduler.runner.slots.num_spare_cells)
        if not (num_outputs and fitting):
            return float(num_outputs)
        started = time.perf_counter()
        self.run([0] * fitting, 0)
        return (time.perf_counter() - started) * size / fitting


class _Assisting(Exploring):
    def __init__(
        self, head: AssistantRunner, limits: Limits, tokens: Tokens, asking: Asking
    ) -> None:
        super().__init__(head.costs, limits, asking.num_skipped + len(tokens))
        self._head, self._sequence, self._root = head, asking.sequence, int(tokens[-1])
        self._length = asking.num_skipped + len(tokens)
        self._states = [asking.states[len(tokens) - 2]]  # The root's input, and then each output.

    def evaluate(self, draft: Draft) -> StepLogits:
        """A node's parent must have been evaluated by an earlier call."""
        context, first = self._head.context, len(self._states) - 2
        if first == ROOT:
            tokens, inputs = [self._root], self._states[:1]
        else:
            tokens = draft.tokens[first : draft.size].tolist()
            inputs = [self._states[parent + 2] for parent in draft.parents[first : draft.size]]
        context.inputs[: len(inputs)] = inputs
        with self._timed_pass(len(tokens)):
            logits = self._head.run(tokens, self._sequence)
        if curve := self._costs.pricing.curve:
            curve.observe(len(tokens), self._length, self._pass_seconds[-1])
        self._states += list(context.outputs(len(tokens)))
        return NodeLogits(logits, first)
