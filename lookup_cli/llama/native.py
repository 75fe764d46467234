"""llama.cpp's C API, checked to be the one we were written for, with its log captured."""

import contextlib
import logging
import os
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from lookup_base.errors import InputError

Result = TypeVar("Result")

SUPPORTED_VERSION = "0.3.38"
_ERROR_LEVEL = 4

try:
    import llama_cpp
except (ImportError, OSError, RuntimeError) as error:
    raise InputError(f"llama-cpp-python cannot be loaded: {error}") from error

# Its structures and signatures change between patch releases, and a mismatch is a crash.
if llama_cpp.__version__ != SUPPORTED_VERSION:
    raise InputError(
        f"llama-cpp-python {llama_cpp.__version__} is installed, and lookup needs "
        f"{SUPPORTED_VERSION}; run: pip install llama-cpp-python=={SUPPORTED_VERSION}"
    )

llama: Any = llama_cpp
_errors: deque[str] = deque(maxlen=8)
_log = logging.getLogger("lookup.engine")
_stack_size_lock, _stderr_lock = threading.Lock(), threading.Lock()


def _on_log(level: int, text: bytes, _user_data: object) -> None:
    line = text.decode(errors="replace").rstrip()
    if level == _ERROR_LEVEL:
        _errors.append(line)
    if line.strip("."):
        _log.debug(line)


_log_callback = llama.llama_log_callback(_on_log)
llama.llama_log_set(_log_callback, None)
llama.llama_backend_init()


def first_error() -> str:
    """Take the earliest error that llama.cpp logged: the later ones only echo it."""
    line = _errors[0] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return re.sub(r"^\w+: ", "", " ".join(line.split()))[:300]


@contextlib.contextmanager
def native_stderr() -> Iterator[None]:
    """Take what C code prints on stderr during the block as an error that it logged."""
    reading, writing = os.pipe()  # Not a file, since it may quote a request.
    os.set_blocking(writing, False)
    with _stderr_lock, open(reading, "rb") as capture:
        forget_errors()
        saved = os.dup(2)
        os.dup2(writing, 2)
        os.close(writing)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)
        if printed := capture.readline(400).decode(errors="replace").strip():
            _errors.appendleft(printed)


def forget_errors() -> None:
    _errors.clear()


def in_thread(call: Callable[[], Result], stack_bytes: int = 16 << 20) -> Result:
    """Run a long native call on its own stack. There, Ctrl-C cannot land in a log callback."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    with _stack_size_lock:
        previous = threading.stack_size(stack_bytes)
        try:
            threading.Thread(target=run, daemon=True).start()
        except RuntimeError as error:
            raise MemoryError from error
        finally:
            threading.stack_size(previous)
    return future.result()
