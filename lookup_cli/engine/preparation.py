"""Making `auto`'s drafter while the model decodes. Drafts change no answer, so none waits for it.

Compiling holds Python's lock for long stretches, and so it gets a process of its own. That one goes
on after a short command has ended, or short commands would never come to draft.
"""

import contextlib
import hashlib
import importlib.util
import logging
import os
import platform
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from lookup_base.kernel_folders import kernel_folder
from lookup_base.threads import LOADING, start_thread
from lookup_cli.drafting.interfaces import Drafter

_COMPILER = "lookup_cli.jobs.precompile"
# The step thread needs Python's lock dozens of times in a step, and each time waits this long.
_SWITCH_SECONDS = 1e-4


class Preparation:
    def __init__(self, make: Callable[[], Drafter]) -> None:
        self._make, self._compiler = make, _start_compiling()
        self._result: Future[Drafter] | None = None

    def poll(self) -> Drafter | None:
        """Return the drafter if it is ready. The first call starts the work.

        That call comes as the prefill begins. Earlier, the work would slow the model's loading.
        """
        self._result = self._result or start_thread(self._prepare, name=LOADING)
        return self._result.result() if self._result.done() else None

    def finish_unless_compiling(self) -> bool:
        """Return whether the drafter is ready now."""
        self.poll()
        is_compiling = self._compiler is not None and self._compiler.poll() is None
        return not is_compiling and bool(self._result and self._result.result())

    def _prepare(self) -> Drafter:
        if self._compiler:
            self._compiler.wait()
        usual = sys.getswitchinterval()
        sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
        try:
            return self._make()
        finally:
            if sys.getswitchinterval() <= _SWITCH_SECONDS:
                sys.setswitchinterval(usual)


def compiled_mark() -> Path:
    """The file that says that `auto`'s kernels are in the cache, for this machine and compiler."""
    numba = importlib.util.find_spec("numba")
    key = platform.node(), sys.version, numba and os.stat(numba.origin or "").st_mtime_ns
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    return kernel_folder("lookup_cli.drafting.auto.with_model") / f"{name}.compiled"


def _start_compiling() -> "subprocess.Popen[bytes] | None":
    """If no folder or process can be had, the thread compiles by itself."""
    with contextlib.suppress(OSError):
        if not (mark := compiled_mark()).exists():
            mark.parent.mkdir(parents=True, exist_ok=True)
            logging.getLogger("lookup").info(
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
