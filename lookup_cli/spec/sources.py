"""What a drafter may draw on besides the context."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from cache_formats.learned import MAX_HISTORY_TOKENS, Learned
from cache_formats.packed import Packed
from cache_formats.tables import NO_TOKENS, Table, Tokens
from lookup_cli.base.drafts import Draft, Limits, States, StepLogits, TopTokens, common_prefix
from lookup_cli.llama.spelling import Spelling, no_spelling
from lookup_cli.spec.splitter import Splitter


class Translation(NamedTuple):
    """The two vocabularies of a draft model that does not share the main model's."""

    main: Splitter
    own: Splitter


class PassSeconds(NamedTuple):
    first: float  # A pass with one token.
    extra: float  # Each further token in that pass.
    prefill: float  # Each token of a prefill.


class Asking(NamedTuple):
    """What a head needs beside the tokens."""

    states: States = ()
    sequence: int = 0
    num_skipped: int = 0  # The request's first tokens, which it is not shown.
    depth: int = 0  # How many places a block should have.


class Exploring(Protocol):
    """A draft model that has been prefilled with a text, and evaluates draft nodes after it."""

    @property
    def limits(self) -> Limits: ...

    @property
    def seconds(self) -> float:
        """What its passes so far should have taken, by the draft model's prices."""

    def evaluate(self, draft: Draft) -> TopTokens:
        """Run the model on the nodes that were added since the last call, and first on the root."""


class ExploringLogits(Exploring, Protocol):
    def evaluate(self, draft: Draft) -> StepLogits: ...


class DraftModel(Protocol):
    # True for a head, which reads the main model's hidden states. It evaluates a node only in a
    # later pass than the node's parent, unless it has a block.
    reads_states: bool
    max_block: int  # The most places that one pass guesses, for a block head. Otherwise 0.
    context_size: int
    vocabulary_size: int
    shared_size: int  # Ids below this are in the main model too. The rest is padding.
    translation: Translation | None

    def seconds(self, length: int) -> PassSeconds:
        """Return its prices after `length` tokens."""

    def after(
        self, tokens: Tokens, asking: Asking
    ) -> AbstractContextManager[ExploringLogits | None]:
        """Prefill `tokens`. A long text takes several calls, and all but the last give None."""


@dataclass(frozen=True)
class Knowledge:
    static: Packed = field(default_factory=Packed.empty)
    dynamic: Packed = field(default_factory=Packed.empty)
    # The dynamic counts as tables, for a drafter that adds to a copy of its own.
    dynamic_tables: Callable[[], Iterable[Table]] = tuple
    learned: Learned = field(default_factory=Learned)
    common: Callable[[], Tokens] = NO_TOKENS.copy  # Returns the shipped text, tokenized on demand.
    spelling: Callable[[], Spelling] = no_spelling
    references: tuple[Tokens, ...] = ()
    draft_model: DraftModel | None = None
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
