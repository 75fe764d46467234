"""Threads of their own for slow work, and the signals that end a run."""

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent import futures
from concurrent.futures import Future
from typing import Generic, NoReturn, TypeVar

from cache_formats.support.errors import OutOfMemoryError

Result = TypeVar("Result")

_SWITCH_SECONDS, _HURRIED_SECONDS = 1e-4, 1
_stack_size_lock = threading.Lock()


def in_thread(function: Callable[[], Result], stack_bytes: int = 16 << 20) -> Result:
    """Run a long native call on its own stack, where Ctrl-C cannot land in a log callback."""
    return start_thread(function, stack_bytes).result()


def start_thread(function: Callable[[], Result], stack_bytes: int = 16 << 20) -> Future[Result]:
    """The thread does not delay the program's exit."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()
    with _stack_size_lock:
        previous = threading.stack_size(stack_bytes)
        try:
            threading.Thread(target=fulfil, args=(future, function), daemon=True).start()
        except RuntimeError as error:
            raise OutOfMemoryError(f"a thread's stack of {stack_bytes >> 20} MiB") from error
        finally:
            threading.stack_size(previous)
    return future


def switch_promptly() -> None:
    """Keep a thread that computes in Python from slowing the model's steps.

    A step takes Python's lock back after each call into llama.cpp, dozens of times, and each time
    waits for as long as the switch interval.
    """
    sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_SECONDS))


def fulfil(future: Future[Result], function: Callable[[], Result]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


_ENDING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Terminated(KeyboardInterrupt):
    """Unwinds like Ctrl-C, so that caches are saved, but ends a chat too."""


def unwind_on_termination() -> None:
    def terminate(*_: object) -> NoReturn:
        raise Terminated

    for number in _ENDING:
        if signal.getsignal(number) == signal.SIG_DFL:  # `nohup` has its way.
            signal.signal(number, terminate)


def leave(status: int, *, in_a_hurry: bool) -> NoReturn:
    """Run the exit handlers, which wait for the step under way, and end the process.

    Python's own exit could crash a thread that is inside llama.cpp or LLVM.
    """
    with contextlib.suppress(KeyboardInterrupt, TimeoutError, OutOfMemoryError):
        start_thread(atexit._run_exitfuncs).result(_HURRIED_SECONDS if in_a_hurry else None)
    os._exit(status)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver signals after the block. Cut short, a save would be lost or made twice."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    ours = [number for number in (signal.SIGINT, *_ENDING) if callable(signal.getsignal(number))]
    handlers = {
        number: signal.signal(number, lambda got, _: received.append(got)) for number in ours
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[-1])


_MAX_AHEAD = 8


_HANG_SECONDS = 3


class ReadAhead(Generic[Result]):
    """Runs a slow iterator on a thread of its own, for a consumer that never waits."""

    def __init__(self, items: Iterator[Result], wake: Callable[[], None] | None) -> None:
        """`wake` is called after each item, at the end, and if it hangs. None reads all at once."""
        self._items: deque[Result] = deque(() if wake else items)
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

    def take(self) -> Result | None:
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

    def _read(self, items: Iterator[Result], wake: Callable[[], None]) -> None:
        for item in items:
            self._items.append(item)
            wake()
            self._room.acquire()
            if self._is_closed:
                return


def child_python(module: str, *args: object) -> tuple[list[str], dict[str, str]]:
    """Return the command and the environment that run one of our modules in a new process.

    It imports what this process would, and nothing from the folder that it happens to run in.
    """
    command = [sys.executable, "-P", "-m", module, *map(str, args)]
    return command, os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
