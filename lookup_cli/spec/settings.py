"""How to draft. Flags, config files and the Python API all end up here."""

import importlib
import shlex
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING

from cache_formats.support.errors import UsageError
from lookup_cli.llama.heads.kinds import HeadKind
from lookup_cli.spec.catalog import (
    ALIASES,
    DEFAULT_DRAFT,
    MAX_BRANCHES,
    MAX_DRAFT,
    METHODS,
    Method,
    MethodOptions,
    Setting,
    Size,
    setting,
    source_name,
)

if TYPE_CHECKING:
    from lookup_cli.base.drafts import Drafter
    from lookup_cli.spec.sources import Knowledge


@dataclass(frozen=True, kw_only=True)
class _CommonOptions:
    spec_type: str = "auto"
    draft_n_max: int | None = setting(0, MAX_DRAFT)
    draft_n_min: int | None = setting(0, MAX_DRAFT)
    draft_model: str | None = None
    draft_repo: str | None = None
    draft_gpu_layers: str | None = None
    draft_batch_size: int | None = setting(1, 1 << 24)
    draft_p_min: float | None = setting(0.0, 1.0)
    draft_top_k: int | None = setting(1, MAX_BRANCHES)
    draft_steps: int | None = setting(1, MAX_DRAFT)
    draft_verify_size: int | None = setting(1, MAX_DRAFT)


@dataclass(frozen=True, kw_only=True)
class Speculation(MethodOptions, _CommonOptions):
    """A drafting method and its settings. None leaves a setting to the method."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "spec_type", ALIASES.get(self.spec_type, self.spec_type))
        if self.spec_type not in METHODS:
            raise UsageError(f"--spec-type: {self.spec_type!r} is not one of {', '.join(METHODS)}")
        for name, value in self.given().items():
            check_setting(name, value, flag_of(name))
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
        """Whether the method reads this setting or kind of knowledge."""
        return name.startswith(self.method.uses) and (
            name not in _FOR_A_DRAFT_MODEL or self.uses_draft_model
        )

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
        for name, value in self.given().items():
            if self.uses(name):
                words += [
                    flag_of(name),
                    ",".join(map(str, value)) if isinstance(value, tuple) else str(value),
                ]
        return shlex.join(words)

    def given(self) -> dict[str, object]:
        values = {field.name: getattr(self, field.name) for field in fields(Speculation)[1:]}
        return {name: value for name, value in values.items() if value is not None}

    def _check_ordered(self, lower: str, upper: str) -> None:
        low, high = getattr(self, lower), getattr(self, upper)
        if low is not None and high and low > high:
            raise UsageError(f"{flag_of(lower)} {low} is above {flag_of(upper)} {high}")


_FOR_A_DRAFT_MODEL = ("draft_gpu_layers", "draft_batch_size", "draft_p_min")
_NAMES = {"draft_model": "-md", "draft_repo": "-hfd", "draft_gpu_layers": "-ngld"}
_SHORT_FLAGS = {**_NAMES, "max_nodes": "--spec-draft-n-max"}
SETTINGS: dict[str, Setting] = {
    field.name: field.metadata["setting"] for field in fields(Speculation) if field.metadata
}


def flag_of(name: str) -> str:
    prefix = "--spec-" if name.startswith("draft_") else "--"
    return _SHORT_FLAGS.get(name) or prefix + name.replace("_", "-")


def check_setting(name: str, value: object, subject: str) -> None:
    """Refuse a value out of range, under the name by which the user gave it."""
    if name not in SETTINGS:
        return
    low, high, by_key_length = SETTINGS[name].low, SETTINGS[name].high, SETTINGS[name].by_key_length
    if by_key_length and not (isinstance(value, tuple) and len(value) == 4):
        raise UsageError(f"{subject}: needs four numbers, for keys of 1, 2, 3 and 4 tokens")
    kinds = (int, float) if isinstance(high, float) else (int,)
    for number in value if by_key_length and isinstance(value, tuple) else (value,):
        if type(number) not in kinds or not low <= number <= high:
            kind = "a number" if float in kinds else "a whole number"
            raise UsageError(f"{subject}: {number!r} is not {kind} from {low} to {high}")


def make_drafter(speculation: Speculation, knowledge: "Knowledge") -> "Drafter":
    file, name = speculation.method.drafter.rsplit(".", 1)
    module = importlib.import_module(f"{__package__}.{file}")
    drafter: Drafter = getattr(module, name)(speculation, knowledge)
    return drafter


PLAIN = Speculation(spec_type="none")
