"""How to draft. Flags, config files and the Python API all end up here."""

import shlex
from dataclasses import dataclass, fields

from cache_formats.errors import UsageError
from lookup_cli.drafting.catalog import ALIASES, EXACT_DRAFT, METHODS, Method

MAX_DRAFT = 2048


@dataclass(frozen=True, kw_only=True)
class Speculation:
    """A drafting method and its settings. None leaves a setting to the method."""

    spec_type: str = "auto"
    draft_n_max: int | None = None
    draft_n_min: int | None = None
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None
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
        self._check_ordered("draft_n_min", "max_length")
        self._check_ordered("prompt_lookup_min", "prompt_lookup_max")

    @property
    def method(self) -> Method:
        return METHODS[self.spec_type]

    @property
    def max_length(self) -> int:
        """The most tokens along one branch of a draft."""
        return self.method.default_length if self.draft_n_max is None else self.draft_n_max

    @property
    def max_nodes(self) -> int:
        """The most tokens in a draft, all branches together."""
        return max(self.max_length, EXACT_DRAFT) if self.method.reads_cost else self.max_length

    def as_flags(self) -> str:
        words = ["--spec-type", self.spec_type]
        for name, value in self.given().items():
            if name.startswith(self.method.uses):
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


_RANGES = {
    "draft_n_max": (0, MAX_DRAFT),
    "draft_n_min": (0, MAX_DRAFT),
    "prompt_lookup_min": (1, MAX_DRAFT),
    "prompt_lookup_max": (1, MAX_DRAFT),
    "min_sample": (1, 2**31 - 1),
    "min_percent": (0, 100),
}


def flag_of(name: str) -> str:
    if name == "max_length":
        name = "draft_n_max"
    return ("--spec-" if name.startswith("draft_") else "--") + name.replace("_", "-")


def check_setting(name: str, value: object, subject: str) -> None:
    """Refuse a value out of range, under the name by which the user gave it."""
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
