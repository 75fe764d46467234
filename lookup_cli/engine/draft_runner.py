"""A draft model, as its drafters use it."""

import contextlib
import copy
import time
from collections.abc import Callable, Iterator
from typing import Self

from cache_formats.tables import Tokens
from lookup_cli.drafting.interfaces import ROOT, Draft, States
from lookup_cli.drafting.knowledge import PassSeconds
from lookup_cli.engine.draft_costs import DraftCosts
from lookup_cli.engine.runner import Runner
from lookup_cli.engine.sequence_kv import BatchPart, SequenceKV
from lookup_cli.engine.translator import Translator
from lookup_cli.llama.head_context import HeadContext
from lookup_cli.llama.logits import NodeLogits

_MAX_PREFILL = 512  # Tokens in one step.


class DraftModelRunner:
    """It holds no slot between proposals, so all requests can share its one KV cache."""

    reads_states = False

    def __init__(
        self,
        runner: Runner,
        main_vocabulary_size: int,
        num_users: Callable[[], int],
        translator: Translator | None = None,
    ) -> None:
        self._runner, self._num_users, context = runner, num_users, runner.context
        self.costs = DraftCosts(
            self._time_pass, context.model, context.max_batch, context.max_batch
        )
        self.translator, self.translation = (
            translator,
            translator.translation if translator else None,
        )
        self.context_size, self.vocabulary_size = context.size, context.vocabulary_size
        self.shared_size = (
            main_vocabulary_size if translator else min(self.vocabulary_size, main_vocabulary_size)
        )
        self._salt: str | None = None

    @property
    def tap(self) -> HeadContext | None:
        """The head for which the main model must keep its hidden states, if this is one."""
        context = self._runner.context
        return context if isinstance(context, HeadContext) else None

    def with_salt(self, salt: str | None) -> Self:
        """Return a runner on the same KV cache that shares prefixes only within this salt."""
        salted = copy.copy(self)
        salted._salt = salt
        return salted

    def seconds(self, length: int) -> PassSeconds:
        self.costs.refresh()
        return self.costs.seconds(length)

    def forget(self) -> None:
        """Empty the KV cache, so that a timed run has to prefill its prompt."""
        self._runner.slots.clear()

    @contextlib.contextmanager
    def after(self, tokens: Tokens, states: States) -> Iterator["Exploring | None"]:
        runner = self._runner
        runner.slots.capacity = self._num_users()
        kv = SequenceKV(runner.slots, tokens, salt=self._salt)
        try:
            for chunk in self._prefill_chunks(kv):
                runner.run([chunk], self.costs.pricing.curve)
            if kv.is_prefilling:
                yield None
            else:
                yield from self._explore(Exploring(runner, kv, self.costs))
        finally:
            kv.close()

    def _time_pass(self, size: int, num_outputs: int) -> float:
        """The cached texts stay, if there is room."""
        context, slots = self._runner.context, self._runner.slots
        fitting, sequence = min(size, context.prompt_batch), slots.take_id()
        try:
            slots.make_room(fitting)
            started, places = time.perf_counter(), range(fitting)
            context.decode(places, places, min(num_outputs, fitting), [[sequence]] * fitting)
            return (time.perf_counter() - started) * size / fitting
        finally:
            slots.return_id(sequence)

    def _prefill_chunks(self, kv: SequenceKV) -> Iterator[BatchPart]:
        """Yield this step's chunks for the caller to run. Every other request waits for them."""
        while kv.is_restoring:  # Only a recurrent draft model restores, and only from memory.
            kv.restore()
        left = _MAX_PREFILL
        while kv.is_prefilling and left > 0:
            yield (chunk := kv.next_chunk(min(left, self._runner.context.prompt_batch)))
            kv.note_prefilled(chunk)
            left -= len(chunk.tokens)

    def _explore(self, exploring: "Exploring") -> Iterator["Exploring"]:
        yield exploring
        exploring.keep_trunk()
        if passes := exploring.pass_seconds:
            elapsed = time.perf_counter() - exploring.started
            self.costs.note((elapsed - sum(passes)) / len(passes))


class Exploring:
    def __init__(self, runner: Runner, kv: SequenceKV, costs: DraftCosts) -> None:
        self.started, self.pass_seconds = time.perf_counter(), list[float]()
        self._runner, self._kv, self._curve = runner, kv, costs.pricing.curve
        self.limits = costs.pricing.limits(kv, runner.share(), runner.context.size)
        self.seconds, self._prices = 0.0, costs.seconds(kv.length)
        self._draft: Draft | None = None

    def evaluate(self, draft: Draft) -> NodeLogits:
        self._draft, part = draft, self._kv.stage(draft, will_grow=True)
        started = time.perf_counter()
        (logits,) = self._runner.run([part], self._curve)
        self.pass_seconds.append(time.perf_counter() - started)
        self.seconds += self._prices.first + self._prices.extra * (part.num_outputs - 1)
        return logits

    def keep_trunk(self) -> None:
        """Keep the first branch cached, for the next proposal. A recurrent state keeps none."""
        if (draft := self._draft) is None:
            return
        path = [ROOT]
        for node, parent in enumerate(draft.parents[: draft.size].tolist()):
            path += [node] if parent == path[-1] and not self._kv.rewinds else []
        self._kv.keep(path[1:], draft.tokens[path[1:]].tolist())
