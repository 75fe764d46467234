"""A session's drafters: one for each request under way, which share what they learn."""

from collections.abc import Callable

from cache_formats.tables import NO_TOKENS, Tokens
from lookup_cli.drafting.interfaces import Drafter, Learner, common_prefix
from lookup_cli.llama.head_context import HeadContext


class Drafters:
    """Only the scheduler's steps take and give back, so they need no lock."""

    def __init__(self, make: Callable[[], Drafter], tap: HeadContext | None = None) -> None:
        """`tap` is the head, if they draft with one."""
        self.first, self.tap = make(), tap
        self._make = self.first.sibling if isinstance(self.first, Learner) else make
        self._idle: list[tuple[Drafter, Tokens]] = [(self.first, NO_TOKENS)]

    def take(self, prompt: Tokens) -> Drafter:
        """The one that last saw most of this prompt has least to index."""
        if not self._idle:
            return self._make()
        shared = [common_prefix(tokens, prompt) for _, tokens in self._idle]
        return self._idle.pop(shared.index(max(shared)))[0]

    def release(self, drafter: Drafter, tokens: Tokens) -> None:
        if isinstance(drafter, Learner):
            drafter.finish()
        self._idle.append((drafter, tokens))
