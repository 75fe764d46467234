"""A session's drafters: one for each request under way, which share what they learn."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from cache_formats.learned import Learned
from cache_formats.tables import NO_TOKENS, Tokens
from lookup_cli.drafting.interfaces import Drafter, Learner, common_prefix
from lookup_cli.engine.preparation import Preparation
from lookup_cli.engine.request import Request
from lookup_cli.llama.taps import Tap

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
