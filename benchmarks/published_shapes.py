"""Models that could not be downloaded: published shapes, with fewer layers and random weights.

Each vocabulary is cut so that the output layer keeps about its share of a step.
"""

from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from lookup_cli.models.convert import write_gguf
from tests.rig import tiny_models
from tests.rig.tiny_models import TEMPLATE, add_bytes, add_rows
from tests.rig.weights import block_of, dequantized, random_rows

Sizes = dict[str, list[int]]


class Shape(NamedTuple):
    architecture: str
    width: int
    vocabulary: int
    layers: list[Sizes]
    metadata: dict[str, int | float | list[int]]


def _attention(width: int, heads: int, kv_heads: int, size: int) -> Sizes:
    sizes = {"attn_q": [heads * size, width], "attn_output": [width, heads * size]}
    return sizes | {name: [kv_heads * size, width] for name in ("attn_k", "attn_v")}


def _feed_forward(width: int, inner: int, suffix: str = "", *experts: int) -> Sizes:
    sizes = {"gate": [inner, width], "up": [inner, width], "down": [width, inner]}
    found = {f"ffn_{name}{suffix}": [*experts, *own] for name, own in sizes.items()}
    router = {"ffn_gate_inp": [*experts, width]} if experts else {}
    return found | router | {"attn_norm": [width], "ffn_norm": [width]}


def _heads(count: int, kv_count: int | list[int], size: int) -> dict[str, int | list[int]]:
    found = {"head_count": count, "head_count_kv": kv_count, "key_length": size}
    return {f"attention.{key}": value for key, value in (found | {"value_length": size}).items()}


def _experts(count: int, used: int, inner: int) -> dict[str, int]:
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": inner}


def _states(inner: int, state: int, rank: int) -> dict[str, int]:
    found = {"inner_size": inner, "state_size": state, "time_step_rank": rank, "conv_kernel": 4}
    return {f"ssm.{key}": value for key, value in found.items()}


_HEAD_NORMS = {"attn_q_norm": [128], "attn_k_norm": [128]}
# fmt: off
_LATENT = {
    "attn_q_a": [768, 2048], "attn_q_a_norm": [768], "attn_q_b": [5120, 768],
    "attn_kv_a_mqa": [576, 2048], "attn_kv_a_norm": [512], "attn_k_b": [20, 512, 192],
    "attn_v_b": [20, 256, 512], "attn_output": [2048, 5120],
}
_GPT_OSS = _attention(2880, 64, 8, 64) | _feed_forward(2880, 2880, "_exps", 32) | {
    "attn_sinks": [64], "attn_output.bias": [2880], "ffn_gate_inp.bias": [32],
    **{f"ffn_{name}_exps.bias": [32, 2880] for name in ("gate", "up", "down")},
}
_GPT_OSS["post_attention_norm"] = _GPT_OSS.pop("ffn_norm")
_GEMMA_3 = _attention(2560, 8, 4, 256) | _feed_forward(2560, 10240) | {
    "attn_q_norm": [256], "attn_k_norm": [256], "post_attention_norm": [2560],
    "post_ffw_norm": [2560],
}
_MAMBA_2 = {
    "ssm_in": [8512, 2048], "ssm_conv1d": [4352, 4], "ssm_conv1d.bias": [4352], "ssm_dt.bias": [64],
    "ssm_a": [64, 1], "ssm_d": [64, 1], "ssm_norm": [4096], "ssm_out": [2048, 4096],
}
_MAMBA = {
    "attn_norm": [4096], "ssm_in": [16384, 4096], "ssm_conv1d": [8192, 4],
    "ssm_conv1d.bias": [8192], "ssm_x": [288, 8192], "ssm_dt": [8192, 256], "ssm_dt.bias": [8192],
    "ssm_a": [8192, 16], "ssm_d": [8192], "ssm_out": [4096, 8192],
}
SHAPES = {
    "Qwen3-4B": Shape(
        "qwen3", 2560, 32768,
        [_attention(2560, 32, 8, 128) | _HEAD_NORMS | _feed_forward(2560, 9728)] * 8,
        _heads(32, 8, 128) | {"feed_forward_length": 9728},
    ),
    "Qwen3-30B-A3B": Shape(
        "qwen3moe", 2048, 18432,
        [_attention(2048, 32, 4, 128) | _HEAD_NORMS | _feed_forward(2048, 768, "_exps", 128)] * 6,
        _heads(32, 4, 128) | _experts(128, 8, 768) | {"feed_forward_length": 6144},
    ),
    "gpt-oss-20b": Shape(
        "gpt-oss", 2880, 33280, [_GPT_OSS] * 4,
        _heads(64, 8, 64) | _experts(32, 4, 2880)
        | {"feed_forward_length": 2880, "attention.sliding_window": 128},
    ),
    "Gemma-3-4B": Shape(
        "gemma3", 2560, 16384, [_GEMMA_3] * 12,
        _heads(8, 4, 256) | {"feed_forward_length": 10240, "attention.sliding_window": 1024},
    ),
    "GLM-4.7-Flash": Shape(
        "deepseek2", 2048, 12288,
        [_LATENT | _feed_forward(2048, 1536, "_exps", 64) | _feed_forward(2048, 1536, "_shexp")]
        * 4,
        _heads(20, 1, 576) | _experts(64, 4, 1536) | {
            "feed_forward_length": 10240, "expert_shared_count": 1, "leading_dense_block_count": 0,
            "rope.dimension_count": 64, "attention.value_length": 512, "attention.q_lora_rank": 768,
            "attention.kv_lora_rank": 512, "attention.key_length_mla": 256,
            "attention.value_length_mla": 256,
        },
    ),
    "Granite-4.0-H-Micro": Shape(
        "granitehybrid", 2048, 24576,
        [
            (_attention(2048, 32, 8, 64) if layer == 5 else _MAMBA_2) | _feed_forward(2048, 8192)
            for layer in range(10)
        ],
        _heads(32, [8 * (layer == 5) for layer in range(10)], 64) | _states(4096, 128, 64)
        | {"ssm.group_count": 1, "feed_forward_length": 8192, "logit_scale": 8.0},
    ),
    "Falcon-Mamba-7B": Shape(
        "mamba", 4096, 8192, [_MAMBA] * 8,
        _states(8192, 16, 256) | {"feed_forward_length": 0, "attention.head_count": 0},
    ),
}
# fmt: on


