"""The GPUs that this build of llama.cpp can use."""

import ctypes
import functools
import os
from typing import NamedTuple

from cache_formats.support.errors import InputError, UsageError
from lookup_cli.llama.native import first_error, forget_errors
from lookup_cli.llama.native_context import ggml

_KINDS = (1, 2)  # Among ggml's devices: with memory of its own, and integrated.


class Device(NamedTuple):
    handle: int

    @property
    def name(self) -> str:
        return str(ggml.backend_dev_name(self.handle).decode())

    @property
    def description(self) -> str:
        return str(ggml.backend_dev_description(self.handle).decode(errors="replace"))

    @property
    def memory(self) -> tuple[int, int]:
        """In bytes: what is free, and all of it."""
        free, total = ctypes.c_int64(), ctypes.c_int64()
        ggml.backend_dev_memory(self.handle, free, total)
        return free.value, total.value

    def __str__(self) -> str:
        free, total = self.memory
        return f"{self.name}: {self.description} ({total >> 20} MiB, {free >> 20} MiB free)"


@functools.cache
def gpus() -> tuple[Device, ...]:
    """As in llama.cpp's programs, GGML_BACKEND_PATH may name a further backend's library."""
    forget_errors()
    if (path := os.environ.get("GGML_BACKEND_PATH")) and not ggml.backend_load(os.fsencode(path)):
        raise InputError(f"GGML_BACKEND_PATH: cannot load {path}: {first_error()}")
    handles = map(ggml.backend_dev_get, range(ggml.backend_dev_count()))
    return tuple(Device(it) for it in handles if ggml.backend_dev_type(it) in _KINDS)


def gpu_named(flag: str, name: str) -> Device:
    """A GPU's memory can have a name of its own, which -ot takes in llama.cpp."""
    for gpu in gpus():
        memory = ggml.backend_buft_name(ggml.backend_dev_buffer_type(gpu.handle)).decode()
        if name.strip().lower() in (gpu.name.lower(), memory.lower()):
            return gpu
    known = ", ".join(gpu.name for gpu in gpus()) or "no GPU"
    raise UsageError(f"{flag}: {name!r:.60} is no device here; this build of llama.cpp has {known}")
