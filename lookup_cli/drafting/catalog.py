"""The list of drafters. A new one is a file of its own, and one entry here."""

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lookup_cli.drafting.interfaces import Drafter
    from lookup_cli.drafting.knowledge import Knowledge
    from lookup_cli.drafting.settings import Speculation


# The most that `auto` drafts unasked. Steps of this size are exact on llama.cpp's kernels too.
USUAL_DRAFT = 62


@dataclass(frozen=True)
class Method:
    drafter: str  # "file.Class", imported on use, and called with a Speculation and a Knowledge.
    default_length: int
    uses: tuple[str, ...]  # Prefixes of the settings and knowledge that it reads.
    reads_cost: bool = False
    reads_logits: bool = False  # It cannot work without them, so it cannot replay.


METHODS = {
    "none": Method("plain.PlainDrafter", 0, ()),
    "auto": Method(
        "auto.with_model.make_auto",
        USUAL_DRAFT,
        ("draft_", "static_cache", "reference"),
        reads_cost=True,
    ),
    "ngram-cache": Method(
        "ngram_cache.NgramCacheDrafter", 3, ("draft_n_", "context_", "dynamic_", "static_")
    ),
    "prompt-lookup": Method("prompt_lookup.PromptLookupDrafter", 5, ("draft_n_", "prompt_lookup_")),
    "draft-model": Method("draft_model.DraftModelDrafter", 16, ("draft_",)),
    "lookahead": Method(
        "lookahead.LookaheadDrafter", 0, ("draft_n_min", "lookahead_"), reads_logits=True
    ),
}
NGRAM_METHODS = ("auto", "ngram-cache", "prompt-lookup")  # What is compared by default.
LLAMA_NGRAMS = ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod")
ALIASES = {"draft-simple": "draft-model", **dict.fromkeys(LLAMA_NGRAMS, "auto")}


def make_drafter(speculation: "Speculation", knowledge: "Knowledge") -> "Drafter":
    file, name = speculation.method.drafter.rsplit(".", 1)
    drafter: Drafter = getattr(importlib.import_module(f"{__package__}.{file}"), name)(
        speculation, knowledge
    )
    return drafter
