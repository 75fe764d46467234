"""The memory that a layout takes on each device, by a load that allocates nothing."""

import ctypes
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from ctypes import c_char_p, c_int32, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from cache_formats.support.errors import InputError
from lookup_cli.kernels.ggml.library import Tensor
from lookup_cli.kernels.survey import is_on_the_cpu
from lookup_cli.llama.gpus.devices import Device
from lookup_cli.llama.gpus.layout import Layout
from lookup_cli.llama.lifetimes import in_model_thread
from lookup_cli.llama.native import llama
from lookup_cli.llama.native_context import Weights, ggml, new_context
from lookup_cli.llama.placement_settings import CPU
from lookup_cli.llama.settings import Engine

SERVERS_TEXTS = 4  # llama-server's slots, without -np.


class Share(NamedTuple):
    """One device's part of a model. Sizes are in bytes."""

    name: str
    free: int = 0  # Before the model loads.
    num_layers: int = 0
    weights: int = 0
    cache: int = 0
    buffers: int = 0

    @property
    def left(self) -> int:
        return self.free - self.weights - self.cache - self.buffers


class Footprint(NamedTuple):
    gpus: list[Share]
    cpu: Share
    trained_context: int
    has_experts: bool
    num_cpu_experts: int  # Layers that are on a GPU, but for their experts.

    @property
    def num_layers(self) -> int:
        """The output counts as one."""
        return sum(share.num_layers for share in (*self.gpus, self.cpu))


def footprint_of(
    path: Path, usual: Any, engine: Engine, layout: Layout, size: int, *, keeps_all_cells: bool
) -> Footprint | None:
    """Measure a context of that size as llama-server would make it. None if it does not load.

    `usual` has llama.cpp's other parameters for the model.
    """
    params = type(usual).from_buffer_copy(usual)
    params.no_alloc, params.load_mode, _kept = (
        True,
        llama.LLAMA_LOAD_MODE_NONE,
        layout.apply(params),
    )
    model = in_model_thread(lambda: llama.llama_model_load_from_file(os.fsencode(path), params))
    if not model:
        return None
    num_texts = engine.parallel or SERVERS_TEXTS
    options: dict[str, Any] = {"keeps_all_cells": keeps_all_cells, "max_outputs": num_texts}
    try:
        context = new_context(Weights(model, path), engine, size, num_texts, **options)
    except InputError:
        llama.llama_model_free(model)
        return None
    try:
        return _read(model, context)
    finally:
        llama.llama_free(context)
        llama.llama_model_free(model)


def _read(model: int, context: int) -> Footprint:
    def call(symbol: str, result: Any, *arguments: Any) -> Any:
        kinds = [c_char_p if isinstance(it, bytes) else c_int32 for it in arguments]
        return ggml.function(symbol, result, c_void_p, *kinds)(model, *arguments)

    num_devices = call("_Z21llama_model_n_devicesPK11llama_model", c_int32)
    gpus = [
        call("_Z22llama_model_get_devicePK11llama_modeli", c_void_p, n) for n in range(num_devices)
    ]
    layers = range(llama.llama_model_n_layer(model) + llama.llama_model_n_layer_nextn(model))
    homes = [call("_ZNK11llama_model9dev_layerEi", c_void_p, layer) for layer in layers]
    homes.append(call("_ZNK11llama_model10dev_outputEv", c_void_p))
    experts = [
        call("_ZNK11llama_model10get_tensorEPKc", c_void_p, b"blk.%d.ffn_down_exps.weight" % layer)
        for layer in layers
    ]
    num_cpu_experts = sum(
        is_on_the_cpu(ggml, Tensor.from_address(tensor))
        for tensor, home in zip(experts, homes, strict=False)
        if tensor and home in gpus
    )
    counts = Counter(home if home in gpus else None for home in homes)
    sizes: dict[int | None, list[int]] = defaultdict(lambda: [0, 0, 0])
    for memory, *used in _breakdown(context):
        device = None if ggml.backend_buft_is_host(memory) else ggml.backend_buft_get_device(memory)
        device = device if device in gpus else None
        sizes[device] = list(map(int.__add__, sizes[device], used))
    return Footprint(
        [Share(Device(it).name, Device(it).memory[0], counts[it], *sizes[it]) for it in gpus],
        Share(CPU, 0, counts[None], *sizes[None]),
        llama.llama_model_n_ctx_train(model),
        any(experts),
        num_cpu_experts,
    )


class _Map(ctypes.Structure):
    _fields_ = (("words", c_size_t * 6),)


# Words in a std::map and in its nodes, with Apple's C++ library or with GNU's.
_ROOT, _CHILDREN = (1, (0, 1)) if sys.platform == "darwin" else (2, (2, 3))


def _breakdown(context: int) -> Iterator[list[int]]:
    """Yield each kind of memory, with the bytes of its weights, its KV cache and its buffers.

    llama.cpp gives those only as a std::map, so this walks the map's tree.
    """
    breakdown = ggml.function("_Z26llama_get_memory_breakdownPK13llama_context", _Map, c_void_p)
    waiting = [breakdown(context).words[_ROOT]]
    while waiting:
        if address := waiting.pop():
            node = list((c_size_t * 8).from_address(address))
            ggml.function("free", None, c_void_p)(address)
            waiting += [node[child] for child in _CHILDREN]
            yield node[4:]
