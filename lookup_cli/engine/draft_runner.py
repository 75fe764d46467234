"""A draft model, as its drafters use it."""

import contextlib
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator

from cache_formats.tables import Tokens
from lookup_cli.decoding.cost_curve import CostCurve
from lookup_cli.drafting.interfaces import ROOT, Draft, States
from lookup_cli.engine.runner import Pricing, Runner
from lookup_cli.engine.sequence_kv import SequenceKV
from lookup_cli.llama.logits import NodeLogits

_NUM_TIMED = 15


class DraftModelRunner:
    """It holds no slot between proposals, so all requests can share its one KV cache."""

    reads_states = False

    def __init__(
        self,
        runner: Runner,
        curve: CostCurve | None,
        shared_size: int,
        num_users: Callable[[], int],
    ) -> None:
        self._runner, self._num_users = runner, num_users
        self._pricing = Pricing(curve, runner.context.max_batch)
        self.context_size, self.vocabulary_size = (
            runner.context.size,
            runner.context.vocabulary_size,
        )
        self.shared_size = shared_size
        # What lately went around each pass. Beside a small head's own time, that is not small.
        self._overheads = deque([0.0] * _NUM_TIMED, _NUM_TIMED)

    def seconds(self, length: int) -> tuple[float, float]:
        _, token_cost, plain_seconds = self._pricing.prices(length, 1, self._runner.share())
        return plain_seconds + statistics.median(self._overheads), token_cost * plain_seconds

    def forget(self) -> None:
        """For timing: the next text is read from its start."""
        self._runner.slots.clear()

    @contextlib.contextmanager
    def after(self, tokens: Tokens, states: States) -> Iterator["Exploring"]:
        runner = self._runner
        if runner.context.exactness.keeps_branches:
            runner.slots.capacity = self._num_users()
        kv = SequenceKV(runner.slots, tokens)
        try:
            runner.prefill(kv)
            yield from self._explore(Exploring(runner, kv, self._pricing))
        finally:
            kv.close()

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
        """The next proposal reuses as much of it as proves right. A recurrent state cannot."""
        if (draft := self._draft) is None:
            return
        path = [ROOT]
        for node, parent in enumerate(draft.parents[: draft.size].tolist()):
            path += [node] if parent == path[-1] and not self._kv.rewinds else []
        self._kv.keep(path[1:], draft.tokens[path[1:]].tolist())
