"""What a drafter may draw on besides the context."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from cache_formats.learned import Learned
from cache_formats.packed import Packed
from cache_formats.tables import Table, Tokens
from lookup_cli.drafting.interfaces import Target


@dataclass(frozen=True)
class DraftModel:
    target: Target
    context_size: int
    vocabulary_size: int
    shared_size: int  # Ids below this are in the main model too. The rest is padding.


@dataclass(frozen=True)
class Knowledge:
    static: Packed = field(default_factory=Packed.empty)
    dynamic: Packed = field(default_factory=Packed.empty)
    # The dynamic counts again, for a drafter that copies them so as to add to them.
    dynamic_tables: Callable[[], Iterable[Table]] = tuple
    learned: Learned = field(default_factory=Learned)
    references: tuple[Tokens, ...] = ()
    draft_model: DraftModel | None = None
    has_dynamic: bool = False  # Whether a request's counts outlive it.
