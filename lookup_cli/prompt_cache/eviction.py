"""Which entries make room: the least recently used, and of one text the last first."""

from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

Name = TypeVar("Name")

_REFILL = 0.9  # Eviction frees a tenth of the room, so that few writes have to look at all entries.
_NANOSECONDS_A_TOKEN = 10


class Held(NamedTuple, Generic[Name]):
    stamp: int
    size: int
    name: Name


def stamp_of(used_ns: int, end: int) -> int:
    """A block is useless without those before it, so it counts as a little older than they are."""
    return used_ns - _NANOSECONDS_A_TOKEN * end


def victims(held: Iterable[Held[Name]], limit: int, size: int, stamp: int) -> list[Held[Name]]:
    """Return what to evict for a new entry. No newer entry goes, so that may not be enough."""
    ordered = sorted(held)
    total, chosen = sum(entry.size for entry in ordered) + size, []
    for entry in ordered if total > limit >= size else ():
        if total <= _REFILL * limit or entry.stamp > stamp:
            break
        chosen.append(entry)
        total -= entry.size
    return chosen
