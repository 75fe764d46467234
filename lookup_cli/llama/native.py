"""llama.cpp's C API, checked to be the one we were written for, with its log captured."""

import logging
import re
from collections import deque
from typing import Any

from cache_formats.support.errors import InputError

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
used_overrides: set[str] = set()  # Only the log tells which keys of a header it has replaced.
_log = logging.getLogger("lookup.engine")


def _on_log(level: int, text: bytes, _user_data: object) -> None:
    line = text.decode(errors="replace").rstrip()
    if level == _ERROR_LEVEL:
        _errors.append(line)
    if "Using metadata override" in line:
        used_overrides.add(line.split("'")[1])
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


def forget_errors() -> None:
    _errors.clear()
