"""Which model to run, and how. Light enough for `--help` to import."""

import math
import os
import re
from dataclasses import dataclass, replace
from functools import partial

from cache_formats.support.errors import FieldError, UsageError
from lookup_cli.base.limits import parse_size
from lookup_cli.base.settings import Settings, setting
from lookup_cli.llama.cores import default_threads
from lookup_cli.llama.model_changes import ModelChanges, RopeSettings
from lookup_cli.llama.placement_settings import PlacementSettings

DEFAULT_REPO = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_CONTEXT, SERVERS_CONTEXT = 8192, 32768
MAX_CONTEXT = 1 << 24
MAX_THREADS = 512
MAX_DRAFT, MAX_BRANCHES = 2048, 256  # The latter is llama.cpp's limit on sequences in a batch.
DEFAULT_PARALLEL, MAX_PARALLEL = 8, 128
MAX_BREAKERS = 32  # Each takes a search of the vocabulary.
# llama.cpp's samplers, by their letters.
SAMPLERS = {
    "e": "penalties", "d": "dry", "s": "top_n_sigma", "k": "top_k", "y": "typ_p", "p": "top_p",
    "m": "min_p", "x": "xtc", "t": "temperature", "i": "infill", "a": "adaptive_p",
}  # fmt: skip
SWITCH = ("on", "off", "auto")
POOLINGS = ("none", "mean", "cls", "last", "rank")  # In the order of llama.cpp's ids.
FLOAT_CACHES = ("f32", "f16", "bf16")  # The other types are quantized.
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


_PROMPTS = "Many prompts"
FURTHER_SAMPLERS = "Further samplers"
_further = partial(setting, panel=FURTHER_SAMPLERS)
_THREADS, _ANY = (-1, MAX_THREADS), (-1e6, 1e6)


@dataclass(frozen=True, kw_only=True)
class Engine(ModelChanges, PlacementSettings):
    """llama.cpp's settings. Sizes of 0 and thread counts of None are chosen for you."""

    PANEL = "Engine"

    ctx_size: int = setting(
        "-c --ctx-size",
        "Context size. 0 is the model's own, up to 8,192 or what the prompt needs; "
        "for `serve`, up to 32,768 as far as memory allows.",
        0,
        bounds=(0, MAX_CONTEXT),
    )
    batch_size: int = setting(
        "-b --batch-size", "Most tokens in a step.", 2048, bounds=(1, MAX_CONTEXT)
    )
    ubatch_size: int = setting(
        "-ub --ubatch-size", "Most tokens computed at once.", 512, bounds=(1, MAX_CONTEXT)
    )
    threads: int | None = setting(
        "-t --threads", usual="the fast cores that are free", bounds=_THREADS
    )
    threads_batch: int | None = setting(
        "-tb --threads-batch", "Threads for batches.", usual="-t", bounds=_THREADS
    )
    mmap: bool = setting("--mmap/--no-mmap", "Map the model's file.", True)
    flash_attn: str = setting("-fa --flash-attn", "Flash attention.", "auto", choices=SWITCH)
    cache_type_k: str = setting(
        "-ctk --cache-type-k",
        "Type of the KV cache's keys.",
        "f16",
        metavar="TYPE",
        choices=(*CACHE_TYPES,),
    )
    cache_type_v: str = setting(
        "-ctv --cache-type-v", "Type of its values.", "f16", metavar="TYPE", choices=(*CACHE_TYPES,)
    )
    exact: bool = setting(
        "--exact", "Make llama.cpp's kernels exact on K-quants too, at some cost in speed.", False
    )
    kernels: str = setting(
        "--kernels",
        "Ours, with cheap and exact drafts, or llama.cpp's. auto takes ours where they run.",
        "auto",
        choices=("auto", "own", "llama"),
    )
    packing: str = setting(
        "--packing",
        "How our kernels hold the weights, which changes no answer. wide takes more "
        "memory for IQ1 to IQ3, compact keeps the file's size, and none copies nothing.",
        "auto",
        choices=("auto", "wide", "compact", "none"),
    )
    mlock: bool = setting("--mlock", "Keep the weights from being swapped out.", False)
    check_tensors: bool = setting("--check-tensors", "Refuse weights that are no numbers.", False)
    swa_full: bool = setting(
        "--swa-full", "Keep every cell of sliding layers, so that any prefix is reused.", False
    )
    # Only a number that the user chose lets requests share steps at the cost of exactness.
    parallel: int | None = setting(
        "-np --parallel --max-num-seqs",
        "Answers at once.",
        usual=DEFAULT_PARALLEL,
        bounds=(1, MAX_PARALLEL),
        panel=_PROMPTS,
    )
    prompt_cache: str | os.PathLike[str] | None = setting(
        "--prompt-cache",
        "Keep prompts' KV state here, so that none is read twice. It holds your text.",
        metavar="DIR",
        panel=_PROMPTS,
    )
    prompt_cache_size: str | int = setting(
        "--prompt-cache-size", "The most that DIR may take.", "8G", metavar="SIZE", panel=_PROMPTS
    )
    cache_ram: int = setting(
        "--cache-ram -cram",
        "Memory for the idle texts of a hybrid model, or on llama.cpp's kernels. "
        "-1 is a quarter of what is free, up to 4,096.",
        -1,
        metavar="MIB",
        bounds=(-1, 1 << 30),
        panel=_PROMPTS,
    )

    def __post_init__(self) -> None:
        if self.parallel == -1:  # To llama-server that is "auto".
            object.__setattr__(self, "parallel", None)
        super().__post_init__()
        if self.kernels == "llama" and self.packing != Engine.packing:
            raise UsageError("--packing: is for our kernels, which --kernels llama turns off")
        parse_size("--prompt-cache-size", self.prompt_cache_size)
        if self.prompt_cache is None and self.prompt_cache_size != Engine.prompt_cache_size:
            raise UsageError("--prompt-cache-size: bounds a folder; give --prompt-cache DIR")
        if self.prompt_cache == "" or not isinstance(self.prompt_cache, str | os.PathLike | None):
            raise UsageError(f"--prompt-cache: {self.prompt_cache!r:.60} is not a folder's name")
        if self.flash_attn == "off" and self.exact:
            raise UsageError("--exact needs flash attention, which -fa off forbids")
        if self.flash_attn == "off" and self.cache_type_v not in FLOAT_CACHES:
            raise UsageError(
                f"-ctv {self.cache_type_v} needs flash attention, which -fa off forbids"
            )

    def for_a_drafter(self, *, is_head: bool) -> "Engine":
        """Without what is meant for the main model's tensors. A head shares its positions."""
        kept = RopeSettings.settings() if is_head else ()
        names = [name for name in ModelChanges.settings() if name not in kept]
        names += "override_tensors", "cpu_moe", "n_cpu_moe", "n_cpu_ffn"
        return replace(self, **{name: getattr(Engine, name) for name in names})

    @property
    def has_chosen_threads(self) -> bool:
        return max(self.threads or 0, self.threads_batch or 0) > 0

    @property
    def max_parallel(self) -> int:
        return self.parallel or DEFAULT_PARALLEL

    @property
    def num_threads(self) -> int:
        return threads_or_cores(self.threads)

    @property
    def num_batch_threads(self) -> int:
        return threads_or_cores(self.threads_batch, self.threads)


