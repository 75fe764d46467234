"""What a drafter may draw on besides the context, and making one."""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from cache_formats.learned import MAX_HISTORY_TOKENS, Learned
from cache_formats.packed import Packed
from cache_formats.tables import NO_TOKENS, Table, Tokens
from lookup_cli.base.drafts import Draft, Drafter, Limits, StepLogits, common_prefix
from lookup_cli.llama.spelling import Spelling, no_spelling
from lookup_cli.spec.settings import Speculation

if TYPE_CHECKING:
    from lookup_cli.spec.models.runner import DraftRunner


@dataclass(frozen=True)
class DraftSources:
    static: Packed = field(default_factory=Packed.empty)
    dynamic: Packed = field(default_factory=Packed.empty)
    # The dynamic counts as tables, for a drafter that adds to a copy of its own.
    dynamic_tables: Callable[[], Iterable[Table]] = tuple
    learned: Learned = field(default_factory=Learned)
    common: Callable[[], Tokens] = NO_TOKENS.copy  # Returns the shipped text, tokenized on demand.
    spelling: Callable[[], Spelling] = no_spelling
    references: tuple[Tokens, ...] = ()
    draft_model: "DraftRunner | None" = None
    has_dynamic: bool = False  # Whether a request's counts are kept for later requests.
    open_seconds: float = 0.0  # The time that opening the caches took.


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


def make_drafter(speculation: Speculation, sources: DraftSources) -> Drafter:
    file, name = speculation.method.drafter.rsplit(".", 1)
    module = importlib.import_module(f"{__package__}.{file}")
    drafter: Drafter = getattr(module, name)(speculation, sources)
    return drafter


class PlainDrafter:
    """`none`: plain decoding, as a drafter that never guesses."""

    def __init__(self, speculation: Speculation, sources: DraftSources) -> None:
        self._empty = Draft(0)

    def sync(self, tokens: Tokens) -> None:
        """The context does not matter."""

    def propose(self, limits: Limits) -> Draft:
        return self._empty

    def commit(self, tokens: Tokens, logits: StepLogits | None) -> None:
        """There is nothing to learn."""
