"""Making `auto`'s drafter while the model decodes. Drafts change no answer, so none waits for it.

Compiling holds Python's lock for long stretches, and so it gets a process of its own. That one goes
on after a short command has ended, or short commands would never come to draft.
"""

import contextlib
import functools
import hashlib
import importlib.util
import logging
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from filelock import BaseFileLock, FileLock
from llvmlite import binding

from lookup_base import jit
from lookup_base.errors import one_line
from lookup_base.kernel_folders import kernel_folder
from lookup_base.threads import mark_as_loading, start_thread, switch_promptly
from lookup_cli.drafting.interfaces import Drafter

_COMPILER = "lookup_cli.jobs.precompile"
_PATIENCE_SECONDS = 600  # With another process that compiles.
_log = logging.getLogger("lookup")


class Preparation:
    def __init__(self, make: Callable[[], Drafter]) -> None:
        self._make, self._compiler = make, _start_compiling()
        self._result: Future[Drafter | None] | None = None

    @property
    def is_done(self) -> bool:
        return self._result is not None and self._result.done()

    def poll(self) -> Drafter | None:
        """Return the drafter if it is ready. The first call starts the work.

        That call comes with the first steps. Earlier, the work would slow the model's loading.
        """
        self._result = self._result or start_thread(self._prepare)
        return self._result.result() if self._result.done() else None

    def finish_unless_compiling(self) -> bool:
        """Return whether the drafter is ready now."""
        self.poll()
        return compiled_mark().exists() and bool(self._result and self._result.result())

    def _prepare(self) -> Drafter | None:
        if self._compiler:
            self._compiler.wait()
        if not compiled_mark().exists():
            with contextlib.suppress(OSError), compiler_lock(_PATIENCE_SECONDS):
                pass  # Another command's process has been compiling.
        mark_as_loading()
        switch_promptly()
        jit.call_before_compiling(_remove_mark)
        try:
            return self._make()
        except Exception as error:
            _log.warning(f"The drafter cannot start, so answers have no drafts: {one_line(error)}")
            return None


@functools.cache
def compiled_mark() -> Path:
    """The file that says that `auto`'s kernels are in the cache, for this processor and numba."""
    numba = importlib.util.find_spec("numba")
    key = binding.get_host_cpu_name(), sys.version, numba and os.stat(numba.origin or "").st_mtime
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    return kernel_folder("lookup_cli.drafting.auto.with_model") / f"{name}.compiled"


def compiler_lock(timeout: float) -> BaseFileLock:
    """It is held while `auto` is compiled. Its timeout is an OSError."""
    compiled_mark().parent.mkdir(parents=True, exist_ok=True)
    return FileLock(compiled_mark().with_suffix(".lock"), timeout=timeout)


def _remove_mark() -> None:
    """The cache lacks a kernel after all. A process, unlike this thread, will live to save it."""
    with contextlib.suppress(OSError):
        compiled_mark().unlink()


@functools.cache
def _start_compiling() -> "subprocess.Popen[bytes] | None":
    """Start no process if another is compiling, or if no folder can be written."""
    if compiled_mark().exists():
        return None
    with contextlib.suppress(OSError):
        with compiler_lock(0):
            _log.info(
                "Compiling the drafter in the background, the first time only. "
                "Drafts start within a minute."
            )
        nowhere = subprocess.DEVNULL
        return subprocess.Popen(
            [sys.executable, "-P", "-m", _COMPILER, "drafter"],
            stdin=nowhere,
            stdout=nowhere,
            stderr=nowhere,
            start_new_session=True,
        )
    return None
