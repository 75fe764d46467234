"""A request under way: the queue by which its output leaves the step thread, and its consumer."""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lookup_cli.base.drafts import Source
from lookup_cli.engine.answer import Answer
from lookup_cli.engine.events import Event, Failure, Finish, Progress, PromptLogprobs, Token
from lookup_cli.engine.request import Request
from lookup_cli.llama.exactness import Exactness
from lookup_cli.llama.logits import Logprobs
from lookup_cli.spec.loop import Step

MAX_UNREAD_STEPS = 64


class Decoded(NamedTuple):
    """One step of one request. `Generation` turns it into an event for each token."""

    step: Step
    texts: list[str]
    logprobs: list[Logprobs]
    seconds: float  # Since the prefill ended.
    exactness: Exactness


Output = Progress | PromptLogprobs | Decoded | Finish | Failure


class OutputQueue:
    """The step thread puts and one consumer takes. Neither ever waits for the other.

    A consumer that streams is notified of every output, and pauses its request by falling behind.
    Any other consumer is notified of the last output only.
    """

    def __init__(self, notify: Callable[[], None], wake_engine: Callable[[], None]) -> None:
        self._notify, self._wake_engine = notify, wake_engine
        self._outputs: deque[Output] = deque()
        self._streams = self._is_behind = False
        self.progress: Progress | None = None  # Of a prefill that is under way, for a log.
        self._is_urgent = threading.Event()
        self.is_closed = False  # The request has ended or was aborted, so no more output is wanted.

    @property
    def is_paused(self) -> bool:
        return self._streams and self._is_behind

    def set_streaming(self, streams: bool) -> None:
        self._streams = streams
        if streams and self._outputs:
            self._notify()
        if self._is_behind:
            self._wake_engine()

    def put(self, output: Output) -> None:
        if self.is_closed:
            return
        self._outputs.append(output)
        self.progress = output if isinstance(output, Progress) else None
        if isinstance(output, Finish | Failure):
            self.is_closed = True
        if len(self._outputs) >= MAX_UNREAD_STEPS:
            self._is_behind = True
        if self.is_closed or self.is_paused:
            self._is_urgent.set()
        if self._streams or self.is_closed:
            self._notify()

    def take(self) -> Output | None:
        """Return the oldest output, if any. A paused request resumes once all has been taken."""
        if self._outputs:
            return self._outputs.popleft()
        if self._is_behind:
            self._is_behind = False
            self._wake_engine()
        return None

    def let_outputs_gather(self, seconds: float) -> None:
        """Wait so long, or until the request has ended or been paused."""
        self._is_urgent.wait(seconds)
        self._is_urgent.clear()

    def abort(self) -> None:
        """Any thread or finalizer may call this. The next step frees what the request holds."""
        if not self.is_closed:
            self.is_closed = True
            self._wake_engine()


Notify = Callable[[], None]

# A consumer that woke for each step of a very small model would slow its steps by several per cent.
_FRAME_SECONDS = 1 / 30


class Generation:
    """The request starts when it is first iterated, or on `start`. Dropping this aborts it.

    `answer` holds only what the consumer has taken, though the engine may be further ahead.
    """

    def __init__(
        self, request: Request, answer: Answer, submit: Callable[[Notify], OutputQueue]
    ) -> None:
        self.request = request  # With its prompt as tokens, and the seed that is really used.
        self.answer, self._submit = answer, submit
        self._queue: OutputQueue | None = None
        self._has_output = threading.Event()
        self._events: deque[Event] = deque()
        self._has_ended = self.has_failed = False

    def start(self, notify: Notify | None = None, *, streams: bool = False) -> None:
        """Hand the request to the engine, unless that has been done.

        A consumer that cannot block passes `notify`, and then calls `poll`. The step thread calls
        `notify` after each output if `streams` is set, and else after the last.
        """
        if self._queue is None:
            self._queue = self._submit(notify or self._has_output.set)
            weakref.finalize(self, self._queue.abort)
        self._queue.set_streaming(streams)

    @property
    def is_done(self) -> bool:
        """Whether the engine has no more work for the request. Events may still be unread."""
        return self._queue is not None and self._queue.is_closed

    @property
    def progress(self) -> Progress | None:
        """How far the engine is in the prefill, whatever the consumer has taken. None after it."""
        return self._queue.progress if self._queue and not self.is_done else None

    def poll(self) -> list[Event]:
        """Return the events that have come since the last call, without waiting."""
        return list(iter(self._next_event, None))

    def __iter__(self) -> Iterator[Event]:
        """Wait for each event. A failure is raised."""
        return self._wait_for_events(streams=True)

    def finish(self) -> Answer:
        """Wait for the whole answer. A failure is raised."""
        try:
            deque(self._wait_for_events(streams=False), maxlen=0)
        finally:
            self.abort()  # After Ctrl-C, the request would otherwise run on.
        return self.answer

    def abort(self) -> None:
        """End the request. `answer` stays as the consumer has seen it."""
        self._has_ended = True
        self._events.clear()
        if self._queue:
            self._queue.abort()
            self._has_output.set()

    def _wait_for_events(self, *, streams: bool) -> Iterator[Event]:
        self.start(streams=streams)
        while True:
            self._has_output.clear()
            was_done = self.is_done
            while event := self._next_event():
                if isinstance(event, Failure):
                    raise event.error
                yield event
            if was_done:
                return
            if streams and self._queue and self.answer.tokens:
                self._queue.let_outputs_gather(_FRAME_SECONDS)
            if not self.is_done:
                self._has_output.wait()

    def _next_event(self) -> Event | None:
        if not (self._events or self._has_ended) and self._queue and (output := self._queue.take()):
            self._events += self._added_to_answer(output)
        return self._events.popleft() if self._events else None

    def _added_to_answer(self, output: Output) -> list[Event]:
        answer = self.answer
        match output:
            case Decoded(step, texts, logprobs, seconds, exactness):
                answer.add(step, texts, seconds)
                answer.exactness = exactness
                sources = [Source(s).label(answer.own_source) for s in step.accepted_sources]
                scores = logprobs or itertools.repeat(None)
                return list(map(Token, step.tokens, texts, [*sources, None], scores))
            case Progress(num_prompt, num_cached, _, seconds):
                answer.n_evaluated, answer.prompt_seconds = num_prompt - num_cached, seconds
            case Finish(reason, _, cost, why_no_draft):
                answer.stop_reason, answer.cost, answer.why_no_draft = reason, cost, why_no_draft
        self._has_ended = isinstance(output, Finish | Failure)
        self.has_failed = isinstance(output, Failure)
        return [output]
