"""A session's drafters: one for each request under way, which share what they learn.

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
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from filelock import BaseFileLock, FileLock
from llvmlite import binding

from cache_formats.learned import Learned
from cache_formats.support import jit
from cache_formats.support.errors import one_line
from cache_formats.support.kernel_folders import kernel_folder
from cache_formats.tables import NO_TOKENS, Tokens
from lookup_cli.base.drafts import Drafter, Learner, common_prefix
from lookup_cli.base.threads import mark_as_loading, start_thread, switch_promptly
from lookup_cli.engine.request import Request
from lookup_cli.llama.heads.context import Tap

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
    return kernel_folder("lookup_cli.spec.auto.with_model") / f"{name}.compiled"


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


_NUM_KEPT_APART = 6  # Past so many, the oldest idle drafter is wiped and used again.


@runtime_checkable
class _Wipeable(Protocol):
    def successor(self) -> Drafter:
        """Return a drafter that is as new, made quickly from this one, which is then of no use."""


class _Idle(NamedTuple):
    drafter: Drafter
    tokens: Tokens = NO_TOKENS  # The last prompt that it saw, and the answer.
    fingerprint: bytes = b""  # Of that request.
    is_chat: bool = False


class DrafterPool:
    """Only the step thread takes and releases drafters, so the pool needs no lock."""

    def __init__(
        self,
        make: Callable[[], Drafter],
        tap: Tap | None = None,
        *,
        in_background: bool = False,
        after: "DrafterPool | None" = None,
    ) -> None:
        """`tap` is the head that the drafters use, if any.

        With `after`, it makes no drafter before that pool has one, and so has loaded the code.
        """
        self._make, self.tap = make, tap
        self.preparation: Preparation | None = after.preparation if after else None
        if in_background:
            self.preparation = Preparation(make)
        self._is_prepared_here, self._idle = in_background, list[_Idle]()
        self._first = None if in_background or after else make()
        self._idle += [_Idle(self._first)] if self._first else []

    @property
    def is_preparing(self) -> bool:
        return self.preparation is not None and not self.preparation.is_done

    def beside(self, make: Callable[[], Drafter], *, is_apart: bool) -> "DrafterPool":
        """Return a pool that shares nothing that is learned with this one."""
        return (_ApartPool if is_apart else DrafterPool)(make, self.tap, after=self)

    def take(self, request: Request) -> Drafter | None:
        """There is none while the first is being prepared in the background."""
        if self.preparation and not self._first:
            if (prepared := self.preparation.poll()) is None:
                return None
            if self._is_prepared_here:
                self._first = prepared
                return prepared
        return self._choose(request)

    def release(self, drafter: Drafter, request: Request, tokens: Tokens) -> None:
        if isinstance(drafter, Learner):
            drafter.finish()
        self._idle.append(_Idle(drafter, tokens))

    def learned(self) -> Learned:
        return self._first.learned() if isinstance(self._first, Learner) else Learned()

    def _choose(self, request: Request) -> Drafter:
        """Return the drafter that last saw most of the prompt, since it has the least to index."""
        if self._idle:
            shared = [common_prefix(idle.tokens, request.prompt_tokens) for idle in self._idle]
            return self._idle.pop(shared.index(max(shared))).drafter
        drafter = self._first.sibling() if isinstance(self._first, Learner) else self._make()
        self._first = self._first or drafter
        return drafter


class _ApartPool(DrafterPool):
    """Drafts show in counts and times, so a drafter must know nothing that its request does not.

    A used one goes only to its own chat's next turn, or to a request that is sure to get
    the same answer.
    """

    def release(self, drafter: Drafter, request: Request, tokens: Tokens) -> None:
        super().release(drafter, request, tokens)
        self._idle[-1] = self._idle[-1]._replace(
            fingerprint=request.fingerprint, is_chat=request.is_whole_chat
        )
        del self._idle[: -3 * _NUM_KEPT_APART]

    def _choose(self, request: Request) -> Drafter:
        prompt, fingerprint = request.prompt_tokens, request.fingerprint
        for number, idle in reversed(list(enumerate(self._idle))):
            known = idle.tokens[:-1]  # A client may not get the last token, such as an end token.
            is_next_turn = idle.is_chat and np.array_equal(known, prompt[: len(known)])
            if is_next_turn or idle.fingerprint == fingerprint:
                return self._idle.pop(number).drafter
        oldest = self._idle.pop(0).drafter if len(self._idle) > _NUM_KEPT_APART else None
        return oldest.successor() if isinstance(oldest, _Wipeable) else self._make()
