"""Where a model's tensors go, in llama.cpp's flags. Light enough for `--help` to import."""

import math
import re
from dataclasses import dataclass

from cache_formats.support.errors import UsageError
from lookup_cli.base.settings import Settings, setting

GPUS = "GPUs"
ALL_LAYERS = -1
MAX_DEVICES = 16  # llama.cpp's limit.
SPLIT_MODES = ("none", "layer", "row", "tensor")  # In the order of llama.cpp's numbers.
CPU = "CPU"  # The name of its memory.
EXPERTS, _DENSE = r"ffn_(up|down|gate|gate_up)_(ch)?exps", r"ffn_(up|down|gate)\."
_LAYERS = (0, 4096)


@dataclass(frozen=True, kw_only=True)
class PlacementSettings(Settings):
    gpu_layers: int | str = setting(
        "-ngl --gpu-layers --n-gpu-layers",
        "Layers on the GPUs: a number, all, or auto for as many as fit.",
        "auto",
        metavar="N",
        panel=GPUS,
    )
    fit: str = setting(
        "--fit -fit",
        "Fit the context and the layers to the GPUs' memory, where no flag gives them.",
        "on",
        choices=("on", "off"),
        panel=GPUS,
    )
    fit_target: str | int = setting(
        "--fit-target -fitt",
        "Memory that --fit leaves free, on all GPUs or on each.",
        "1024",
        metavar="MIB,...",
        panel=GPUS,
    )
    fit_ctx: int = setting(
        "--fit-ctx -fitc",
        "The least context that --fit chooses.",
        4096,
        bounds=(1, 1 << 32),
        panel=GPUS,
    )
    devices: str | None = setting(
        "--device -dev", "The GPUs to use, or none.", usual="all", metavar="NAME,...", panel=GPUS
    )
    override_tensors: tuple[str, ...] = setting(
        "-ot --override-tensor",
        "Put the tensors whose names match on the CPU, or on a GPU.",
        (),
        metavar="REGEX=DEVICE,...",
        panel=GPUS,
    )
    cpu_moe: bool = setting("--cpu-moe -cmoe", "Keep all experts on the CPU.", False, panel=GPUS)
    n_cpu_moe: int = setting(
        "--n-cpu-moe -ncmoe",
        "Keep those of the first N layers there.",
        0,
        bounds=_LAYERS,
        panel=GPUS,
    )
    n_cpu_ffn: int = setting(
        "--n-cpu-ffn -ncffn",
        "Likewise, a dense model's feed-forward weights.",
        0,
        bounds=_LAYERS,
        panel=GPUS,
    )
    split_mode: str = setting(
        "-sm --split-mode",
        "How several GPUs share the model.",
        "layer",
        choices=SPLIT_MODES,
        panel=GPUS,
    )
    tensor_split: str | None = setting(
        "-ts --tensor-split",
        "Each GPU's share.",
        usual="by free memory",
        metavar="X,...",
        panel=GPUS,
    )
    main_gpu: int = setting(
        "-mg --main-gpu", "The one GPU of -sm none.", 0, bounds=(-1, MAX_DEVICES - 1), panel=GPUS
    )
    kv_offload: bool = setting(
        "--kv-offload/--no-kv-offload -kvo/-nkvo",
        "Keep a layer's KV cache on its GPU.",
        True,
        panel=GPUS,
    )
    op_offload: bool = setting(
        "--op-offload/--no-op-offload",
        "Let a GPU read long prompts with the CPU's weights.",
        True,
        panel=GPUS,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        layers_of("-ngl", self.gpu_layers)
        _ = self.margins, self.shares, self.tensor_overrides  # Reading them checks them.

    @property
    def margins(self) -> list[int]:
        """In bytes, for each device."""
        given = _numbers("--fit-target", self.fit_target)
        others = given[0] if len(given) == 1 else float(PlacementSettings.fit_target)
        return [int(mib * 2**20) for mib in (*given, *[others] * MAX_DEVICES)]

    @property
    def shares(self) -> tuple[float, ...]:
        return () if self.tensor_split is None else _numbers("-ts", self.tensor_split)

    @property
    def tensor_overrides(self) -> tuple[tuple[str, str], ...]:
        """Each is a pattern and a device. A tensor takes the first that matches."""
        found = [_override(it) for listed in self.override_tensors for it in listed.split(",")]
        found += [(rf"\.{EXPERTS}", CPU)] if self.cpu_moe else []
        for count, tensors in ((self.n_cpu_moe, EXPERTS), (self.n_cpu_ffn, _DENSE)):
            found += [(in_layer(layer, tensors), CPU) for layer in range(count)]
        return tuple(found)


def in_layer(layer: int, tensors: str) -> str:
    return rf"blk\.{layer}\.{tensors}"


def layers_of(flag: str, value: int | str) -> int:
    """Read a number of GPU layers. A negative one means all."""
    try:
        return ALL_LAYERS if value in ("auto", "all") else max(ALL_LAYERS, min(int(value), 1 << 20))
    except (ValueError, TypeError):
        raise UsageError(f"{flag}: {value!r} is not a number, 'auto' or 'all'") from None


def _numbers(flag: str, listed: object) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, re.split("[,/]+", str(listed))))
    except ValueError:
        numbers = ()
    if not (0 < len(numbers) <= MAX_DEVICES and all(0 <= it < math.inf for it in numbers)):
        raise UsageError(f"{flag}: {listed!r:.60} is not a number for each GPU, such as 3,1")
    return numbers


def _override(text: str) -> tuple[str, str]:
    pattern, equals, device = text.partition("=")
    if not (equals and device):
        raise UsageError(f"-ot: {text!r:.60} is not REGEX=DEVICE, such as exps=CPU")
    try:
        re.compile(pattern)
    except re.error as error:
        raise UsageError(f"-ot: {pattern!r:.60} is no regular expression: {error}") from None
    return pattern, device
