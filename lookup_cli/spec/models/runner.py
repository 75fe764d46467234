"""A draft model, as its drafters use it. Its costs are timed when it loads, and never stored."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cache_formats.tables import Tokens
from lookup_cli.base.drafts import Draft, HeadInputs, Limits, StepLogits, cost_per_node
from lookup_cli.kv.sequence import MAX_CARRIED, BatchPart, SequenceKV
from lookup_cli.kv.slot import Reader, Variant
from lookup_cli.llama.head_context import Tap
from lookup_cli.spec.models.splitter import Translation
from lookup_cli.spec.runner import Runner

_MAX_PREFILL = 512  # Tokens in one step.


# A model that seems dear is not asked, so its own passes would never correct a cost from a busy
# spell. It is therefore timed again after so many steps without a pass.
_IDLE_STEPS = 64
_TIMED_CHUNK = 24


class PassSeconds(NamedTuple):
    first: float  # A pass with one token.
    extra: float  # Each further token in that pass.
    prefill: float  # Each token of a prefill.


class DraftRunner:
    """It holds no slot between proposals, so all requests can share its one KV cache."""

    tap: Tap | None = None  # A head's, for which the main model must keep hidden states.
    # The most places that one pass guesses, for a block head. Other heads evaluate a node only in
    # a later pass than its parent.
    max_block = 0

    def __init__(
        self, runner: Runner, main_size: int, translation: Translation | None = None
    ) -> None:
        self.runner, self.kv, self.translation = runner, runner.kv, translation
        self.context_size, self.vocabulary_size = self.kv.size, self.kv.context.vocabulary_size
        # Ids below this are in the main model too. The rest is padding.
        self.shared_size = main_size if translation else min(self.vocabulary_size, main_size)
        self.reader = Reader()  # Whose the next proposal is. It reuses only what that one may.
        self._num_idle = 0

    def measure(self, num_tries: int = 3) -> None:
        """Time a few passes. The very first ones page the weights in."""
        largest = min(8, self.max_block or 8, self.kv.context.prompt_batch)
        for _ in self.runner.time_steps([1, largest] * num_tries, _TIMED_CHUNK):
            self.runner.costs.curve.catch_up()

    def seconds(self, length: int) -> PassSeconds:
        """Return its prices after `length` tokens, for a step that considers asking it."""
        self._num_idle += 1
        if self._num_idle % _IDLE_STEPS == 0:
            self.measure(1)
        return self.prices(length)

    def prices(self, length: int) -> PassSeconds:
        curve = self.runner.costs.curve
        seconds = curve.seconds(length, 9) * curve.slowdown
        return PassSeconds(float(seconds[0]), cost_per_node(seconds), curve.prefill_seconds(0, 1))

    def forget(self) -> None:
        """Empty its KV cache, so that a timed run has to prefill its prompt."""
        self.kv.clear()

    @contextlib.contextmanager
    def after(self, tokens: Tokens, inputs: HeadInputs) -> Iterator["DraftPass | None"]:
        """Prefill `tokens`. A long text takes several calls, and all but the last give None."""
        with self._prefilled(tokens) as kv:
            yield TreePass(self, kv) if kv else None

    @contextlib.contextmanager
    def _prefilled(
        self,
        tokens: Tokens,
        before_chunk: Callable[[BatchPart], None] = lambda _: None,
        variant: Variant = None,
        max_carried: int = MAX_CARRIED,
    ) -> Iterator[SequenceKV | None]:
        """Prefill this step's share, for which all other requests wait. None if more is left."""
        kv, left = (
            self.kv.acquire(tokens, self.reader, variant, max_carried=max_carried),
            _MAX_PREFILL,
        )
        try:
            while kv.is_restoring:  # Only a draft model with checkpoints restores, and from memory.
                kv.restore()
            while kv.is_prefilling and left > 0:
                before_chunk(chunk := kv.next_chunk(min(left, self.kv.context.prompt_batch)))
                self.runner.run([chunk])
                kv.note_prefilled(chunk)
                left -= len(chunk.tokens)
            yield None if kv.is_prefilling else kv
            # A head evaluates accepted tokens again, with the main model's own states.
            kv.keep_guesses(keeps_nodes=not self.tap)
        finally:
            self.kv.release(kv)


class DraftPass:
    """One proposal's passes: the draft model, prefilled with a text, evaluates nodes after it."""

    def __init__(self, model: DraftRunner, limits: Limits, length: int) -> None:
        self.limits, self._prices, model._num_idle = limits, model.prices(length), 0
        self.seconds = 0.0  # What its passes so far should have taken, by the prices.

    def evaluate(self, draft: Draft) -> StepLogits:
        """Run the model on the nodes that were added since the last call, and first on the root."""
        raise NotImplementedError

    def _charge(self, size: int) -> None:
        self.seconds += self._prices.first + self._prices.extra * (size - 1)


class TreePass(DraftPass):
    """Each pass adds nodes to the KV cache, where their children attend to them."""

    def __init__(self, model: DraftRunner, kv: SequenceKV) -> None:
        limits = kv.limits(model.kv.share(), model.kv.context.max_batch, model.kv.size)
        super().__init__(model, limits, kv.length)
        self._runner, self._kv = model.runner, kv

    def evaluate(self, draft: Draft) -> StepLogits:
        part = self._kv.stage(draft, will_grow=True)
        self._charge(part.num_outputs)
        return self._runner.run([part])[0]
