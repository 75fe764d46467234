"""What fits: layers on the GPUs, and tokens in the KV cache."""

import ctypes
import logging
from collections.abc import Callable
from ctypes import c_int32, c_size_t, c_void_p
from functools import partial

from lookup_cli.llama.machine import free_memory
from lookup_cli.llama.native_context import ggml
from lookup_cli.llama.settings import DEFAULT_CONTEXT

Metadata = Callable[[str], str | None]

ALL_LAYERS = -1
_GPU_KINDS = (1, 2)  # Among ggml's devices: with memory of its own, and integrated.
_WORK_MEMORY = 1 << 30  # On each GPU.


def gpu_room() -> int | None:
    """Return the bytes that weights and the KV cache can take, or None without a GPU."""
    devices = range(ggml.function("ggml_backend_dev_count", c_size_t)())
    kind_of = ggml.function("ggml_backend_dev_type", c_int32, c_void_p)
    measure = ggml.function("ggml_backend_dev_memory", None, c_void_p, c_void_p, c_void_p)
    rooms = []
    for device in map(ggml.function("ggml_backend_dev_get", c_void_p, c_size_t), devices):
        free, total = c_size_t(), c_size_t()
        if kind_of(device) in _GPU_KINDS:
            measure(device, ctypes.byref(free), ctypes.byref(total))
            rooms += [max(0, free.value - _WORK_MEMORY)] if total.value else []
    return sum(rooms) if rooms else None


def cache_room() -> int:
    return free_memory() if (room := gpu_room()) is None else room


def cell_size(metadata: Metadata) -> int:
    """An estimate of a token's bytes in an F16 KV cache."""
    heads = _number(metadata, "attention.head_count") or 1
    kv_heads = _number(metadata, "attention.head_count_kv") or heads
    return 2 * attention_products(metadata) // heads * kv_heads


def attention_products(metadata: Metadata) -> int:
    """An estimate of the multiplications with which one token attends to one other."""
    number = partial(_number, metadata)
    heads = number("attention.head_count") or 1
    head_size = number("attention.key_length") or number("embedding_length") // heads
    return 2 * number("block_count") * heads * head_size


def _number(metadata: Metadata, key: str) -> int:
    text = metadata(f"{metadata('general.architecture')}.{key}") or ""
    return int(text) if text.isdigit() else 0


def layers_that_fit(metadata: Metadata, size: int, context: int, room: int) -> int:
    """An estimate: layers of equal size, with the output among them."""
    num_layers = _number(metadata, "block_count") + 1
    context = context or min(
        _number(metadata, "context_length") or DEFAULT_CONTEXT, DEFAULT_CONTEXT
    )
    if (fitting := room * num_layers // (size + context * cell_size(metadata))) >= num_layers:
        return ALL_LAYERS
    logging.getLogger("lookup").warning(
        f"The GPU has room for about {fitting} of the model's {num_layers} layers, "
        "so the rest run on the CPU; -ngl N sets their number."
    )
    return fitting
