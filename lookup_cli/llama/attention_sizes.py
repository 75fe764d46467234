"""What a token's attention takes, by the model's header: bytes of KV cache, and multiplications."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from lookup_cli.llama.header import Header

Metadata = Callable[[str], str | None]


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
