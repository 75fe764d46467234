"""Running a function on a thread of its own."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from lookup_base.errors import OutOfMemoryError

Result = TypeVar("Result")

_LOADING = "loading"
_SWITCH_SECONDS = 1e-4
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


def is_loading() -> bool:
    return any(thread.name == _LOADING for thread in threading.enumerate())


def mark_as_loading() -> None:
    """This thread loads code until it ends. It needs a core, and a teardown would crash it."""
    threading.current_thread().name = _LOADING


def fulfil(future: Future[Result], function: Callable[[], Result]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)
