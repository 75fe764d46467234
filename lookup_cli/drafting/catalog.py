"""The list of drafters. A new one is a file of its own, and one entry here."""

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lookup_cli.drafting.interfaces import Drafter
    from lookup_cli.drafting.knowledge import Knowledge
    from lookup_cli.drafting.settings import Speculation


# With the token before it, the largest batch in which the engine gives plain decoding's logits.
EXACT_DRAFT = 62


@dataclass(frozen=True)
class Method:
    drafter: str  # "file.Class", imported on use. It is called with a Speculation and a Knowledge.
    default_length: int
    uses: tuple[str, ...]  # Prefixes of the settings and knowledge that it reads.
    reads_cost: bool = False


METHODS = {
    "none": Method("plain.PlainDrafter", 0, ()),
    "auto": Method(
        "auto.drafter.AutoDrafter",
        EXACT_DRAFT,
        ("draft_n_", "static_cache", "dynamic_cache", "reference"),
        reads_cost=True,
    ),
    "ngram-cache": Method(
        "ngram_cache.NgramCacheDrafter", 3, ("draft_n_", "context", "dynamic", "static")
    ),
    "prompt-lookup": Method("prompt_lookup.PromptLookupDrafter", 5, ("draft_n_", "prompt_lookup")),
}
NGRAM_METHODS = ("auto", "ngram-cache", "prompt-lookup")  # What is compared by default.
ALIASES: dict[str, str] = {}


def make_drafter(speculation: "Speculation", knowledge: "Knowledge") -> "Drafter":
    file, name = speculation.method.drafter.rsplit(".", 1)
    drafter: Drafter = getattr(importlib.import_module(f"{__package__}.{file}"), name)(
        speculation, knowledge
    )
    return drafter
