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
    """A draft model that has been prefilled with a text, and evaluates draft nodes after it."""

    @property
    def limits(self) -> Limits: ...

    def evaluate(self, draft: Draft) -> StepLogits:
        """Run one forward pass. A later call evaluates only the nodes that were added since."""


class DraftModel(Protocol):
    # True for a head, which reads the main model's hidden states. A head can evaluate a node only
    # in a later pass than the node's parent.
    reads_states: bool
    context_size: int
    vocabulary_size: int
    shared_size: int  # Ids below this are in the main model too. The rest is padding.

    def seconds(self, length: int) -> tuple[float, float]:
        """Return the seconds of a plain step after `length` tokens, and of each extra token."""

    def after(self, tokens: Tokens, states: States) -> AbstractContextManager[Exploring | None]:
        """Prefill `tokens`. A long text takes several calls, and all but the last give None."""


@dataclass(frozen=True)
class Knowledge:
    static: Packed = field(default_factory=Packed.empty)
    dynamic: Packed = field(default_factory=Packed.empty)
    # The dynamic counts as tables, for a drafter that adds to a copy of its own.
    dynamic_tables: Callable[[], Iterable[Table]] = tuple
    learned: Learned = field(default_factory=Learned)
    common: Callable[[], Tokens] = NO_TOKENS.copy  # Returns the shipped text, tokenized on demand.
    references: tuple[Tokens, ...] = ()
    draft_model: DraftModel | None = None
    has_dynamic: bool = False  # Whether a request's counts are kept for later requests.
    open_seconds: float = 0.0  # The time that opening the caches took.
