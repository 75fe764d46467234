"""Options for running a model: llama.cpp's engine and sampling flags."""

from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from lookup_cli.cli.options.common import TracksGiven
from lookup_cli.llama.settings import DEFAULT_SAMPLING, Engine, Sampling

_engine = partial(Option, rich_help_panel="Engine")
_sampling = partial(Option, rich_help_panel="Sampling")
Kernels = Annotated[
    str,
    _engine(
        "--kernels",
        metavar="auto|own|llama",
        help="Ours, with cheap and exact drafts, or llama.cpp's. auto takes ours where they run.",
    ),
]
_Temperature = Annotated[
    float, _sampling("--temp", "--temperature", metavar="X", help="Temperature. 0 is greedy.")
]


@dataclass(frozen=True)
class EngineOptions:
    ctx_size: Annotated[
        int,
        _engine(
            "-c",
            "--ctx-size",
            metavar="N",
            help="Context size. 0 is the model's own, up to 8,192 or what the prompt needs; "
            "for `serve`, up to 32,768 as far as memory allows.",
        ),
    ] = Engine.ctx_size
    batch_size: Annotated[
        int, _engine("-b", "--batch-size", metavar="N", help="Most tokens in a step.")
    ] = Engine.batch_size
    ubatch_size: Annotated[
        int, _engine("-ub", "--ubatch-size", metavar="N", help="Most tokens computed at once.")
    ] = Engine.ubatch_size
    threads: Annotated[
        int | None,
        _engine("-t", "--threads", metavar="N", help="[default: the fast cores that are free]"),
    ] = None
    threads_batch: Annotated[
        int | None,
        _engine("-tb", "--threads-batch", metavar="N", help="Threads for batches. [default: -t]"),
    ] = None
    gpu_layers: Annotated[
        str,
        _engine(
            "-ngl",
            "--gpu-layers",
            "--n-gpu-layers",
            metavar="N",
            help="Layers on the GPU: a number, auto or all.",
        ),
    ] = "auto"
    mmap: Annotated[bool, _engine("--mmap/--no-mmap", help="Map the model's file.")] = Engine.mmap
    flash_attn: Annotated[
        str, _engine("-fa", "--flash-attn", metavar="on|off|auto", help="Flash attention.")
    ] = Engine.flash_attn
    cache_type_k: Annotated[
        str, _engine("-ctk", "--cache-type-k", metavar="TYPE", help="Type of the KV cache's keys.")
    ] = Engine.cache_type_k
    cache_type_v: Annotated[
        str, _engine("-ctv", "--cache-type-v", metavar="TYPE", help="Type of its values.")
    ] = Engine.cache_type_v
    exact: Annotated[
        bool,
        _engine(
            "--exact",
            help="Make llama.cpp's kernels exact on K-quants too, at some cost in speed.",
        ),
    ] = False
    kernels: Kernels = Engine.kernels
    packing: Annotated[
        str,
        _engine(
            "--packing",
            metavar="auto|wide|compact|none",
            help="How our kernels hold the weights, which changes no answer. wide takes more "
            "memory for IQ1 to IQ3, compact keeps the file's size, and none copies nothing.",
        ),
    ] = Engine.packing
    mlock: Annotated[bool, _engine("--mlock", help="Keep the weights from being swapped out.")] = (
        False
    )

    def engine(self) -> Engine:
        return Engine(**asdict(self))


@dataclass(frozen=True)
class CachingEngineOptions(EngineOptions):
    prompt_cache: Annotated[
        Path | None,
        _engine(
            "--prompt-cache",
            metavar="DIR",
            help="Keep prompts' KV state here, so that none is read twice. It holds your text.",
        ),
    ] = None
    prompt_cache_size: Annotated[
        str, _engine("--prompt-cache-size", metavar="SIZE", help="The most that DIR may take.")
    ] = str(Engine.prompt_cache_size)
    cache_ram: Annotated[
        int,
        _engine(
            "-cram",
            "--cache-ram",
            metavar="MIB",
            help="Memory for the idle texts of a hybrid model, or on llama.cpp's kernels. "
            "-1 is a quarter of what is free, up to 4,096.",
        ),
    ] = Engine.cache_ram


@dataclass(frozen=True)
class SamplingOptions(TracksGiven):
    temperature: _Temperature = DEFAULT_SAMPLING.temperature
    seed: Annotated[int, _sampling("-s", "--seed", metavar="N", help="-1 is random.")] = (
        DEFAULT_SAMPLING.seed
    )
    top_k: Annotated[int, _sampling("--top-k", metavar="N", help="0 is off.")] = (
        DEFAULT_SAMPLING.top_k
    )
    top_p: Annotated[float, _sampling("--top-p", metavar="X", help="1 is off.")] = (
        DEFAULT_SAMPLING.top_p
    )
    min_p: Annotated[float, _sampling("--min-p", metavar="X", help="0 is off.")] = (
        DEFAULT_SAMPLING.min_p
    )
    repeat_penalty: Annotated[
        float, _sampling("--repeat-penalty", metavar="X", help="1 is off.")
    ] = DEFAULT_SAMPLING.repeat_penalty
    presence_penalty: Annotated[
        float, _sampling("--presence-penalty", metavar="X", help="0 is off.")
    ] = DEFAULT_SAMPLING.presence_penalty
    frequency_penalty: Annotated[
        float, _sampling("--frequency-penalty", metavar="X", help="0 is off.")
    ] = DEFAULT_SAMPLING.frequency_penalty
    repeat_last_n: Annotated[
        int,
        _sampling(
            "--repeat-last-n",
            metavar="N",
            help="Generated tokens that penalties look at. -1 is all.",
        ),
    ] = DEFAULT_SAMPLING.repeat_last_n
    ignore_eos: Annotated[bool, _sampling("--ignore-eos", help="Never pick an end token.")] = False

    def sampling(self) -> Sampling:
        return Sampling(**{name: getattr(self, name) for name in self._given})


@dataclass(frozen=True)
class GreedySamplingOptions(SamplingOptions):
    temperature: _Temperature = 0.0

    def sampling(self) -> Sampling:
        return super().sampling().over(Sampling(temperature=self.temperature))
