"""Which model to run, and how. Light enough for `--help` to import."""

import math
import os
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, NamedTuple

from cache_formats.support.errors import FieldError, UsageError
from lookup_cli.base.limits import parse_size
from lookup_cli.llama.cores import default_threads

DEFAULT_REPO = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_CONTEXT = 8192
MAX_CONTEXT = 1 << 24
MAX_THREADS = 512
DEFAULT_PARALLEL, MAX_PARALLEL = 8, 128
# llama.cpp's samplers in their usual order, and those that we have only in their state of rest.
USUAL_SAMPLERS = ("penalties", "top_k", "top_p", "min_p", "temperature")
SAMPLERS = (*USUAL_SAMPLERS, "infill")
IDLE_SAMPLERS = ("dry", "top_n_sigma", "typ_p", "typical_p", "xtc")
# ggml's type ids.
CACHE_TYPES = {
    "f32": 0,
    "f16": 1,
    "bf16": 30,
    "q8_0": 8,
    "q4_0": 2,
    "q4_1": 3,
    "iq4_nl": 20,
    "q5_0": 6,
    "q5_1": 7,
}


@dataclass(frozen=True, kw_only=True)
class Engine:
    """llama.cpp's settings. Sizes of 0 and thread counts of None are chosen for you."""

    ctx_size: int = 0
    batch_size: int = 2048
    ubatch_size: int = 512
    threads: int | None = None
    threads_batch: int | None = None
    gpu_layers: int | str = "auto"
    mmap: bool = True
    flash_attn: str = "auto"
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    exact: bool = False
    kernels: str = "auto"
    packing: str = "auto"
    mlock: bool = False
    prompt_cache: str | os.PathLike[str] | None = None
    prompt_cache_size: str | int = "8G"
    cache_ram: int = -1  # In MiB.

    def __post_init__(self) -> None:
        _check_numbers(self)
        check_range("-c", self.ctx_size, 0, MAX_CONTEXT)
        check_range("-b", self.batch_size, 1, MAX_CONTEXT)
        check_range("-ub", self.ubatch_size, 1, MAX_CONTEXT)
        check_range("-t", self.threads or 0, -1, MAX_THREADS)
        check_range("-tb", self.threads_batch or 0, -1, MAX_THREADS)
        check_choice("-fa", self.flash_attn, ("on", "off", "auto"))
        check_choice("--kernels", self.kernels, ("auto", "own", "llama"))
        check_choice("--packing", self.packing, ("auto", "wide", "compact", "none"))
        if self.kernels == "llama" and self.packing != Engine.packing:
            raise UsageError("--packing: is for our kernels, which --kernels llama turns off")
        check_choice("-ctk", self.cache_type_k, tuple(CACHE_TYPES))
        check_choice("-ctv", self.cache_type_v, tuple(CACHE_TYPES))
        layers_of("-ngl", self.gpu_layers)
        check_range("--cache-ram", self.cache_ram, -1, 1 << 30)
        parse_size("--prompt-cache-size", self.prompt_cache_size)
        if self.prompt_cache is None and self.prompt_cache_size != Engine.prompt_cache_size:
            raise UsageError("--prompt-cache-size: bounds a folder; give --prompt-cache DIR")
        if self.prompt_cache == "" or not isinstance(self.prompt_cache, str | os.PathLike | None):
            raise UsageError(f"--prompt-cache: {self.prompt_cache!r:.60} is not a folder's name")
        if self.flash_attn == "off" and self.exact:
            raise UsageError("--exact needs flash attention, which -fa off forbids")
        if self.flash_attn == "off" and self.cache_type_v not in ("f32", "f16", "bf16"):
            raise UsageError(
                f"-ctv {self.cache_type_v} needs flash attention, which -fa off forbids"
            )

    @property
    def has_chosen_threads(self) -> bool:
        return max(self.threads or 0, self.threads_batch or 0) > 0

    @property
    def num_threads(self) -> int:
        return threads_or_cores(self.threads)

    @property
    def num_batch_threads(self) -> int:
        return threads_or_cores(self.threads_batch, self.threads)


# Each numeric field's flag and range.
_SAMPLING_RANGES = {
    "temperature": ("--temp", -1e6, 1e6),
    "top_k": ("--top-k", -1, 2**31 - 1),
    "top_p": ("--top-p", 0, 1),
    "min_p": ("--min-p", 0, 1),
    "repeat_penalty": ("--repeat-penalty", 1e-6, 1e6),
    "presence_penalty": ("--presence-penalty", -1e6, 1e6),
    "frequency_penalty": ("--frequency-penalty", -1e6, 1e6),
    "repeat_last_n": ("--repeat-last-n", -1, MAX_CONTEXT),
    "seed": ("--seed", -1, 2**32 - 1),
}


class SamplingValues(NamedTuple):
    """A value for every setting. The defaults are llama.cpp's."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_last_n: int = 64
    seed: int = -1
    ignore_eos: bool = False


DEFAULT_SAMPLING = SamplingValues()


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a token is picked. A seed of -1 is a random one.

    None takes the model's own setting if it has one, and else llama.cpp's default.
    """

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_last_n: int | None = None
    seed: int | None = None
    ignore_eos: bool | None = None

    def __post_init__(self) -> None:
        _check_numbers(self)
        for name, (flag, low, high) in _SAMPLING_RANGES.items():
            if (value := getattr(self, name)) is not None:
                check_range(flag, value, low, high, field=name)

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def values(self) -> SamplingValues:
        return SamplingValues(**self.given)

    def over(self, other: "Sampling") -> "Sampling":
        """Return these settings, with the other's in place of those that are None."""
        return replace(other, **self.given)

    @property
    def has_seed(self) -> bool:
        return self.seed not in (None, -1, 2**32 - 1)  # To llama.cpp the last two are one number.


def whole_number(name: str, value: Any) -> int:
    if not _is_number(value) or value % 1:
        raise FieldError(name, f"{value!r:.60} is not a whole number")
    return int(value)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _check_numbers(settings: Any) -> None:
    """The Python API lets any value in, and llama.cpp would fail on it much later."""
    for field in fields(settings):
        value = getattr(settings, field.name)
        if value is None and field.default is None:
            continue
        if field.type in (int, int | None):
            object.__setattr__(settings, field.name, whole_number(field.name, value))
        elif field.type == float | None and not _is_number(value):
            raise FieldError(field.name, f"{value!r:.60} is not a number")


def check_range(flag: str, value: float, low: float, high: float, *, field: str = "") -> None:
    if not low <= value <= high:
        raise FieldError(field or flag, f"{value} is not from {low:.10g} to {high:.10g}", flag)


def check_choice(flag: str, value: str, choices: tuple[str, ...], *, field: str = "") -> None:
    if value not in choices:
        raise FieldError(field or flag, f"{value!r:.60} is not one of {', '.join(choices)}", flag)


def layers_of(flag: str, value: int | str) -> int:
    """Read a number of GPU layers. A negative one means all."""
    try:
        return -1 if value in ("auto", "all") else max(-1, min(int(value), 1 << 20))
    except (ValueError, TypeError):
        raise UsageError(f"{flag}: {value!r} is not a number, 'auto' or 'all'") from None


def round_context(size: int) -> int:
    """llama.cpp rounds a context up to a multiple of 256."""
    return math.ceil(size / 256) * 256


def threads_or_cores(*choices: int | None) -> int:
    """Return the first positive choice, or else the fast physical cores that we may run on."""
    return next((choice for choice in choices if choice and choice > 0), None) or default_threads()
