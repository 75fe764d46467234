"""How to draft, and from which files. Flags, config files and the Python API all end up here."""

import logging
import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from cache_formats.support.errors import UsageError
from lookup_cli.base.settings import Settings, setting
from lookup_cli.corpus.settings import Reading
from lookup_cli.llama.heads.kinds import HeadKind
from lookup_cli.llama.settings import CACHE_TYPES, MAX_BRANCHES, MAX_DRAFT
from lookup_cli.spec.catalog import (
    ALIASES,
    DEFAULT_DRAFT,
    METHODS,
    TREES,
    Method,
    MethodOptions,
    Size,
    length_setting,
    source_name,
)

DRAFT_MODEL = "Draft model"
_OF_A_DRAFT_MODEL = (
    "draft_gpu_layers",
    "draft_devices",
    "draft_cache",
    "draft_batch",
    "draft_p_min",
)
_of_model = partial(setting, panel=DRAFT_MODEL)
_LENGTHS = ", ".join(
    f"{m.default_length} for {name}" for name, m in METHODS.items() if m.default_length
)


@dataclass(frozen=True, kw_only=True)
class _CommonOptions(Settings):
    PANEL = "Drafting"

    draft_n_max: int | None = setting(
        "--spec-draft-n-max --draft --draft-max --draft-n",
        "The most tokens to draft in a row.",
        usual=_LENGTHS,
        bounds=(0, MAX_DRAFT),
    )
    draft_n_min: int | None = setting(
        "--spec-draft-n-min --draft-min --draft-n-min",
        "Discard drafts of fewer tokens.",
        bounds=(0, MAX_DRAFT),
    )
    draft_model: str | None = _of_model(
        "-md --model-draft --spec-draft-model",
        "A smaller GGUF with any tokenizer, or a draft head. "
        "auto picks one of the models on this machine.",
        metavar="FILE|auto",
    )
    draft_repo: str | None = _of_model(
        "-hfd -hfrd --hf-repo-draft --spec-draft-hf",
        "A draft model or head on Hugging Face.",
        metavar="REPO[:QUANT]",
    )
    draft_gpu_layers: str | None = _of_model(
        "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl",
        "The draft model's layers on the GPU.",
        usual="auto",
        metavar="N",
    )
    draft_devices: str | None = _of_model(
        "-devd --device-draft --spec-draft-device",
        "Its GPUs, or none.",
        usual="--device",
        metavar="NAME,...",
    )
    draft_cache_type_k: str | None = _of_model(
        "-ctkd --cache-type-k-draft --spec-draft-type-k",
        "Type of its keys.",
        usual="-ctk",
        metavar="TYPE",
        choices=(*CACHE_TYPES,),
    )
    draft_cache_type_v: str | None = _of_model(
        "-ctvd --cache-type-v-draft --spec-draft-type-v",
        "Type of its values.",
        usual="-ctv",
        metavar="TYPE",
        choices=(*CACHE_TYPES,),
    )
    draft_batch_size: int | None = _of_model(
        "--spec-draft-batch-size", "The draft model's batch size.", usual="-b", bounds=(1, 1 << 24)
    )
    draft_p_min: float | None = _of_model(
        "--spec-draft-p-min --draft-p-min",
        "The draft model stops at a token below this probability.",
        usual="0.75 in a draft-model chain, or 0",
        bounds=(0, 1),
    )
    draft_top_k: int | None = setting(
        "--spec-draft-top-k",
        "The children of each tree node, for a draft model or auto.",
        metavar="K",
        bounds=(1, MAX_BRANCHES),
        panel=TREES,
    )
    draft_steps: int | None = length_setting(
        "--spec-draft-steps", "The draft tree's depth.", metavar="S", panel=TREES
    )
    draft_verify_size: int | None = length_setting(
        "--spec-draft-verify-size",
        "How many of its likeliest tokens are verified.",
        metavar="V",
        panel=TREES,
    )


@dataclass(frozen=True, kw_only=True)
class DraftSettings(MethodOptions, _CommonOptions):
    """The settings of all methods, each checked alone."""


