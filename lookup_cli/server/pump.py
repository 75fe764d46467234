"""The thread that runs the engine's steps, and the queue in front of it."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from lookup_cli.engine.scheduler import Scheduler
from lookup_cli.engine.sequence import Sequence
from lookup_cli.server.errors import ApiError


class Pump:
    def __init__(self, scheduler: Scheduler, max_answers: int) -> None:
        self._scheduler, self._max_answers = scheduler, max_answers
        self._num_promised = 0
        self._admitted: list[Sequence] = []
        self._watchers: list[Callable[[], None]] = []  # Replaced, and never changed.
        self._has_work = threading.Event()
        self._is_refusing = self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def room_for(self, num_answers: int) -> Iterator[list[Sequence]]:
        """Hold places while a request is made ready. Only the event loop calls this.

        Sequences that are added to the list keep their places until they end. The scheduler's own
        count will not do, since it has them a moment before the block ends.
        """
        self._admitted = [sequence for sequence in self._admitted if not sequence.is_done]
        num_taken = self._num_promised + len(self._admitted)
        if num_taken and num_taken + num_answers > self._max_answers:
            raise ApiError(f"the queue is full, with {num_taken} answers", 429, code="queue_full")
        self._num_promised += num_answers
        sequences: list[Sequence] = []
        try:
            yield sequences
        finally:
            self._num_promised -= num_answers
            self._admitted += sequences
            self._has_work.set()

    @contextlib.contextmanager
    def watched_by(self, watcher: Callable[[], None]) -> Iterator[None]:
        """The engine's thread calls it after each step."""
        self._watchers = [*self._watchers, watcher]
        try:
            yield
        finally:
            self._watchers = [other for other in self._watchers if other is not watcher]

    def refuse_all(self) -> None:
        self._is_refusing = True

    def close(self) -> None:
        """It waits for the step under way."""
        self._is_closed = True
        self._has_work.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._is_closed:
            self._has_work.wait()
            self._has_work.clear()
            while self._scheduler.num_unfinished and not self._is_closed:
                try:
                    if self._is_refusing:
                        raise ApiError("the server is shutting down", 503)
                    self._scheduler.step()
                except Exception as error:
                    self._scheduler.fail_all(error)
                for watcher in self._watchers:
                    watcher()
