"""Running a slow iterator on a thread of its own, for a consumer that never waits."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from lookup_base.threads import start_thread

Item = TypeVar("Item")

_MAX_AHEAD = 8


class ReadAhead(Generic[Item]):
    def __init__(self, items: Iterator[Item], wake: Callable[[], None] | None) -> None:
        """`wake` is called after each item and at the end. Without it, all is read at once."""
        self._items: deque[Item] = deque(() if wake else items)
        self._room, self._is_closed = threading.Semaphore(_MAX_AHEAD), False
        self._reading = start_thread(lambda: self._read(items, wake)) if wake else None
        if self._reading and wake:
            self._reading.add_done_callback(lambda _: wake())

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
        self._room.release()
        return self._items.popleft()

    def close(self) -> None:
        self._is_closed = True
        self._room.release()

    def _read(self, items: Iterator[Item], wake: Callable[[], None]) -> None:
        for item in items:
            self._items.append(item)
            wake()
            self._room.acquire()
            if self._is_closed:
                return
