"""`-ngl auto`: as many layers as the GPUs have room for."""

import ctypes
import logging
from collections.abc import Callable
from ctypes import c_int32, c_size_t, c_void_p

from lookup_cli.llama.native_context import ggml
from lookup_cli.llama.settings import USUAL_CONTEXT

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


def layers_that_fit(
    metadata: Callable[[str], str | None], size: int, context: int, room: int
) -> int:
    """An estimate: layers of equal size, the output among them, and an F16 KV cache for each."""

    def number(key: str) -> int:
        text = metadata(f"{metadata('general.architecture')}.{key}") or ""
        return int(text) if text.isdigit() else 0

    num_layers, heads = number("block_count") + 1, number("attention.head_count") or 1
    head_size = number("attention.key_length") or number("embedding_length") // heads
    context = context or min(number("context_length") or USUAL_CONTEXT, USUAL_CONTEXT)
    cache = 2 * 2 * context * head_size * (number("attention.head_count_kv") or heads)
    if (fitting := int(room / (size / num_layers + cache))) >= num_layers:
        return ALL_LAYERS
    logging.getLogger("lookup").warning(
        f"The GPU has room for about {fitting} of the model's {num_layers} layers, "
        "so the rest run on the CPU; -ngl N sets their number."
    )
    return fitting
