"""The one route by which a request's output leaves the step thread."""

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from lookup_cli.decoding.loop import Step
from lookup_cli.engine.events import Failure, Finish, Progress, PromptLogprobs
from lookup_cli.llama.exactness import Exactness
from lookup_cli.llama.logits import Logprobs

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
