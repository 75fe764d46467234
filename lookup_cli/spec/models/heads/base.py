"""What the runners of heads share."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from cache_formats.tables import Tokens
from lookup_cli.base.drafts import States
from lookup_cli.engine.scheduler import Scheduler
from lookup_cli.kv.sequence import BatchPart, SequenceKV
from lookup_cli.llama.heads.context import HeadContext, HeadWeights, Tap
from lookup_cli.llama.logits import Floats, NodeLogits
from lookup_cli.spec.models.runner import DraftModelRunner
from lookup_cli.spec.runner import Runner


class Setting(NamedTuple):
    """All that a runner is made from."""

    weights: HeadWeights
    scheduler: Scheduler  # The main model's.
    main_size: int  # Of the main model's vocabulary.
    context_size: int
    num_ids: int


class HeadRunner(DraftModelRunner):
    """A head with a KV cache of its own, which catches up from the main model's states."""

    tap: Tap

    def __init__(self, setting: Setting, context: HeadContext, tap: Tap | None = None) -> None:
        self.context, self.tap = context, tap or Tap(context.facts, context.model)
        super().__init__(Runner(context), setting.main_size, lambda: setting.scheduler.most_at_once)

    def _caught_up(
        self, tokens: Tokens, states: States, kind: object, max_carried: int
    ) -> AbstractContextManager[SequenceKV | None]:
        """`states` has the input for each of `tokens`, but perhaps for the last."""

        def give_states(chunk: BatchPart) -> None:
            inputs = self.tap.inputs_from(states[chunk.length : chunk.num_held])
            self.context.inputs[: len(inputs)] = inputs

        return self._prefilled(tokens, give_states, kind=kind, max_carried=max_carried)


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
