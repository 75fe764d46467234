"""The texts of recent requests, so that a prefix which comes again enters the history only once."""

from cache_formats.learned import MAX_HISTORY_TOKENS
from cache_formats.tables import Tokens
from lookup_cli.drafting.interfaces import common_prefix

MAX_TEXTS = 64


class RecentTexts:
    def __init__(self) -> None:
        self._texts: list[Tokens] = []  # The latest is last.

    def copy(self) -> "RecentTexts":
        twin = RecentTexts()
        twin._texts = list(self._texts)
        return twin

    def add(self, text: Tokens) -> int:
        """Keep `text`, and return how many of its first tokens an earlier text began with.

        A chat's turn replaces the turn before it, so each chat takes one place.
        """
        shared = [common_prefix(earlier, text) for earlier in self._texts]
        others = (t for t, size in zip(self._texts, shared, strict=True) if size < len(t))
        self._texts = [*others, text][-MAX_TEXTS:]
        total = sum(map(len, self._texts))
        while total > 2 * MAX_HISTORY_TOKENS and len(self._texts) > 1:
            total -= len(self._texts.pop(0))
        return max(shared, default=0)
