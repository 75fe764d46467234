"""What fits: layers on the GPUs, and tokens in the KV cache."""

import ctypes
import logging
from collections.abc import Callable
from ctypes import c_int32, c_size_t, c_void_p
from functools import partial
from pathlib import Path

from lookup_cli.llama.header import Header
from lookup_cli.llama.machine import free_memory
from lookup_cli.llama.native_context import ggml
from lookup_cli.llama.settings import DEFAULT_CONTEXT
from lookup_cli.llama.shards import weights_size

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


def cell_size(path: Path) -> int:
    """Return a token's bytes in an F16 KV cache, by the header. Recurrent layers have none."""
    if (header := Header.read(path)) is None:
        return 0

    def number(key: str) -> int:
        return header.number(f"{{}}.{key}")

    num_layers = number("block_count") - number("nextn_predict_layers")

    def by_layer(key: str) -> list[int]:
        found = header.numbers(f"{{}}.attention.{key}")
        return (found * num_layers if len(found) == 1 else found)[:num_layers]

    heads = by_layer("head_count") or [0]
    usual = number("embedding_length") // max(1, *heads)
    is_sliding = header.numbers("{}.attention.sliding_window_pattern")
    interval, total = number("full_attention_interval") or 1, 0
    kv_heads = by_layer("head_count_kv") or heads
    for layer, count in enumerate(kv_heads[: num_layers - number("attention.shared_kv_layers")]):
        suffix = "_swa" * bool(len(is_sliding) >= num_layers and is_sliding[layer])
        keys, values = (
            number(f"attention.{name}{suffix}") or number(f"attention.{name}") or usual
            for name in ("key_length", "value_length")
        )
        # With latent attention, the values are a part of the keys.
        values *= not number("attention.key_length_mla")
        total += 2 * count * (keys + values) * ((layer + 1) % interval == 0)
    return total


def attention_products(metadata: Metadata) -> int:
    """An estimate of the multiplications with which one token attends to one other."""
    number = partial(_number, metadata)
    heads = number("attention.head_count") or 1
    head_size = number("attention.key_length") or number("embedding_length") // heads
    return 2 * number("block_count") * heads * head_size


def _number(metadata: Metadata, key: str) -> int:
    text = metadata(f"{metadata('general.architecture')}.{key}") or ""
    return int(text) if text.isdigit() else 0


def layers_that_fit(path: Path, context: int, room: int) -> int:
    """An estimate: layers of equal size, with the output among them."""
    if (header := Header.read(path)) is None:
        return ALL_LAYERS  # Loading it gives the cause.
    num_layers = header.number("{}.block_count") + 1
    context = context or min(header.number("{}.context_length") or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
    size = weights_size(path) + context * cell_size(path)
    if (fitting := room * num_layers // size) >= num_layers:
        return ALL_LAYERS
    logging.getLogger("lookup").warning(
        f"The GPU has room for about {fitting} of the model's {num_layers} layers, "
        "so the rest run on the CPU; -ngl N sets their number."
    )
    return fitting
