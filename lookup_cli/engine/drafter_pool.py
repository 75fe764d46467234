"""A session's drafters: one for each request under way, which share what they learn."""

from collections.abc import Callable

from cache_formats.learned import Learned
from cache_formats.tables import NO_TOKENS, Tokens
from lookup_cli.drafting.interfaces import Drafter, Learner, common_prefix
from lookup_cli.llama.taps import Tap


class DrafterPool:
    """Only the step thread takes and releases drafters, so the pool needs no lock."""

    def __init__(self, make: Callable[[], Drafter], tap: Tap | None = None) -> None:
        """`tap` is the head that the drafters use, if any."""
        self._first, self.tap = make(), tap
        self._make = self._first.sibling if isinstance(self._first, Learner) else make
        self._idle: list[tuple[Drafter, Tokens]] = [(self._first, NO_TOKENS)]

    def take(self, prompt: Tokens) -> Drafter:
        """Return the drafter that last saw most of `prompt`, since it has the least to index."""
        if not self._idle:
            return self._make()
        shared = [common_prefix(tokens, prompt) for _, tokens in self._idle]
        return self._idle.pop(shared.index(max(shared)))[0]

    def release(self, drafter: Drafter, tokens: Tokens) -> None:
        if isinstance(drafter, Learner):
            drafter.finish()
        self._idle.append((drafter, tokens))

    def learned(self) -> Learned:
        return self._first.learned() if isinstance(self._first, Learner) else Learned()
