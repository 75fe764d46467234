"""An EAGLE-3 or MTP head, as its drafters use it.

It reads each token with the main model's state from the token before. After a drafted token there
is no such state yet, so it reads its own.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from cache_formats.tables import Tokens
from lookup_cli.drafting.interfaces import ROOT, Draft, States
from lookup_cli.engine.draft_costs import DraftCosts
from lookup_cli.engine.draft_runner import DraftModelRunner, Exploring
from lookup_cli.engine.runner import Runner
from lookup_cli.engine.sequence_kv import SequenceKV
from lookup_cli.llama.head_context import HeadContext
from lookup_cli.llama.logits import NodeLogits
from lookup_cli.llama.native_context import MTP


class HeadRunner(DraftModelRunner):
    reads_states = True

    @contextlib.contextmanager
    def after(self, tokens: Tokens, states: States) -> Iterator[Exploring | None]:
        runner, context, first_token = self._runner, self.tap, int(tokens[0])
        assert context, "a head runs in a HeadContext"
        if context.facts.kind == MTP:
            states = [np.zeros(context.width, np.float32), *states]
        else:  # EAGLE-3 leaves out the token that has no state before it.
            tokens = tokens[1:]
        runner.slots.capacity = self._num_users()
        kv = SequenceKV(runner.slots, tokens, kind=first_token, salt=self._salt)
        try:
            for chunk in self._prefill_chunks(kv):
                inputs = context.inputs_from(states[chunk.length : chunk.num_held])
                context.inputs[: len(inputs)] = inputs
                runner.run([chunk], self.costs.pricing.curve)
            if kv.is_prefilling:
                yield None
            else:
                yield from self._explore(_HeadExploring(runner, kv, self.costs, context, states))
        finally:
            kv.close()


class _HeadExploring(Exploring):
    def __init__(
        self,
        runner: Runner,
        kv: SequenceKV,
        costs: DraftCosts,
        context: HeadContext,
        states: States,
    ) -> None:
        super().__init__(runner, kv, costs)
        self._context = context
        self._carried = context.inputs_from(states[kv.length - len(kv.pending) : kv.length])
        self._after: list[np.ndarray] = []  # The root's own state, and then each node's.

    def evaluate(self, draft: Draft) -> NodeLogits:
        """A node's parent must have been evaluated by an earlier call."""
        parents = draft.parents[max(0, len(self._after) - 1) : draft.size]
        inputs = self._carried + [self._after[parent - ROOT] for parent in parents]
        self._context.inputs[: len(inputs)], self._carried = inputs, []
        logits = super().evaluate(draft)
        self._after += list(self._context.outputs(draft.size + 1 - len(self._after)))
        return logits

    def keep_trunk(self) -> None:
        """Keep nothing: accepted tokens are evaluated again, with the main model's states."""
        if self._after:
            self._kv.keep([], [])
