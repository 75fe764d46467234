"""One pool of threads for a context. Without OpenMP, ggml would start new ones for every step."""

import ctypes
import os
from ctypes import c_bool, c_int32, c_void_p

from lookup_cli.llama.native_context import ggml


class _Params(ctypes.Structure):
    _fields_ = (
        ("cores", c_bool * 512),
        ("num_threads", c_int32),
        ("priority", c_int32),
        ("poll", c_int32),
        ("is_strict", c_bool),
        ("is_paused", c_bool),
    )


class ThreadPool:
    def __init__(self, context: int, num_threads: int) -> None:
        self._owner = os.getpid()
        # Idle threads sleep at once, since a draft model's pool wants the same cores.
        params = _Params(num_threads=num_threads, poll=0)
        self._pool = ggml.function("ggml_threadpool_new", c_void_p, c_void_p)(ctypes.byref(params))
        attach = ggml.function("llama_attach_threadpool", None, c_void_p, c_void_p, c_void_p)
        attach(context, self._pool, self._pool)

    @property
    def is_inherited(self) -> bool:
        """A fork copies the pool, but not its threads."""
        return os.getpid() != self._owner

    def free(self) -> None:
        """Call this only after the pool's context has been freed."""
        if not self.is_inherited:
            ggml.function("ggml_threadpool_free", None, c_void_p)(self._pool)
