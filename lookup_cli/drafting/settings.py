"""How to draft. Flags, config files and the Python API all end up here."""

import shlex
from dataclasses import dataclass, fields

from lookup_base.errors import UsageError
from lookup_cli.drafting.catalog import ALIASES, METHODS, USUAL_DRAFT, Method

MAX_DRAFT = 2048
MAX_BRANCHES = 256  # llama.cpp's most sequences.
_USUAL_LOOKAHEAD = (3, 5, 3)


@dataclass(frozen=True, kw_only=True)
class Speculation:
    """A drafting method and its settings. None leaves a setting to the method."""

    spec_type: str = "auto"
    draft_n_max: int | None = None
    draft_n_min: int | None = None
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None
    draft_model: str | None = None
    draft_repo: str | None = None
    draft_gpu_layers: str | None = None
    draft_batch_size: int | None = None
    draft_p_min: float | None = None
    draft_top_k: int | None = None
    draft_steps: int | None = None
    draft_verify_size: int | None = None
    lookahead_window: int | None = None
    lookahead_ngram: int | None = None
    lookahead_verify: int | None = None
    context_min_sample: tuple[int, ...] | None = None
    context_min_percent: tuple[int, ...] | None = None
    dynamic_min_sample: tuple[int, ...] | None = None
    dynamic_min_percent: tuple[int, ...] | None = None
    static_min_sample: int | None = None
    static_min_percent: int | None = None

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
        return self.spec_type == "draft-model" or (
            self.spec_type == "auto" and self.has_draft_model
        )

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
    def is_tree(self) -> bool:
        """Whether branches were asked for. `auto` may add them unasked."""
        return self.spec_type == "lookahead" or (
            self.has_tree_shape and (self.draft_top_k or 1) > 1
        )

    @property
    def lookahead_shape(self) -> tuple[int, int, int]:
        window, ngram, verify = _USUAL_LOOKAHEAD
        return (
            self.lookahead_window or window,
            self.lookahead_ngram or ngram,
            self.lookahead_verify or verify,
        )

    @property
    def max_length(self) -> int:
        """The most tokens along one branch of a draft."""
        if self.spec_type == "lookahead":
            return self.lookahead_shape[1] - 1
        if self.has_tree_shape and self.draft_steps:
            return self.draft_steps
        return self.method.default_length if self.draft_n_max is None else self.draft_n_max

    @property
    def max_nodes(self) -> int:
        """The most tokens in a draft, all branches together."""
        if self.spec_type == "lookahead":
            window, ngram, verify = self.lookahead_shape
            return max(ngram - 2, 0) + (window - 1 + verify) * (ngram - 1)
        if self.has_tree_shape and self.draft_verify_size:
            return self.draft_verify_size
        if self.method.reads_cost:
            return max(self.max_length, USUAL_DRAFT)
        width = (self.draft_top_k or 1) if self.has_tree_shape else 1
        return min(MAX_DRAFT, self.max_length * width)

    @property
    def max_branches(self) -> int:
        if self.spec_type == "lookahead":
            window, _, verify = self.lookahead_shape
            return min(MAX_BRANCHES, window + verify)
        return min(MAX_BRANCHES, self.max_nodes) if self.is_tree else 1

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
_RANGES: dict[str, tuple[float, float]] = {
    "draft_n_max": (0, MAX_DRAFT),
    "draft_n_min": (0, MAX_DRAFT),
    "prompt_lookup_min": (1, MAX_DRAFT),
    "prompt_lookup_max": (1, MAX_DRAFT),
    "draft_batch_size": (1, 1 << 24),
    "draft_p_min": (0.0, 1.0),
    "draft_top_k": (1, MAX_BRANCHES),
    "draft_steps": (1, MAX_DRAFT),
    "draft_verify_size": (1, MAX_DRAFT),
    "lookahead_window": (1, MAX_DRAFT),
    "lookahead_ngram": (1, MAX_DRAFT),
    "lookahead_verify": (1, MAX_DRAFT),
    "min_sample": (1, 2**31 - 1),
    "min_percent": (0, 100),
}


def flag_of(name: str) -> str:
    prefix = "--spec-" if name.startswith("draft_") else "--"
    return _SHORT_FLAGS.get(name) or prefix + name.replace("_", "-")


def check_setting(name: str, value: object, subject: str) -> None:
    """Refuse a value out of range, under the name by which the user gave it."""
    if name in _NAMES:
        return
    low, high = next(limits for suffix, limits in _RANGES.items() if name.endswith(suffix))
    by_key_length = name.startswith(("context_", "dynamic_"))
    if by_key_length and not (isinstance(value, tuple) and len(value) == 4):
        raise UsageError(f"{subject}: needs four numbers, for keys of 1, 2, 3 and 4 tokens")
    kinds = (int, float) if isinstance(high, float) else (int,)
    for number in value if by_key_length and isinstance(value, tuple) else (value,):
        if type(number) not in kinds or not low <= number <= high:
            kind = "a number" if float in kinds else "a whole number"
            raise UsageError(f"{subject}: {number!r} is not {kind} from {low} to {high}")


PLAIN = Speculation(spec_type="none")
