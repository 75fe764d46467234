"""EAGLE-3 and MTP heads, which guess one token in a pass.

They read each token with the main model's state from the token before. After a drafted token there
is no such state yet, so they read their own.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from cache_formats.tables import Tokens
from lookup_cli.base.drafts import ROOT, Draft, HeadInputs, States, StepLogits
from lookup_cli.kv.sequence import MAX_CARRIED, SequenceKV
from lookup_cli.llama.head_context import FusingTap, HeadContext, LayeredContext
from lookup_cli.llama.logits import Floats
from lookup_cli.spec.models.heads.base import HeadRunner, HeadSetup, KeptLogits
from lookup_cli.spec.models.runner import DraftPass, TreePass


class Eagle3Runner(HeadRunner):
    def __init__(self, setup: HeadSetup) -> None:
        context = HeadContext(setup.weights, setup.context_size, setup.num_ids)
        super().__init__(setup, context, FusingTap(context.facts, context.model, context.fuse))

    @contextlib.contextmanager
    def after(self, tokens: Tokens, inputs: HeadInputs) -> Iterator[DraftPass | None]:
        """It leaves out the token that has no state before it."""
        with self._caught_up(tokens[1:], inputs.states, int(tokens[0]), MAX_CARRIED) as kv:
            yield _OneLayer(self, kv, inputs.states) if kv else None


class MtpRunner(HeadRunner):
    def __init__(self, setup: HeadSetup) -> None:
        self._is_layered = setup.weights.facts.is_bounded
        kind = LayeredContext if self._is_layered else HeadContext
        super().__init__(setup, kind(setup.weights, setup.context_size, setup.num_ids))

    @contextlib.contextmanager
    def after(self, tokens: Tokens, inputs: HeadInputs) -> Iterator[DraftPass | None]:
        states = [np.zeros(self.context.width, np.float32), *inputs.states]
        kind, max_carried = (_Layers, 1) if self._is_layered else (_OneLayer, MAX_CARRIED)
        with self._caught_up(tokens, states, None, max_carried) as kv:
            yield kind(self, kv, states) if kv else None


class _OneLayer(TreePass):
    def __init__(self, head: HeadRunner, kv: SequenceKV, states: States) -> None:
        super().__init__(head, kv)
        self._context = head.context
        self._carried = head.tap.inputs_from(states[kv.length - len(kv.pending) : kv.length])
        self._after: list[Floats] = []  # The root's own state, and then each node's.

    def evaluate(self, draft: Draft) -> StepLogits:
        """A node's parent must have been evaluated by an earlier call."""
        parents = draft.parents[max(0, len(self._after) - 1) : draft.size]
        inputs = self._carried + [self._after[parent - ROOT] for parent in parents]
        self._context.inputs[: len(inputs)], self._carried = inputs, []
        logits = super().evaluate(draft)
        self._after += list(self._context.outputs(draft.size + 1 - len(self._after)))
        return logits


class _Layers(TreePass):
    """A node's layer has no keys for the path to it, so each node's pass has that whole path."""

    def __init__(self, head: HeadRunner, kv: SequenceKV, states: States) -> None:
        super().__init__(head, kv)
        self._head, self._kept = head, KeptLogits()
        self._root = [kv.pending[0]], [states[kv.length - 1]]
        # For each node, its path's tokens, and their inputs with its own output.
        self._paths: dict[int, tuple[list[int], list[Floats]]] = {}

    def evaluate(self, draft: Draft) -> StepLogits:
        context, start = self._head.context, self._kv.length - 1
        for node in range(len(self._paths) + ROOT, draft.size):
            tokens, inputs = self._root if node == ROOT else self._paths[draft.parents[node]]
            tokens = tokens if node == ROOT else [*tokens, int(draft.tokens[node])]
            if (size := len(tokens)) <= context.num_layers:
                self._head.kv.make_room(size)
                context.inputs[:size], sequences = inputs, [[self._kv.sequence]] * size
                self._charge(size)
                with self._runner.costs.timing([(size, start)]):
                    logits = context.decode(tokens, range(start, start + size), 1, sequences)
                self._kept.rows[node], inputs = logits[0].copy(), [*inputs, context.outputs(1)[0]]
            self._paths[node] = tokens, inputs
        return self._kept
