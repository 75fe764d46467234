"""The list of drafters. A new one is a file of its own, and one entry here."""

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lookup_cli.drafting.interfaces import Drafter
    from lookup_cli.drafting.knowledge import Knowledge
    from lookup_cli.drafting.settings import Speculation


@dataclass(frozen=True)
class Method:
    drafter: str  # "file.Class", imported on use. It is called with a Speculation and a Knowledge.
    default_length: int
    uses: tuple[str, ...]  # Prefixes of the settings and knowledge that it reads.


METHODS = {
    "none": Method("plain.PlainDrafter", 0, ()),
    "ngram-cache": Method(
        "ngram_cache.NgramCacheDrafter", 3, ("draft_n_", "context", "dynamic", "static")
    ),
}
ALIASES: dict[str, str] = {}


def make_drafter(speculation: "Speculation", knowledge: "Knowledge") -> "Drafter":
    file, name = speculation.method.drafter.split(".")
    drafter: Drafter = getattr(importlib.import_module(f"{__package__}.{file}"), name)(
        speculation, knowledge
    )
    return drafter
