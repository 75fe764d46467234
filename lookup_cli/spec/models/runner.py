"""A draft model, as its drafters use it.

A draft model that seems dear is not asked, so its own passes would never correct a cost from a busy
spell. While it is idle, it is therefore timed again now and then.
"""

import contextlib
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Self

from cache_formats.tables import Tokens
from lookup_cli.base.drafts import ROOT, Draft, Limits, StepLogits
from lookup_cli.engine.translator import Translator
from lookup_cli.kv.sequence import MAX_CARRIED, BatchPart, SequenceKV
from lookup_cli.kv.slot import Reader
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.heads.context import Tap
from lookup_cli.spec.costs import measuring
from lookup_cli.spec.runner import Pricing, Runner, Share
from lookup_cli.spec.sources import Asking, PassSeconds

_NUM_TIMED = 15
_ALONE = Share(0, 0, 0)
# An idle model is timed again after the first of these seconds of decoding. While its timings agree
# within this factor, the wait doubles up to the second.
_MIN_IDLE, _MAX_IDLE, _AGREEMENT = 1.0, 16.0, 1.3
_LONGEST_STEP = 0.25  # Of a pause between answers, only so many seconds count.


class DraftCosts:
    def __init__(
        self, time_pass: measuring.TimePass, model: GgufModel, max_batch: int, largest: int
    ) -> None:
        """`largest` is the most tokens with logits that one pass takes."""
        self._time_pass, self._model, self._sizes = time_pass, model, (max_batch, largest)
        self.pricing = Pricing(None, max_batch)
        self._wait = self._idle_seconds = self._last_step = 0.0
        self._overheads = deque([0.0] * _NUM_TIMED, _NUM_TIMED)

    def measure(self) -> None:
        """Start again from a few timed passes. The very first ones page the weights in."""
        max_batch, largest = self._sizes
        num_tries, before = (1, self.seconds(0)[0]) if self.pricing.curve else (3, 0.0)
        curve = measuring.quick_curve(self._time_pass, self._model, largest, num_tries)
        self.pricing, self._idle_seconds = Pricing(curve, max_batch), 0.0
        self._overheads.extend([0.0] * _NUM_TIMED)
        agrees = 1 / _AGREEMENT < before / self.seconds(0)[0] < _AGREEMENT
        self._wait = min(2 * self._wait, _MAX_IDLE) if agrees else _MIN_IDLE

    def seconds(self, length: int) -> PassSeconds:
        curve = self.pricing.curve
        _, token_cost, plain = self.pricing.prices(length, 1, _ALONE)
        prefill = curve.prefill_seconds(0, 1) if curve else 0.0
        return PassSeconds(plain + statistics.median(self._overheads), token_cost * plain, prefill)

    def refresh(self) -> None:
        """Note a step that considers the model, and time the model if it has long been idle."""
        now = time.perf_counter()
        self._idle_seconds += min(now - self._last_step, _LONGEST_STEP)
        self._last_step = now
        if self.pricing.curve and self._idle_seconds > self._wait:
            self.measure()

    def note(self, overhead: float) -> None:
        """Record the time spent around a pass, which matters beside a small head's own time."""
        self._overheads.append(overhead)
        self._idle_seconds = 0.0


_MAX_PREFILL = 512  # Tokens in one step.


class DraftRunner:
    """What draft models and heads have in common. It is a `DraftModel` to the drafters."""

    tap: Tap | None = None  # A head's, for which the main model must keep hidden states.
    translator: Translator | None = None
    max_block = 0

    def __init__(self, model: GgufModel, context_size: int, max_batch: int, main_size: int) -> None:
        self.costs = DraftCosts(self._time_pass, model, max_batch, self.max_block or max_batch)
        self.reads_states = self.tap is not None
        self.translation = self.translator.translation if self.translator else None
        self.context_size, self.vocabulary_size = context_size, model.vocabulary_size
        self.shared_size = main_size if self.translator else min(self.vocabulary_size, main_size)
        self._reader = Reader()

    def read_as(self, reader: Reader) -> None:
        """The next proposal is for this reader, and reuses only what it may of others' texts."""
        self._reader = reader

    def seconds(self, length: int) -> PassSeconds:
        self.costs.refresh()
        return self.costs.seconds(length)

    def forget(self) -> None:
        """Empty any KV cache of its own, so that a timed run has to prefill its prompt."""

    def after(self, tokens: Tokens, asking: Asking) -> AbstractContextManager["Exploring | None"]:
        raise NotImplementedError

    def _time_pass(self, size: int, num_outputs: int) -> float:
        raise NotImplementedError