@dataclass(frozen=True, kw_only=True)
class Sampling(Settings):
    """How a token is picked. `llama/sampling.py` applies these.

    None takes the model's own setting if it has one, and else llama.cpp's usual one.
    """

    PANEL = "Sampling"

    temperature: float | None = setting(
        "--temp --temperature", "0 is greedy.", usual=0.8, bounds=_ANY, gguf_key="temp"
    )
    top_k: int | None = setting(
        "--top-k", "0 is off.", usual=40, bounds=(-1, 2**31 - 1), gguf_key="top_k"
    )
    top_p: float | None = setting(
        "--top-p", "1 is off.", usual=0.95, bounds=(0, 1), gguf_key="top_p"
    )
    min_p: float | None = setting(
        "--min-p", "0 is off.", usual=0.05, bounds=(0, 1), gguf_key="min_p"
    )
    repeat_penalty: float | None = setting(
        "--repeat-penalty",
        "1 is off.",
        usual=1.0,
        bounds=(1e-6, 1e6),
        api_names=("repetition_penalty",),
        gguf_key="penalty_repeat",
    )
    presence_penalty: float | None = setting(
        "--presence-penalty", "0 is off.", usual=0.0, bounds=_ANY
    )
    frequency_penalty: float | None = setting(
        "--frequency-penalty", "0 is off.", usual=0.0, bounds=_ANY
    )
    repeat_last_n: int | None = setting(
        "--repeat-last-n",
        "Generated tokens that penalties look at. -1 is all.",
        usual=64,
        bounds=(-1, MAX_CONTEXT),
        gguf_key="penalty_last_n",
    )
    seed: int | None = setting("--seed -s", "-1 is random.", usual=-1, bounds=(-1, 2**32 - 1))
    ignore_eos: bool | None = setting("--ignore-eos", "Never pick an end token.", usual=False)
    samplers: tuple[str, ...] | None = _further(
        "--samplers --sampler-seq --sampling-seq",
        "The samplers that apply, in order: by name, or a letter for each.",
        usual=(
            "penalties",
            "dry",
            "top_n_sigma",
            "top_k",
            "typ_p",
            "top_p",
            "min_p",
            "xtc",
            "temperature",
        ),
        metavar="NAME;...",
        gguf_key="sequence",
    )
    min_keep: int | None = _further(
        "--min-keep", "The fewest tokens that a sampler leaves.", usual=0, bounds=(0, 2**31 - 1)
    )
    typical_p: float | None = _further(
        "--typical --typical-p", "1 is off.", usual=1.0, bounds=(0, 1), api_names=("typ_p",)
    )
    top_n_sigma: float | None = _further(
        "--top-n-sigma --top-nsigma", "-1 is off.", usual=-1.0, bounds=(-1, 1e6)
    )
    xtc_probability: float | None = _further(
        "--xtc-probability",
        "How often the likeliest tokens are left out. 0 is off.",
        usual=0.0,
        bounds=(0, 1),
        gguf_key="xtc_probability",
    )
    xtc_threshold: float | None = _further(
        "--xtc-threshold", usual=0.1, bounds=(0, 1), gguf_key="xtc_threshold"
    )
    dry_multiplier: float | None = _further(
        "--dry-multiplier", "The penalty for repeating a passage. 0 is off.", usual=0.0, bounds=_ANY
    )
    dry_base: float | None = _further("--dry-base", usual=1.75, bounds=(1, 1e6))
    dry_allowed_length: int | None = _further(
        "--dry-allowed-length", usual=2, bounds=(0, MAX_CONTEXT)
    )
    dry_penalty_last_n: int | None = _further(
        "--dry-penalty-last-n",
        "Tokens that DRY looks at, the prompt's among them. -1 is all.",
        usual=64,
        bounds=(-1, MAX_CONTEXT),
    )
    dry_sequence_breakers: tuple[str, ...] | None = _further(
        "--dry-sequence-breaker",
        "A text that ends a passage, or none.",
        usual=("\n", ":", '"', "*"),
        metavar="TEXT",
    )
    dynatemp_range: float | None = _further(
        "--dynatemp-range",
        "How far entropy moves the temperature. 0 is off.",
        usual=0.0,
        bounds=(0, 1e6),
    )
    dynatemp_exponent: float | None = _further("--dynatemp-exp", usual=1.0, bounds=(0, 1e6))
    adaptive_target: float | None = _further(
        "--adaptive-target",
        "The probability that the sampler adaptive_p aims at, if --samplers lists it. -1 is off.",
        usual=-1.0,
        bounds=(-1, 1),
    )
    adaptive_decay: float | None = _further("--adaptive-decay", usual=0.9, bounds=(0, 0.99))
    mirostat: int | None = _further(
        "--mirostat",
        "Its version, which then replaces all samplers but the temperature. 0 is off.",
        usual=0,
        bounds=(0, 2),
        gguf_key="mirostat",
    )
    mirostat_eta: float | None = _further(
        "--mirostat-lr", usual=0.1, bounds=(0, 1e6), gguf_key="mirostat_eta"
    )
    mirostat_tau: float | None = _further(
        "--mirostat-ent", usual=5.0, bounds=(0, 1e6), gguf_key="mirostat_tau"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.samplers is not None:
            object.__setattr__(self, "samplers", _sampler_names(self.samplers) or None)
        if len(self.dry_sequence_breakers or ()) > MAX_BREAKERS:
            raise FieldError(
                "dry_sequence_breakers", f"has over {MAX_BREAKERS} texts", "--dry-sequence-breaker"
            )

    @property
    def is_greedy(self) -> bool:
        """Whether no seed changes a token."""
        is_usual = self.samplers is None or "temperature" in self.samplers
        return (
            self.temperature == 0 and is_usual and not (self.xtc_probability or self.dynatemp_range)
        )

    def over(self, other: "Sampling") -> "Sampling":
        """Return these settings, with the other's in place of those that are None."""
        return replace(other, **self.given)

    @property
    def has_seed(self) -> bool:
        return self.seed not in (None, -1, 2**32 - 1)  # To llama.cpp the last two are one number.


def _sampler_names(lists: tuple[str, ...]) -> tuple[str, ...]:
    """("top-k;Temp",) and ("kt",) both give ("top_k", "temperature")."""
    known = {name.replace("_", ""): name for name in SAMPLERS.values()}
    known |= {"nucleus": "top_p", "temp": "temperature", "typ": "typ_p", "typicalp": "typ_p"}
    names: list[str] = []
    for word in re.findall(r"[^;,\s]+", ";".join(lists).lower()):
        if name := known.get(re.sub("[-_]", "", word)):
            names.append(name)
        elif set(word) <= SAMPLERS.keys() and len(set(word)) == len(word):
            names += map(SAMPLERS.__getitem__, word)
        else:
            cause = f"{word!r:.60} is not one of {', '.join(SAMPLERS.values())}"
            raise FieldError("samplers", cause, "--samplers")
        if len(names) > 2 * len(SAMPLERS):
            raise FieldError("samplers", f"has over {2 * len(SAMPLERS)} names", "--samplers")
    return tuple(names)


def round_context(size: int) -> int:
    """llama.cpp rounds a context up to a multiple of 256."""
    return math.ceil(size / 256) * 256


def threads_or_cores(*choices: int | None) -> int:
    """Return the first positive choice, or else the fast physical cores that we may run on."""
    return next((choice for choice in choices if choice and choice > 0), None) or default_threads()
