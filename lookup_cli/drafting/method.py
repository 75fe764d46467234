"""What a drafting method declares about itself: its options, its limits and its colour."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

MAX_DRAFT = 2048
MAX_BRANCHES = 256  # llama.cpp's limit on sequences in a batch.


class Size(NamedTuple):
    """The most that one draft holds."""

    length: int  # Along one branch.
    nodes: int
    branches: int
    is_tree: bool = False  # Whether the user asked for branches. `auto` may add them anyway.


@dataclass(frozen=True)
class Method:
    drafter: str  # "file.Class", imported on use, and called with a Speculation and a Knowledge.
    default_length: int
    uses: tuple[str, ...]  # Prefixes of the names of the settings and files that the method uses.
    reads_cost: bool = False
    reads_logits: bool = False  # Whether the method needs logits, and so cannot replay.
    # The kind of head to draft with, which decides the hidden states to keep.
    head: str | None = None
    colour: int | None = None  # The ANSI colour of tokens whose source is the method itself.
    # Computes the draft's size from the options, where no length option gives it.
    size: Callable[[Any], Size] | None = None
    # Takes the options, the most tokens that a step can verify, and the flag that sets that limit.
    # Returns warnings, or raises UsageError.
    check: Callable[[Any, int, str], list[str]] | None = None


@dataclass(frozen=True)
class Setting:
    low: float
    high: float
    metavar: str = "N"
    help: str = ""
    panel: str = "Drafting"
    by_key_length: bool = False  # Whether the value is four numbers, for keys of 1 to 4 tokens.


def setting(*args: Any, **options: Any) -> Any:
    """Return a field of Speculation. The field's name gives the name of its flag."""
    return field(default=None, metadata={"setting": Setting(*args, **options)})
