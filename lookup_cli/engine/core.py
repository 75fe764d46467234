"""The engine's one entrance, and the supervised thread that runs its steps."""

import atexit
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from cache_formats.support.errors import EngineError, UsageError
from lookup_cli.base.threads import fulfil
from lookup_cli.engine.events import Failure
from lookup_cli.engine.scheduler import Scheduler, StepPlan
from lookup_cli.engine.sequence import Sequence
from lookup_cli.kv.disk import flush_all
from lookup_cli.kv.sequence import BatchPart
from lookup_cli.llama.logits import NodeLogits
from lookup_cli.llama.model_file import keeping_leases
from lookup_cli.llama.native_context import dismiss_workers
from lookup_cli.spec.costs.passes import equal_passes, even_drafts, joint_drafts, within_outputs
from lookup_cli.spec.runner import Runner

Result = TypeVar("Result")

MAX_STEP_SECONDS = 600  # A step that takes longer is taken to hang.
_FLUSH_SECONDS = 30  # For the prompt cache, when the program ends.


class EngineCore:
    """Only the step thread schedules, drafts, and touches the KV cache.

    Other threads add requests, and pass work to `call`. A request is aborted or paused through
    its output queue. The thread ends when this object is dropped.
    """

    def __init__(self, scheduler: Scheduler, runner: Runner, wakeups: "SimpleQueue[None]") -> None:
        """A SimpleQueue is safe in a finalizer, which may run in the middle of any code."""
        self._scheduler, self._runner, self._wakeups = scheduler, runner, wakeups
        self._tasks: deque[Callable[[], object]] = deque()
        self.wake: Callable[[], None] = partial(self._wakeups.put, None)
        self._unfinished: set[Sequence] = set()
        self._busy_since: float | None = None
        self.fatal_error: BaseException | None = None  # Once it is set, every request fails.
        weakref.finalize(self, self.wake).atexit = False
        _cores.add(self)
        arguments = weakref.ref(self), wakeups
        self._thread = threading.Thread(target=_run, args=arguments, name="engine", daemon=True)
        self._thread.start()

    def add(self, sequence: Sequence) -> None:
        dismiss_workers()  # The caller may have run llama.cpp itself.
        self._unfinished.add(sequence)
        self._post(partial(self._scheduler.add, sequence))

    def call(self, function: Callable[[], Result]) -> Result:
        """Run `function` on the step thread, between two steps, and return its result."""
        future: Future[Result] = Future()
        self._post(partial(fulfil, future, function))
        return future.result()

    def fail_all(self, error: BaseException) -> None:
        """End every request with `error` at once, even if a step is stuck."""
        for sequence in self._unfinished.copy():
            sequence.outputs.put(Failure(error))
            self.wake()

    @property
    def is_healthy(self) -> bool:
        since = self._busy_since
        hangs = since is not None and time.monotonic() - since > MAX_STEP_SECONDS
        return self.fatal_error is None and not hangs

    @property
    def num_running(self) -> int:
        return len(self._scheduler.running)

    @property
    def num_waiting(self) -> int:
        return max(0, len(self._unfinished) - self.num_running)

    def _post(self, task: Callable[[], object]) -> None:
        if not self._thread.is_alive():
            raise UsageError("a model cannot run in a forked child; load it there")
        self._tasks.append(task)
        self.wake()

    def _step(self) -> bool:
        """Schedule, draft, run the forward pass, and verify. Return whether any request ran."""
        plan = self._scheduler.schedule()
        if not (plan.prefills or plan.decodes):
            return plan.has_restored
        parts, kv = plan.prefills | self._draft(plan), self._runner.kv
        batches = [parts] if kv.kind.mixes_lengths else equal_passes(parts, kv.context.prompt_batch)
        for batch in within_outputs(batches, kv.context.max_outputs):
            for sequence, logits in zip(batch, self._forward(batch), strict=False):
                try:
                    if sequence in plan.prefills:
                        sequence.note_prefilled(batch[sequence], logits)
                    else:
                        sequence.verify(logits)
                except Exception as error:
                    _fail([sequence], error)
        return True

    def _draft(self, plan: StepPlan) -> dict[Sequence, BatchPart]:
        proposals, parts = {}, {}
        for sequence in plan.decodes:
            try:
                proposals[sequence] = sequence.propose(plan.share)
            except Exception as error:
                _fail([sequence], error)
        proposed, curve = list(proposals.values()), self._runner.costs.curve
        sizes = [len(proposal.probs) for proposal in proposed]
        if len(sizes) > 1 and any(sizes):
            if self._runner.kv.kind.mixes_lengths:
                sizes = joint_drafts(proposed, curve, plan.share.num_prefill)
            else:
                sizes = even_drafts(proposed, curve)
        for sequence, size in zip(proposals, sizes, strict=True):
            try:
                parts[sequence] = sequence.stage(plan.share, size)
            except Exception as error:
                _fail([sequence], error)
        return parts

    def _forward(self, parts: dict[Sequence, BatchPart]) -> list[NodeLogits]:
        """Return each part's logits, or none if the pass has failed."""
        try:
            return self._runner.run(list(parts.values())) if parts else []
        except Exception as error:
            _fail(parts, error)
            return []

    def _work(self) -> None:
        """Run tasks and steps until no request can run."""
        is_busy = True
        while is_busy:
            self._busy_since = time.monotonic()
            while not self._wakeups.empty():
                self._wakeups.get()
            try:
                while self._tasks:
                    self._tasks.popleft()()
                if self.fatal_error:
                    self.fail_all(self.fatal_error)
                is_busy = not self.fatal_error and self._step()
            except BaseException as error:
                self._recover(error)
            self._unfinished -= {s for s in self._unfinished.copy() if s.outputs.is_closed}
        self._busy_since = None

    def _recover(self, error: BaseException) -> None:
        """A fault outside any one request fails them all, and the engine starts afresh."""
        if self.fatal_error or (isinstance(error, EngineError) and error.is_fatal):
            self.fatal_error = self.fatal_error or error
            return
        try:
            self._scheduler.reset(error)
        except BaseException as second_error:
            self.fatal_error = second_error


def _run(reference: "weakref.ref[EngineCore]", wakeups: "SimpleQueue[None]") -> None:
    """The step thread. While it is idle it holds nothing, so that a dropped model is freed."""
    while core := reference():
        with keeping_leases():
            core._work()
        del core
        dismiss_workers()
        wakeups.get()


def _fail(sequences: Iterable[Sequence], error: Exception) -> None:
    """End these requests. The others go on, unless the error is fatal."""
    if isinstance(error, EngineError) and error.is_fatal:
        raise error
    for sequence in sequences:
        sequence.finish(error)


_cores: "weakref.WeakSet[EngineCore]" = weakref.WeakSet()


@atexit.register
def _end_steps() -> None:
    """The models are freed next, which would crash a thread that is still in a step."""
    for core in [core for core in _cores if core._thread.is_alive()]:
        core.fatal_error = core.fatal_error or EngineError("lookup", "the program is ending")
        core.call(lambda: None)
    flush_all(_FLUSH_SECONDS)
