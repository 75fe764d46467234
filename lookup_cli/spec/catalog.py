"""The list of drafters. A new drafter needs a file of its own, and an entry here.

A method's own options are a class here too. They become fields of Speculation, and flags.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from cache_formats.support.errors import UsageError
from lookup_cli.llama.heads.kinds import HEAD_KINDS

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


# The default limit on `auto`'s drafts. Steps of this size are exact on llama.cpp's kernels too.
DEFAULT_DRAFT = 62

_LARGE_LOOKAHEAD = 512
_RULES = "Thresholds of ngram-cache (lists are for keys of 1 to 4 tokens)"
_length = partial(setting, 1, MAX_DRAFT)
_sample = partial(setting, 1, 2**31 - 1, panel=_RULES)
_percent = partial(setting, 0, 100, panel=_RULES)
_tree = partial(_length, panel="Trees and lookahead")


@dataclass(frozen=True, kw_only=True)
class PromptLookupOptions:
    prompt_lookup_min: int | None = _length(
        "N", "prompt-lookup's shortest match, in tokens. [default: the longest, or 5]"
    )
    prompt_lookup_max: int | None = _length(
        "N", "prompt-lookup's longest match, in tokens. [default: the shortest, or 5]"
    )


@dataclass(frozen=True, kw_only=True)
class NgramCacheOptions:
    context_min_sample: tuple[int, ...] | None = _sample(
        "LIST",
        "How often the context must hold an n-gram to draft from it. [default: 2,2,1,1]",
        by_key_length=True,
    )
    context_min_percent: tuple[int, ...] | None = _percent(
        "LIST",
        "How often, in percent, the drafted token must follow that n-gram. [default: 66,50,50,50]",
        by_key_length=True,
    )
    dynamic_min_sample: tuple[int, ...] | None = _sample(
        "LIST",
        "As --context-min-sample, for the dynamic cache. [default: 4,3,2,2]",
        by_key_length=True,
    )
    dynamic_min_percent: tuple[int, ...] | None = _percent(
        "LIST",
        "As --context-min-percent, for the dynamic cache. [default: 75,66,66,66]",
        by_key_length=True,
    )
    static_min_sample: int | None = _sample(
        "N", "As --context-min-sample, for the static cache. [default: 2]"
    )
    static_min_percent: int | None = _percent(
        "N", "As --context-min-percent, for the static cache. [default: 50]"
    )


@dataclass(frozen=True, kw_only=True)
class LookaheadOptions:
    lookahead_window: int | None = _tree(
        "W", "Lookahead's window: the guesses refined in each step. [default: 3]"
    )
    lookahead_ngram: int | None = _tree(
        "N", "The tokens in each of lookahead's n-grams. [default: 5]"
    )
    lookahead_verify: int | None = _tree(
        "G", "The n-grams that lookahead verifies in each step. [default: 3]"
    )

    @property
    def lookahead_shape(self) -> tuple[int, int, int]:
        return self.lookahead_window or 3, self.lookahead_ngram or 5, self.lookahead_verify or 3


def _lookahead_size(options: LookaheadOptions) -> Size:
    window, ngram, verify = options.lookahead_shape
    nodes = max(ngram - 2, 0) + (window - 1 + verify) * (ngram - 1)
    return Size(ngram - 1, nodes, min(MAX_BRANCHES, window + verify), is_tree=True)


def _check_lookahead(options: LookaheadOptions, verification: int, flag: str) -> list[str]:
    window, ngram, _ = shape = options.lookahead_shape
    step = _lookahead_size(options).nodes
    subject = f"lookahead with (W, N, G) = {shape} sends {step} tokens a step"
    if step > MAX_DRAFT:
        raise UsageError(
            f"{subject}, and the limit is {MAX_DRAFT}; lower "
            "--lookahead-window, --lookahead-ngram or --lookahead-verify"
        )
    if step > verification:
        raise UsageError(f"{subject}, and the engine verifies {verification}; raise {flag}")
    if ngram > 2 and window >= MAX_BRANCHES:
        raise UsageError(
            f"--lookahead-window {window}: the limit is {MAX_BRANCHES - 1}, "
            "since each guess needs one of llama.cpp's sequences"
        )
    if ngram == 1:
        return ["lookahead with n-grams of 1 token drafts nothing; use auto"]
    warning = f"{subject}; more than {_LARGE_LOOKAHEAD} are unlikely to pay off"
    return [warning] * (step > _LARGE_LOOKAHEAD)


@dataclass(frozen=True, kw_only=True)
class MethodOptions(NgramCacheOptions, LookaheadOptions, PromptLookupOptions):
    """The options of all methods together."""


METHODS = {
    "none": Method("plain.PlainDrafter", 0, ()),
    "auto": Method(
        "auto.with_model.make_auto",
        DEFAULT_DRAFT,
        ("draft_", "static_cache", "reference"),
        reads_cost=True,
    ),
    "ngram-cache": Method(
        "ngram.ngram_cache.NgramCacheDrafter", 3, ("draft_n_", "context_", "dynamic_", "static_")
    ),
    "prompt-lookup": Method(
        "ngram.prompt_lookup.PromptLookupDrafter", 5, ("draft_n_", "prompt_lookup_")
    ),
    "draft-model": Method("models.drafter.DraftModelDrafter", 16, ("draft_",), colour=92),
    **{
        f"draft-{kind.name}": Method(
            "models.drafter.DraftModelDrafter",
            7 if kind.is_block else 3,
            ("draft_",),
            head=kind.name,
        )
        for kind in HEAD_KINDS
    },
    "lookahead": Method(
        "ngram.lookahead.LookaheadDrafter",
        0,
        ("draft_n_min", "lookahead_"),
        reads_logits=True,
        colour=96,
        size=_lookahead_size,
        check=_check_lookahead,
    ),
}
NGRAM_METHODS = ("auto", "ngram-cache", "prompt-lookup")  # What is compared by default.
LLAMA_NGRAMS = ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod")
ALIASES = {"draft-simple": "draft-model", **dict.fromkeys(LLAMA_NGRAMS, "auto")}


def source_name(spec_type: str) -> str:
    return spec_type.replace("-", "_")
