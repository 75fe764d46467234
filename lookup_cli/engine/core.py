"""The engine's one entrance, and the supervised thread that runs its steps."""

import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from cache_formats.support.errors import EngineError
from lookup_cli.base.threads import fulfil
from lookup_cli.engine.events import Failure
from lookup_cli.engine.scheduler import Plan, Scheduler
from lookup_cli.engine.sequence import Sequence
from lookup_cli.kv.disk import flush_all
from lookup_cli.kv.sequence import BatchPart
from lookup_cli.llama.logits import NodeLogits
from lookup_cli.llama.model_file import keeping_leases
from lookup_cli.llama.native_context import dismiss_workers
from lookup_cli.spec.costs.curve import CostCurve
from lookup_cli.spec.costs.passes import equal_passes, even_drafts

Result = TypeVar("Result")

MAX_STEP_SECONDS = 600  # A step that takes longer is taken to hang.
_FLUSH_SECONDS = 30  # For the prompt cache, when the program ends.


class EngineCore:
    """Only the step thread schedules, drafts, and touches the KV cache.

    Other threads add requests, and pass work to `call`. A request is aborted or paused through
    its output queue. The thread ends when this object is dropped.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._tasks: deque[Callable[[], object]] = deque()
        # A SimpleQueue is safe to use from a finalizer, which may run in the middle of any code.
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self.wake: Callable[[], None] = partial(self._wakeups.put, None)
        self._unfinished: set[Sequence] = set()
        self._busy_since: float | None = None
        self.fatal_error: BaseException | None = None  # Once it is set, every request fails.
        weakref.finalize(self, self.wake).atexit = False
        _cores.add(self)
        self._start_thread()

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
        self._tasks.append(task)
        self.wake()

    def _step(self) -> bool:
        """Schedule, draft, run the forward pass, and verify. Return whether any request ran."""
        plan = self._scheduler.schedule()
        if not (plan.prefills or plan.decodes):
            return plan.has_restored
        parts, context = plan.prefills | self._draft(plan), self._scheduler.runner.context
        started = time.perf_counter()
        for batch in equal_passes(parts, context.prompt_batch) if context.is_recurrent else [parts]:
            for sequence, logits in zip(batch, self._forward(batch), strict=False):
                try:
                    if sequence in plan.prefills:
                        sequence.note_prefilled(batch[sequence], logits)
                    else:
                        sequence.verify(logits)
                except Exception as error:
                    _fail([sequence], error)
        self._scheduler.note_time(plan, time.perf_counter() - started)
        return True

    def _draft(self, plan: Plan) -> dict[Sequence, BatchPart]:
        proposals, parts = {}, {}
        for sequence in plan.decodes:
            try:
                proposals[sequence] = sequence.propose(plan.share)
            except Exception as error:
                _fail([sequence], error)
        sizes = [proposal.num_drafted for proposal in proposals.values()]
        if len(sizes) > 1 and any(sizes) and self._scheduler.runner.context.is_recurrent:
            sizes = even_drafts(list(proposals.values()), _curve_of(proposals))
        for sequence, size in zip(proposals, sizes, strict=True):
            try:
                parts[sequence] = sequence.stage(plan.share, size)
            except Exception as error:
                _fail([sequence], error)
        return parts

    def _forward(self, parts: dict[Sequence, BatchPart]) -> list[NodeLogits]:
        """Return each part's logits, or none if the pass has failed."""
        try:
            return (
                self._scheduler.runner.run(list(parts.values()), _curve_of(parts)) if parts else []
            )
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

    def _start_thread(self) -> None:
        arguments = weakref.ref(self), self._wakeups
        threading.Thread(target=_run, args=arguments, name="engine", daemon=True).start()


def _run(reference: "weakref.ref[EngineCore]", wakeups: "SimpleQueue[None]") -> None:
    """The step thread. While it is idle it holds nothing, so that a dropped model is freed."""
    while core := reference():
        with keeping_leases():
            core._work()
        del core
        dismiss_workers()
        wakeups.get()


def _curve_of(sequences: Iterable[Sequence]) -> CostCurve | None:
    return next((sequence.curve for sequence in sequences if sequence.curve), None)


def _fail(sequences: Iterable[Sequence], error: Exception) -> None:
    """End these requests. The others go on, unless the error is fatal."""
    if isinstance(error, EngineError) and error.is_fatal:
        raise error
    for sequence in sequences:
        sequence.finish(error)


_cores: "weakref.WeakSet[EngineCore]" = weakref.WeakSet()
_fork_gates: list[threading.Event] = []


def _hold_steps_for_fork() -> None:
    """A child copies no thread, so it must not find a step half done."""
    for core in list(_cores):
        is_held, gate = threading.Event(), threading.Event()
        core._post(partial(_hold, is_held, gate))
        _fork_gates.append(gate)
        is_held.wait()


def _hold(is_held: threading.Event, gate: threading.Event) -> None:
    is_held.set()
    gate.wait()


def _resume_after_fork() -> None:
    while _fork_gates:
        _fork_gates.pop().set()


def _restart_in_child() -> None:
    _fork_gates.clear()
    for core in list(_cores):
        core._start_thread()


@atexit.register
def _end_steps() -> None:
    """llama.cpp's teardown would crash a thread that is still in a step."""
    for core in list(_cores):
        core.fail_all(EngineError("lookup", "the program is ending"))
        core.call(lambda: None)
    flush_all(_FLUSH_SECONDS)


os.register_at_fork(
    before=_hold_steps_for_fork,
    after_in_parent=_resume_after_fork,
    after_in_child=_restart_in_child,
)
