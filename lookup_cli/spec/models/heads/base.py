"""What the runners of heads share."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from cache_formats.tables import Tokens
from lookup_cli.base.drafts import States
from lookup_cli.kv.manager import KVManager
from lookup_cli.kv.sequence import BatchPart, SequenceKV
from lookup_cli.kv.slot import Variant
from lookup_cli.llama.head_context import HeadContext, HeadWeights, Tap
from lookup_cli.llama.logits import Floats, NodeLogits
from lookup_cli.spec.costs.model import CostModel
from lookup_cli.spec.models.runner import DraftRunner
from lookup_cli.spec.runner import Runner


class HeadSetup(NamedTuple):
    """All that a runner is made from."""

    weights: HeadWeights
    main: KVManager
    costs: CostModel
    context_size: int
    num_ids: int


class HeadRunner(DraftRunner):
    """A head with a KV cache of its own, which catches up from the main model's states."""

    tap: Tap

    def __init__(self, setup: HeadSetup, context: HeadContext, tap: Tap | None = None) -> None:
        self.context, self.tap = context, tap or Tap(context.facts, context.model)
        prefill_seconds = setup.costs.curve.prefill_seconds
        kv = KVManager(
            context.model, setup.weights.engine, prefill_seconds, main=setup.main, head=context
        )
        super().__init__(Runner(kv, setup.costs), setup.main.context.vocabulary_size)

    def _caught_up(
        self, tokens: Tokens, states: States, variant: Variant, max_carried: int
    ) -> AbstractContextManager[SequenceKV | None]:
        """`states` has the input for each of `tokens`, but perhaps for the last."""

        def give_states(chunk: BatchPart) -> None:
            inputs = self.tap.inputs_from(states[chunk.length : chunk.num_held])
            self.context.inputs[: len(inputs)] = inputs

        return self._prefilled(tokens, give_states, variant, max_carried)


class KeptLogits:
    """Logits by node, from several passes. A node without any has no guesses."""

    def __init__(self) -> None:
        self.rows: dict[int, Floats] = {}

    def logits(self, node: int) -> Floats:
        return self.rows[node]

    def top(self, nodes: Sequence[int], count: int) -> tuple[Tokens, Floats]:
        tokens, probs = np.zeros((len(nodes), count), np.int32), np.zeros((len(nodes), count), "f4")
        for at, node in enumerate(nodes):
            if node in self.rows:
                tokens[at], probs[at] = NodeLogits(self.rows[node][None], 0).top([0], count)
        return tokens, probs
