"""What a drafter may draw on besides the context."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from cache_formats.learned import Learned
from cache_formats.packed import Packed
from cache_formats.tables import NO_TOKENS, Table, Tokens
from lookup_cli.drafting.interfaces import Draft, Limits, States, StepLogits


class Exploring(Protocol):
    @property
    def limits(self) -> Limits: ...

    def evaluate(self, draft: Draft) -> StepLogits:
        """Run one step. Called again, it evaluates the nodes that were added since."""


class DraftModel(Protocol):
    reads_states: bool  # A head does. It evaluates a node only in a later step than its parent.
    context_size: int
    vocabulary_size: int
    shared_size: int  # Ids below this are in the main model too. The rest is padding.

    def seconds(self, length: int) -> tuple[float, float]:
        """Return the time of a plain step after so many tokens, and of one more token in it."""

    def after(self, tokens: Tokens, states: States) -> AbstractContextManager[Exploring]: ...


@dataclass(frozen=True)
class Knowledge:
    static: Packed = field(default_factory=Packed.empty)
    dynamic: Packed = field(default_factory=Packed.empty)
    # The dynamic counts again, for a drafter that copies them so as to add to them.
    dynamic_tables: Callable[[], Iterable[Table]] = tuple
    learned: Learned = field(default_factory=Learned)
    common: Callable[[], Tokens] = NO_TOKENS.copy  # Ordinary text, tokenized if it is wanted.
    references: tuple[Tokens, ...] = ()
    draft_model: DraftModel | None = None
    has_dynamic: bool = False  # Whether a request's counts outlive it.
    open_seconds: float = 0.0  # That the caches took.