def write_shape(path: Path, shape: Shape, weights: str, routing: np.ndarray | None = None) -> Path:
    """With `routing`, token t chooses the experts that `routing[t, layer]` rates highest."""
    writer = gguf.GGUFWriter(path, shape.architecture)
    common = {"context_length": 32768, "embedding_length": shape.width}
    common |= {"block_count": len(shape.layers), "attention.layer_norm_rms_epsilon": 1e-5}
    for key, value in (common | shape.metadata).items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
        add[type(value)](f"{shape.architecture}.{key}", value)
    table = [add_bytes(writer, shape.vocabulary - 259, TEMPLATE, (), ()), shape.width]
    tensors = {"token_embd": table, "output": table, "output_norm": [shape.width]}
    for number, layer in enumerate(shape.layers):
        tensors |= {f"blk.{number}.{name}": sizes for name, sizes in layer.items()}
    write_random(writer, tensors, weights, routing)
    return path


def write_hybrid(path: Path) -> None:
    """Write Qwen3.5-0.8B's shape, with all its layers."""
    shape = tiny_models.Shape(
        1024, 3584, 8, 2, 256, layers=24, interval=4, rank=16, groups=16, state=128
    )
    tiny_models.write_model(
        path, "qwen35", shape=shape, weights="Q4_K", padding=248_320 - 259, context=8192
    )


def write_random(
    writer: gguf.GGUFWriter, tensors: Sizes, weights: str, routing: np.ndarray | None = None
) -> None:
    """As in published files, the output layer and the values have more bits than `weights`."""
    random, token_reader = np.random.default_rng(0), None
    for name, sizes in tensors.items():
        own = name.split(".", 2)[-1]
        name += "" if own.endswith(("bias", "ssm_a", "ssm_d")) else ".weight"
        kind = {"token_embd": "Q4_K", "output": "Q5_K", "attn_v": "Q4_K"}.get(own, weights)
        if own.endswith("norm"):
            writer.add_tensor(name, np.ones(sizes, np.float32))
        elif own == "ffn_gate_inp" and routing is not None:
            router = 10 * (token_reader @ routing[:, int(name.split(".")[1])]).T
            writer.add_tensor(name, np.ascontiguousarray(router, np.float32))
        elif len(sizes) == 1 or sizes[-1] < 32 or own.endswith(("ffn_gate_inp", "bias")):
            values = random.normal(0, 0.02, sizes).astype(np.float32)
            writer.add_tensor(name, -np.abs(values) if own == "ssm_a" else values)
        else:
            if sizes[-1] % block_of(kind) or (kind == "MXFP4" and not own.endswith("_exps")):
                kind = "Q8_0"
            # Large embeddings keep tokens apart, so that they choose different experts.
            rows = random_rows(sizes, kind, 4 if own == "token_embd" else 0.02, random)
            if own == "token_embd" and routing is not None:
                token_reader = np.linalg.pinv(dequantized(rows[: len(routing)], kind))
            add_rows(writer, name, rows, sizes, kind)
    write_gguf(writer)
