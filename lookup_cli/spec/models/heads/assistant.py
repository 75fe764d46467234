"""Gemma 4's assistants, which have no KV cache of their own, and attend to the main model's.

They write nothing to it, and every drafted token takes the position of the last real one. So a
tree's nodes need no branches.
"""

import contextlib
from collections.abc import Iterator

from cache_formats.tables import Tokens
from lookup_cli.base.drafts import ROOT, Draft, HeadInputs, Limits, StepLogits
from lookup_cli.llama.context import Context
from lookup_cli.llama.head_context import HeadContext, Tap
from lookup_cli.llama.logits import Floats, NodeLogits
from lookup_cli.spec.models.heads.base import HeadSetup
from lookup_cli.spec.models.runner import DraftPass, DraftRunner, PassSeconds
from lookup_cli.spec.runner import Runner

_ANY_LENGTH = 1 << 30  # It has no context to overflow.


class AssistantRunner(DraftRunner):
    """Its `kv` is the main model's own."""

    context: HeadContext

    def __init__(self, setup: HeadSetup) -> None:
        self._weights = weights = setup.weights
        self.tap = Tap(weights.facts, weights.model)
        setup.main.attach(self)
        super().__init__(Runner(setup.main, setup.costs), setup.main.context.vocabulary_size)
        self.context_size = _ANY_LENGTH

    def follow(self, context: Context | None) -> None:
        if context:
            self.context = HeadContext(self._weights, context.size, context.num_sequences, context)
        else:
            del self.context

    def measure(self, num_tries: int = 3) -> None:
        """While the main model's cells are all taken, it cannot run at all."""
        for size in [1, min(8, self._room)] * num_tries if self._room else ():
            self.run([0] * size, 0)
            self.runner.costs.curve.catch_up()

    def prices(self, length: int) -> PassSeconds:
        return super().prices(length)._replace(prefill=0.0)

    def forget(self) -> None:
        """It has no KV cache to empty."""

    @contextlib.contextmanager
    def after(self, tokens: Tokens, inputs: HeadInputs) -> Iterator[DraftPass | None]:
        room, length = self._room, inputs.num_skipped + len(tokens)
        if not room or self.kv.context.length_of(inputs.sequence) != length - 1:
            yield None  # Some accepted tokens are about to be fed to the main model again.
        else:
            yield _AssistantPass(self, Limits(room - 1, room - 1, room), tokens, inputs)

    def run(self, tokens: list[int], sequence: int) -> Floats:
        size = len(tokens)
        self.kv.make_room(size)
        position = self.kv.context.length_of(sequence)
        with self.runner.costs.timing([(size, position)]):
            return self.context.decode(tokens, [position] * size, size, [[sequence]] * size)

    @property
    def _room(self) -> int:
        """llama.cpp finds free cells for a pass, though it leaves them free."""
        return min(self.kv.num_spare_cells, self.context.prompt_batch)


class _AssistantPass(DraftPass):
    def __init__(
        self, head: AssistantRunner, limits: Limits, tokens: Tokens, inputs: HeadInputs
    ) -> None:
        super().__init__(head, limits, inputs.num_skipped + len(tokens))
        self._head, self._sequence, self._root = head, inputs.sequence, int(tokens[-1])
        self._states = [inputs.states[len(tokens) - 2]]  # The root's input, and then each output.

    def evaluate(self, draft: Draft) -> StepLogits:
        """A node's parent must have been evaluated by an earlier call."""
        context, first = self._head.context, len(self._states) - 2
        if first == ROOT:
            tokens, inputs = [self._root], self._states[:1]
        else:
            tokens = draft.tokens[first : draft.size].tolist()
            inputs = [self._states[parent + 2] for parent in draft.parents[first : draft.size]]
        context.inputs[: len(inputs)] = inputs
        self._charge(len(tokens))
        logits = self._head.run(tokens, self._sequence)
        self._states += list(context.outputs(len(tokens)))
        return NodeLogits(logits, first)
