"""A session's drafters: one for each request under way, which share what they learn."""

from collections.abc import Callable

from cache_formats.learned import Learned
from cache_formats.tables import NO_TOKENS, Tokens
from lookup_cli.drafting.interfaces import Drafter, Learner, common_prefix
from lookup_cli.engine.preparation import Preparation
from lookup_cli.llama.taps import Tap


class DrafterPool:
    """Only the step thread takes and releases drafters, so the pool needs no lock."""

    def __init__(
        self, make: Callable[[], Drafter], tap: Tap | None = None, *, in_background: bool = False
    ) -> None:
        """`tap` is the head that the drafters use, if any."""
        self._make, self.tap = make, tap
        self.preparation = Preparation(make) if in_background else None
        self._first = None if in_background else make()
        self._idle: list[tuple[Drafter, Tokens]] = [(self._first, NO_TOKENS)] if self._first else []

    @property
    def is_preparing(self) -> bool:
        return self.preparation is not None and not self.preparation.is_done

    def take(self, prompt: Tokens) -> Drafter | None:
        """Return the drafter that last saw most of `prompt`, since it has the least to index.

        There is none while the first is being prepared in the background.
        """
        if self.preparation and not self._first:
            self._first = self.preparation.poll()
            return self._first
        if not self._idle:
            return self._first.sibling() if isinstance(self._first, Learner) else self._make()
        shared = [common_prefix(tokens, prompt) for _, tokens in self._idle]
        return self._idle.pop(shared.index(max(shared)))[0]

    def release(self, drafter: Drafter, tokens: Tokens) -> None:
        if isinstance(drafter, Learner):
            drafter.finish()
        self._idle.append((drafter, tokens))

    def learned(self) -> Learned:
        return self._first.learned() if isinstance(self._first, Learner) else Learned()
