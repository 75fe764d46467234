"""What llama.cpp is told about where a model's tensors go."""

import ctypes
from dataclasses import dataclass
from typing import Any, Self

from cache_formats.support.errors import UsageError
from lookup_cli.llama.gpus.devices import Device, gpu_named, gpus
from lookup_cli.llama.native_context import ggml
from lookup_cli.llama.placement_settings import (
    CPU,
    MAX_DEVICES,
    SPLIT_MODES,
    PlacementSettings,
    layers_of,
)


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("memory", ctypes.c_void_p))


@dataclass(frozen=True)
class Layout:
    devices: tuple[str, ...] | None = ()  # None leaves the choice among the GPUs to llama.cpp.
    num_layers: int = 0  # The last so many are on the GPUs. The output counts as one.
    shares: tuple[float, ...] = ()  # Of those layers, for each device.
    overrides: tuple[tuple[str, str], ...] = ()  # Patterns of tensors' names, and their devices.
    split_mode: str = "layer"
    main_gpu: int = 0

    @classmethod
    def asked_by(cls, settings: PlacementSettings) -> Self:
        """With -ngl 0, the GPUs stay out altogether unless a flag names one."""
        overrides = tuple(
            (pattern, CPU if name.upper() == CPU else gpu_named("-ot", name).name)
            for pattern, name in settings.tensor_overrides
        )
        num_layers, targets = (
            layers_of("-ngl", settings.gpu_layers),
            {it for _, it in overrides} - {CPU},
        )
        devices: tuple[str, ...] | None = None if gpus() and (num_layers or targets) else ()
        if settings.devices is not None:
            names = [] if settings.devices == "none" else settings.devices.split(",")
            devices = tuple(gpu_named("--device", name).name for name in names)
        usable = tuple(gpu.name for gpu in gpus()) if devices is None else devices
        if usable and settings.split_mode == "none":
            if settings.main_gpu >= len(usable):
                raise UsageError(
                    f"-mg {settings.main_gpu}: counts from 0 among {', '.join(usable)}"
                )
            usable = usable[settings.main_gpu :][: settings.main_gpu >= 0]
        if unused := targets.difference(usable):  # ggml would abort.
            raise UsageError(f"-ot: names {min(unused)}, which --device or -sm none leaves out")
        if not usable:
            return cls()
        return cls(
            devices, num_layers, settings.shares, overrides, settings.split_mode, settings.main_gpu
        )

    @property
    def uses_gpu(self) -> bool:
        return self.devices != ()

    def apply(self, params: Any) -> object:
        """Set llama.cpp's parameters for a model. Return what must last as long as that."""
        handles = [_device(name).handle for name in self.devices or ()]
        devices = (ctypes.c_void_p * (len(handles) + 1))(*handles)
        entries = [
            _Override(pattern.encode(errors="replace"), _memory(name))
            for pattern, name in self.overrides
        ]
        overrides = (_Override * (len(entries) + 1))(*entries)
        params.devices = None if self.devices is None else ctypes.addressof(devices)
        params.tensor_buft_overrides = ctypes.addressof(overrides) if entries else None
        params.tensor_split = shares = (ctypes.c_float * MAX_DEVICES)(*self.shares)
        params.n_gpu_layers, params.main_gpu = self.num_layers, self.main_gpu
        params.split_mode = SPLIT_MODES.index(self.split_mode)
        return devices, overrides, shares


def _device(name: str) -> Device:
    return gpu_named("--device", name)


def _memory(name: str) -> int:
    if name == CPU:
        return int(ggml.backend_cpu_buffer_type())
    return int(ggml.backend_dev_buffer_type(_device(name).handle))
