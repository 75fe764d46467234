"""A session's drafters: one for each request under way, which share what they learn."""

import atexit
import contextlib
import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from cache_formats.learned import Learned
from cache_formats.support.errors import one_line
from cache_formats.support.files import user_cache_folder
from cache_formats.support.jit import NotCompiledError, cached_only
from cache_formats.tables import NO_TOKENS, Tokens
from lookup_cli.base.drafts import Drafter, Learner, common_prefix
from lookup_cli.base.threads import start_thread, switch_promptly
from lookup_cli.engine.request import Request
from lookup_cli.llama.lifetimes import has_ended
from lookup_cli.llama.machine import FreeCores

_COMPILER = "lookup_cli.jobs.precompile"
_COMPILED_BYTES = 4 << 20  # About what the drafter takes in the cache folder.
_log = logging.getLogger("lookup")


class Preparation:
    """Makes `auto`'s first drafter while the model decodes, since drafts change no answer."""

    def __init__(self, make: Callable[[], Drafter], cores: FreeCores) -> None:
        self._make, self._cores = make, cores
        self._result: Future[Drafter | None] | None = None
        self._is_done_or_compiling = threading.Event()

    @property
    def is_done(self) -> bool:
        return self._result is not None and self._result.done()

    def poll(self) -> Drafter | None:
        """Return the drafter if it is ready. The first call starts the work.

        That call comes with the first steps. Earlier, the work would slow the model's loading.
        """
        if self._result is None:
            self._result = start_thread(self._prepare)
            self._result.add_done_callback(lambda _: self._is_done_or_compiling.set())
        return self._result.result() if self._result.done() else None

    def finish_unless_compiling(self) -> bool:
        """Return whether the drafter is ready now."""
        self.poll()
        self._is_done_or_compiling.wait()
        return self.poll() is not None

    def _prepare(self) -> Drafter | None:
        switch_promptly()
        try:
            with contextlib.suppress(NotCompiledError), self._cores.lending_one(), cached_only():
                return self._make()
            self._is_done_or_compiling.set()
            _compile_in_a_child()
            with self._cores.lending_one():
                return self._make()
        except Exception as error:
            if not has_ended.is_set():
                _log.warning(
                    f"The drafter cannot start, so answers have no drafts: {one_line(error)}"
                )
            return None


def _compile_in_a_child() -> None:
    """Compiling holds Python's lock for long stretches, so it gets a process of its own.

    The child ends with its standard input, and so with this process, however that ends.
    """
    folder = user_cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(os.urandom(_COMPILED_BYTES))
    except OSError as error:
        _log.warning(
            f"{folder}: cannot keep the compiled drafter: {error.strerror}. So each run compiles "
            "it, and drafts only after a minute. Make room there, or set LOOKUP_CACHE_DIR."
        )
        return
    _log.info(
        "Compiling the drafter in the background, the first time only. Drafts start within a "
        f"minute. If this command ends sooner, run: {sys.executable} -m {_COMPILER}"
    )
    command, nowhere = (
        [sys.executable, "-P", "-m", _COMPILER, "attached", "drafter"],
        subprocess.DEVNULL,
    )
    # In a session of its own, it outlasts the Ctrl-C that stops one answer of a chat.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, start_new_session=True
    ) as child:
        atexit.register(child.wait)
        atexit.register(child.kill)  # The last to be registered runs first.
        child.wait()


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
        preparation: Preparation | None = None,
        *,
        is_lazy: bool = False,
    ) -> None:
        """With a `preparation`, it gives no drafter before that one has loaded their code."""
        self._make, self.preparation, self._is_lazy = make, preparation, is_lazy
        self._first = None if preparation or is_lazy else make()
        self._idle = [_Idle(self._first)] if self._first else []

    @property
    def is_preparing(self) -> bool:
        return self.preparation is not None and not self.preparation.is_done

    def beside(self, make: Callable[[], Drafter], *, is_apart: bool) -> "DrafterPool":
        """Return a pool that shares nothing that is learned with this one."""
        return (_ApartPool if is_apart else DrafterPool)(make, self.preparation, is_lazy=True)

    def take(self, request: Request) -> Drafter | None:
        """There is none while the first is being prepared in the background."""
        if self.preparation and not self._first:
            if (prepared := self.preparation.poll()) is None:
                return None
            if not self._is_lazy:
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
