"""The list of drafters. A new drafter needs a file of its own, and an entry here.

A method's own options are entries in `MethodOptions`, which makes them fields of Speculation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from cache_formats.support.errors import UsageError
from lookup_cli.base.settings import Settings, setting
from lookup_cli.llama.heads.kinds import HEAD_KINDS
from lookup_cli.llama.settings import MAX_BRANCHES, MAX_DRAFT


class Size(NamedTuple):
    """The most that one draft holds."""

    length: int  # Along one branch.
    nodes: int
    branches: int
    is_tree: bool = False  # Whether the user asked for branches. `auto` may add them anyway.


@dataclass(frozen=True)
class Method:
    drafter: str  # "file.Class", imported on use, and called with a Speculation and a DraftSources.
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


# The default limit on `auto`'s drafts. Steps of this size are exact on llama.cpp's kernels too.
DEFAULT_DRAFT = 62

_LARGE_LOOKAHEAD = 512
TREES = "Trees and lookahead"
_RULES = "Thresholds of ngram-cache"
length_setting = partial(setting, bounds=(1, MAX_DRAFT))
_sample = partial(setting, bounds=(1, 2**31 - 1), panel=_RULES)
_percent = partial(setting, bounds=(0, 100), panel=_RULES)
_tree = partial(length_setting, panel=TREES)


@dataclass(frozen=True, kw_only=True)
class MethodOptions(Settings):
    """The options that only one method reads."""

    prompt_lookup_min: int | None = length_setting(
        "--prompt-lookup-min", "prompt-lookup's shortest match.", usual="the longest, or 5"
    )
    prompt_lookup_max: int | None = length_setting(
        "--prompt-lookup-max", "prompt-lookup's longest match.", usual="the shortest, or 5"
    )
    lookahead_window: int | None = _tree(
        "--lookahead-window",
        "The guesses that lookahead refines in each step.",
        usual=3,
        metavar="W",
    )
    lookahead_ngram: int | None = _tree(
        "--lookahead-ngram", "The tokens in each of lookahead's n-grams.", usual=5
    )
    lookahead_verify: int | None = _tree(
        "--lookahead-verify",
        "The n-grams that lookahead verifies in each step.",
        usual=3,
        metavar="G",
    )
    # The usual thresholds are the ones that llama.cpp fixes in code.
    context_min_sample: tuple[int, ...] | None = _sample(
        "--context-min-sample",
        "How often the context must hold an n-gram of 1, 2, 3 and 4 tokens.",
        usual=(2, 2, 1, 1),
    )
    context_min_percent: tuple[int, ...] | None = _percent(
        "--context-min-percent",
        "How often the drafted token must follow it.",
        usual=(66, 50, 50, 50),
    )
    dynamic_min_sample: tuple[int, ...] | None = _sample(
        "--dynamic-min-sample", "As --context-min-sample, for -lcd.", usual=(4, 3, 2, 2)
    )
    dynamic_min_percent: tuple[int, ...] | None = _percent(
        "--dynamic-min-percent", "As --context-min-percent, for -lcd.", usual=(75, 66, 66, 66)
    )
    static_min_sample: int | None = _sample("--static-min-sample", "Likewise for -lcs.", usual=2)
    static_min_percent: int | None = _percent(
        "--static-min-percent", "Likewise for -lcs.", usual=50
    )

    @property
    def lookahead_shape(self) -> tuple[int, int, int]:
        values = self.values
        return values.lookahead_window, values.lookahead_ngram, values.lookahead_verify


def _lookahead_size(options: MethodOptions) -> Size:
    window, ngram, verify = options.lookahead_shape
    nodes = max(ngram - 2, 0) + (window - 1 + verify) * (ngram - 1)
    return Size(ngram - 1, nodes, min(MAX_BRANCHES, window + verify), is_tree=True)


def _check_lookahead(options: MethodOptions, verification: int, flag: str) -> list[str]:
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


METHODS = {
    "none": Method("sources.PlainDrafter", 0, ()),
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
    "draft-model": Method("draft_model.DraftModelDrafter", 16, ("draft_",), colour=92),
    **{
        f"draft-{kind.name}": Method(
            "draft_model.DraftModelDrafter",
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