class DraftModelRunner(DraftRunner):
    """It holds no slot between proposals, so all requests can share its one KV cache."""

    def __init__(
        self,
        runner: Runner,
        main_size: int,
        num_users: Callable[[], int],
        translator: Translator | None = None,
    ) -> None:
        self.runner, self._num_users, self.translator = runner, num_users, translator
        context = runner.context
        super().__init__(context.model, context.size, context.max_batch, main_size)

    def forget(self) -> None:
        self.runner.slots.clear()

    @contextlib.contextmanager
    def after(self, tokens: Tokens, asking: Asking) -> Iterator["Exploring | None"]:
        with self._prefilled(tokens) as kv:
            yield from TreeExploring(self.runner, kv, self.costs).lent() if kv else [None]

    @contextlib.contextmanager
    def _prefilled(
        self,
        tokens: Tokens,
        before_chunk: Callable[[BatchPart], None] = lambda _: None,
        *,
        kind: object = None,
        max_carried: int = MAX_CARRIED,
    ) -> Iterator[SequenceKV | None]:
        """Prefill this step's share, for which all other requests wait. None if more is left."""
        runner, left = self.runner, _MAX_PREFILL
        runner.slots.capacity = self._num_users()
        kv = SequenceKV(runner.slots, tokens, max_carried, kind=kind, reader=self._reader)
        try:
            while kv.is_restoring:  # Only a recurrent draft model restores, and only from memory.
                kv.restore()
            while kv.is_prefilling and left > 0:
                before_chunk(chunk := kv.next_chunk(min(left, runner.context.prompt_batch)))
                runner.run([chunk], self.costs.pricing.curve)
                kv.note_prefilled(chunk)
                left -= len(chunk.tokens)
            yield None if kv.is_prefilling else kv
        finally:
            kv.close()

    def _time_pass(self, size: int, num_outputs: int) -> float:
        """The cached texts stay, if there is room."""
        context, slots = self.runner.context, self.runner.slots
        fitting, sequence = min(size, context.prompt_batch), slots.take_id()
        try:
            slots.make_room(fitting)
            started, places = time.perf_counter(), range(fitting)
            context.decode(places, places, min(num_outputs, fitting), [[sequence]] * fitting)
            return (time.perf_counter() - started) * size / fitting
        finally:
            slots.return_id(sequence)


class Exploring:
    """One proposal's passes, and their time."""

    def __init__(self, costs: DraftCosts, limits: Limits, length: int) -> None:
        self._costs, self.limits, self._prices = costs, limits, costs.seconds(length)
        self.seconds, self._pass_seconds = 0.0, list[float]()

    def evaluate(self, draft: Draft) -> StepLogits:
        raise NotImplementedError

    def lent(self) -> Iterator[Self]:
        """Yield it to the drafter, and then note the time that was spent around its passes."""
        started = time.perf_counter()
        yield self
        if passes := self._pass_seconds:
            self._finish()
            self._costs.note((time.perf_counter() - started - sum(passes)) / len(passes))

    def _finish(self) -> None:
        """Keep what the next proposal can use."""

    @contextlib.contextmanager
    def _timed_pass(self, size: int) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._pass_seconds.append(time.perf_counter() - started)
        self.seconds += self._prices.first + self._prices.extra * (size - 1)


class TreeExploring(Exploring):
    """Each pass adds nodes to the KV cache, where their children attend to them."""

    def __init__(self, runner: Runner, kv: SequenceKV, costs: DraftCosts) -> None:
        limits = costs.pricing.limits(kv, runner.share(), runner.context.size)
        super().__init__(costs, limits, kv.length)
        self._runner, self._kv, self._draft = runner, kv, Draft(0)

    def evaluate(self, draft: Draft) -> StepLogits:
        self._draft, part = draft, self._kv.stage(draft, will_grow=True)
        with self._timed_pass(part.num_outputs):
            return self._runner.run([part], self._costs.pricing.curve)[0]

    def _finish(self) -> None:
        """Keep the first branch cached. A recurrent state keeps none."""
        path, draft = [ROOT], self._draft
        for node, parent in enumerate(draft.parents[: draft.size].tolist()):
            path += [node] if parent == path[-1] and not self._kv.rewinds else []
        self._kv.keep(path[1:], draft.tokens[path[1:]].tolist())
