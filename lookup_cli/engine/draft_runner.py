"""A draft model, as its drafters use it."""

import contextlib
import copy
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Self

from cache_formats.tables import Tokens
from lookup_cli.decoding.cost_curve import CostCurve
from lookup_cli.drafting.interfaces import ROOT, Draft, States
from lookup_cli.engine.runner import Pricing, Runner
from lookup_cli.engine.sequence_kv import BatchPart, SequenceKV
from lookup_cli.llama.head_context import HeadContext
from lookup_cli.llama.logits import NodeLogits

_NUM_TIMED = 15
_MAX_PREFILL = 512  # Tokens in one step.


class DraftModelRunner:
    """It holds no slot between proposals, so all requests can share its one KV cache."""

    reads_states = False

    def __init__(
        self,
        runner: Runner,
        curve: CostCurve | None,
        main_vocabulary_size: int,
        num_users: Callable[[], int],
    ) -> None:
        self._runner, self._num_users = runner, num_users
        self._pricing = Pricing(curve, runner.context.max_batch)
        self.context_size, self.vocabulary_size = (
            runner.context.size,
            runner.context.vocabulary_size,
        )
        self.shared_size = min(self.vocabulary_size, main_vocabulary_size)
        self._salt: str | None = None
        # The time lately spent around each pass, which matters beside a small head's own time.
        self._overheads = deque([0.0] * _NUM_TIMED, _NUM_TIMED)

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

    def seconds(self, length: int) -> tuple[float, float]:
        _, token_cost, plain_seconds = self._pricing.prices(length, 1, self._runner.share())
        return plain_seconds + statistics.median(self._overheads), token_cost * plain_seconds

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
                runner.run([chunk])
            if kv.is_prefilling:
                yield None
            else:
                yield from self._explore(Exploring(runner, kv, self._pricing))
        finally:
            kv.close()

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
            self._overheads.append((elapsed - sum(passes)) / len(passes))


class Exploring:
    def __init__(self, runner: Runner, kv: SequenceKV, pricing: Pricing) -> None:
        self.started, self.pass_seconds = time.perf_counter(), list[float]()
        self._runner, self._kv, self._curve = runner, kv, pricing.curve
        self.limits = pricing.limits(kv, runner.share(), runner.context.size)
        self._draft: Draft | None = None

    def evaluate(self, draft: Draft) -> NodeLogits:
        self._draft, part = draft, self._kv.stage(draft, will_grow=True)
        started = time.perf_counter()
        (logits,) = self._runner.run([part], self._curve)
        self.pass_seconds.append(time.perf_counter() - started)
        return logits

    def keep_trunk(self) -> None:
        """Keep the first branch cached, for the next proposal. A recurrent state keeps none."""
        if (draft := self._draft) is None:
            return
        path = [ROOT]
        for node, parent in enumerate(draft.parents[: draft.size].tolist()):
            path += [node] if parent == path[-1] and not self._kv.rewinds else []
        self._kv.keep(path[1:], draft.tokens[path[1:]].tolist())
