"""Running a slow iterator on a thread of its own, for a consumer that never waits."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Generic, TypeVar

from lookup_base.threads import start_thread

Item = TypeVar("Item")

_MAX_AHEAD = 8
_HANG_SECONDS = 3


class ReadAhead(Generic[Item]):
    def __init__(self, items: Iterator[Item], wake: Callable[[], None] | None) -> None:
        """`wake` is called after each item, at the end, and if it hangs. None reads all at once."""
        self._items: deque[Item] = deque(() if wake else items)
        self._room, self._is_closed = threading.Semaphore(_MAX_AHEAD), False
        self._asked = time.monotonic()
        self._reading = start_thread(lambda: self._read(items, wake)) if wake else None
        if (reading := self._reading) and wake:
            start_thread(lambda: self._watch(reading, wake))

    @property
    def hangs(self) -> bool:
        is_reading = self._reading is not None and not self._reading.done() and not self._items
        return is_reading and time.monotonic() > self._asked + _HANG_SECONDS

    @property
    def is_exhausted(self) -> bool:
        """Whether all has been taken. A failure of the iterator is raised then."""
        if (self._reading and not self._reading.done()) or self._items:
            return False
        if self._reading:
            self._reading.result()
        return True

    def take(self) -> Item | None:
        if not self._items:
            return None
        self._asked = time.monotonic()
        self._room.release()
        return self._items.popleft()

    def close(self) -> None:
        self._is_closed = True
        self._room.release()

    def _watch(self, reading: "futures.Future[None]", wake: Callable[[], None]) -> None:
        while not (reading.done() or self._is_closed):
            futures.wait([reading], _HANG_SECONDS / 8)
            wake()
        wake()

    def _read(self, items: Iterator[Item], wake: Callable[[], None]) -> None:
        for item in items:
            self._items.append(item)
            wake()
            self._room.acquire()
            if self._is_closed:
                return
