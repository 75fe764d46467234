"""A draft model, as its drafters use it."""

import contextlib
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Self

from cache_formats.tables import Tokens
from lookup_cli.drafting.interfaces import ROOT, Draft, Limits, StepLogits
from lookup_cli.drafting.knowledge import Asking, PassSeconds
from lookup_cli.engine.draft_costs import DraftCosts
from lookup_cli.engine.readers import Reader
from lookup_cli.engine.runner import Runner
from lookup_cli.engine.sequence_kv import MAX_CARRIED, BatchPart, SequenceKV
from lookup_cli.engine.translator import Translator
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.taps import Tap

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
