"""What a drafting method declares about itself: its options, its limits and its colour."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

MAX_DRAFT = 2048
MAX_BRANCHES = 256  # llama.cpp's most sequences.


class Size(NamedTuple):
    """The most that one draft holds."""

    length: int  # Along one branch.
    nodes: int
    branches: int
    is_tree: bool = False  # Whether branches were asked for. `auto` may add them unasked.


@dataclass(frozen=True)
class Method:
    drafter: str  # "file.Class", imported on use, and called with a Speculation and a Knowledge.
    default_length: int
    uses: tuple[str, ...]  # Prefixes of the settings and knowledge that it reads.
    reads_cost: bool = False
    reads_logits: bool = False  # It cannot work without them, so it cannot replay.
    head: str | None = None  # The kind of head that it drafts with, and so which states it needs.
    colour: int | None = None  # A terminal's, for tokens that go by the method's own name.
    size: Callable[[Any], Size] | None = None  # From its options, if no length says it.
    # Given its options, the most that a step can verify and the flag that bounds that, it returns
    # warnings, or raises UsageError.
    check: Callable[[Any, int, str], list[str]] | None = None


@dataclass(frozen=True)
class Setting:
    low: float
    high: float
    metavar: str = "N"
    help: str = ""
    panel: str = "Drafting"
    by_key_length: bool = False  # Whether it is four numbers, for keys of 1 to 4 tokens.


def setting(*args: Any, **options: Any) -> Any:
    """A field of Speculation. Its flag is named after it."""
    return field(default=None, metadata={"setting": Setting(*args, **options)})