@dataclass(frozen=True, kw_only=True)
class Speculation(DraftSettings):
    """A drafting method and its settings. None leaves a setting to the method."""

    spec_type: str = "auto"

    def __post_init__(self) -> None:
        object.__setattr__(self, "spec_type", ALIASES.get(self.spec_type, self.spec_type))
        if self.spec_type not in METHODS:
            raise UsageError(f"--spec-type: {self.spec_type!r} is not one of {', '.join(METHODS)}")
        super().__post_init__()
        if self.draft_model and self.draft_repo:
            raise UsageError("-md and -hfd both name a draft model; give one")
        if self.draft_steps and self.draft_n_max not in (None, self.draft_steps):
            raise UsageError(
                "--spec-draft-steps and --spec-draft-n-max both set the depth; give one"
            )
        self._check_ordered("draft_n_min", "draft_n_max")
        self._check_ordered("draft_n_min", "max_nodes")
        self._check_ordered("prompt_lookup_min", "prompt_lookup_max")

    @property
    def method(self) -> Method:
        return METHODS[self.spec_type]

    def uses(self, name: str) -> bool:
        """Whether the method reads this setting or kind of file."""
        needs_model = name.startswith(_OF_A_DRAFT_MODEL)
        return name.startswith(self.method.uses) and (self.uses_draft_model or not needs_model)

    @property
    def has_draft_model(self) -> bool:
        return bool(self.draft_model or self.draft_repo)

    @property
    def uses_draft_model(self) -> bool:
        return self.spec_type.startswith("draft-") or (
            self.spec_type == "auto" and self.has_draft_model
        )

    def uses_head(self, kind: HeadKind, *, is_alone: bool) -> bool:
        """Whether to draft with a head of this kind.

        The head is in the draft model's file, or, without a draft model, in the main model's.
        `is_alone` says that the file holds only the head.
        """
        if self.spec_type == "auto":
            return is_alone or not self.has_draft_model
        return kind.runs_as(self.method.head)

    @property
    def needs_live_model(self) -> bool:
        return self.uses_draft_model or self.method.reads_logits

    @property
    def has_tree_shape(self) -> bool:
        return any(
            self.uses(name) and getattr(self, name)
            for name in ("draft_top_k", "draft_steps", "draft_verify_size")
        )

    @property
    def source_name(self) -> str:
        return source_name(self.spec_type)

    @property
    def is_tree(self) -> bool:
        return self._size.is_tree

    @property
    def max_length(self) -> int:
        """The most tokens along one branch of a draft."""
        return self._size.length

    @property
    def max_nodes(self) -> int:
        """The most tokens in a draft, all branches together."""
        return self._size.nodes

    @property
    def max_branches(self) -> int:
        return self._size.branches

    @cached_property
    def _size(self) -> Size:
        if self.method.size:
            return self.method.size(self)
        shape = (self.draft_top_k, self.draft_steps, self.draft_verify_size)
        width, steps, verify_size = shape if self.has_tree_shape else (None, None, None)
        length = steps or (
            self.method.default_length if self.draft_n_max is None else self.draft_n_max
        )
        nodes = max(length, DEFAULT_DRAFT) if self.method.reads_cost else length * (width or 1)
        nodes, is_tree = verify_size or min(MAX_DRAFT, nodes), (width or 1) > 1
        return Size(length, nodes, min(MAX_BRANCHES, nodes) if is_tree else 1, is_tree)

    def as_flags(self) -> str:
        words = ["--spec-type", self.spec_type]
        for name, value in self.given.items():
            if self.uses(name):
                words += [
                    flag_of(name),
                    ",".join(map(str, value)) if isinstance(value, tuple) else str(value),
                ]
        return shlex.join(words)

    def _check_ordered(self, lower: str, upper: str) -> None:
        low, high = getattr(self, lower), getattr(self, upper)
        if low is not None and high and low > high:
            raise UsageError(f"{flag_of(lower)} {low} is above {flag_of(upper)} {high}")


def flag_of(name: str) -> str:
    return Speculation.settings()["draft_n_max" if name == "max_nodes" else name].flag


PLAIN = Speculation(spec_type="none")


class Baseline(NamedTuple):
    """A row of a comparison, to be run once more without the caches and references."""

    of: str
    flags: list[str]

    @property
    def name(self) -> str:
        return f"{self.of}, without {' and '.join(self.flags)}"

    def brought(self, rows: Mapping[str, Mapping[str, Any]], key: str) -> dict[str, Any]:
        with_them, without = rows[self.of][key], rows[self.name][key]
        return {"name": self.of, "flags": self.flags, "with": with_them, "without": without}


@dataclass(frozen=True)
class DraftFiles(Settings):
    PANEL = "Drafting"

    static: Path | None = setting("-lcs --lookup-cache-static", "A cache from `lookup create`.")
    dynamic: Path | None = setting(
        "-lcd --lookup-cache-dynamic", "A cache of earlier runs. `generate` and `serve` add to it."
    )
    references: tuple[Path, ...] = setting(
        "--reference", "Text to draft from that is not in the prompt.", ()
    )
    reading: Reading = Reading()  # Of the references.

    @property
    def has_caches(self) -> bool:
        return bool(self.static or self.dynamic)

    def baseline_for(self, speculations: Mapping[str, Speculation]) -> Baseline | None:
        """Choose the first way to draft that uses any of these, to run once more without them."""
        for name, choice in speculations.items():
            used = {
                "-lcs": self.static and choice.uses("static_cache"),
                "-lcd": self.dynamic and choice.uses("static_cache"),  # Caches are read alike.
                "--reference": self.references and choice.uses("reference"),
            }
            if flags := [flag for flag, is_used in used.items() if is_used]:
                return Baseline(name, flags)
        return None


def warn_of_unused(speculations: Collection[Speculation], files: DraftFiles) -> None:
    """Name the options that none of the chosen methods reads.

    They are no error, since users compare by "the same run with --spec-type none".
    """
    given = {name: flag_of(name) for choice in speculations for name in choice.given}
    given |= {"static_cache": "-lcs"} if files.static else {}
    given |= {"reference": "--reference"} if files.references else {}
    if unused := [
        flag
        for name, flag in given.items()
        if not any(choice.uses(name) for choice in speculations)
    ]:
        names = ",".join(dict.fromkeys(choice.spec_type for choice in speculations))
        logging.getLogger("lookup").warning(
            f"--spec-type {names} does not use {', '.join(unused)}."
        )


# In place of the clock: the seconds of a pass, by its tokens and by whether a drafter runs it.
ModelledSeconds = Callable[[int, bool], float]
