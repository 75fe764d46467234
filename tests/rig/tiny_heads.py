"""Real GGUF heads with random weights. Most guess only the letters that tiny models write."""

from functools import partial
from pathlib import Path

import gguf
import numpy as np

from lookup_cli.models.convert import write_gguf
from tests.rig.tiny_models import (
    Shape,
    add_bytes,
    add_shape,
    add_tensor,
    blocks,
    copy_vocabulary,
    in_layer,
    unusual_blocks,
    write_model,
)

USUAL, NARROW = Shape(), Shape(width=32)
LETTERS = 3 + ord("a") + np.arange(6, dtype=np.int64)
RANK, LATTICE, KERNEL, GROUP = 8, 4, 2, 16


def write_eagle3(
    path, *, shape=USUAL, main_width=64, layers=(0, 1, 1), borrows=False, vocabulary=None
):
    writer, width = gguf.GGUFWriter(path, "eagle3"), shape.width
    add_shape(writer, "eagle3", shape, 512, 1)
    writer.add_array("eagle3.target_layers", list(layers))
    writer.add_uint32("eagle3.target_hidden_size", main_width)
    size = copy_vocabulary(writer, vocabulary) if vocabulary else add_bytes(writer, 0, "", (), ())
    block = blocks(shape)["llama"][0] | {"attn_norm_2": [width]}
    block |= {name: [block[name][0], 2 * width] for name in ("attn_q", "attn_k", "attn_v")}
    tensors = in_layer(0, block) | {"fc": [width, 3 * main_width], "output_norm": [width]}
    if not borrows:
        tensors |= {"token_embd": [size, width], "output": [len(LETTERS), width]}
        writer.add_tensor("d2t", LETTERS)
    return _finished(writer, path, tensors)


def block_head(writer, kind, shape, layers, size, block_size=6, from_anchor=True):
    """Add a block head's settings, and return its tensors. It borrows the main model's table."""
    width = shape.width
    add_shape(writer, "dflash", shape, 512, shape.layers)
    writer.add_array("dflash.target_layers", list(layers))
    writer.add_uint32("dflash.block_size", block_size)
    writer.add_mask_token_id(0)
    block = unusual_blocks(shape)["qwen3"][0]
    tensors = {
        "fc": [width, len(layers) * width],
        "enc.output_norm": [width],
        "output_norm": [width],
    }
    if kind == "dspark":
        writer.add_bool("dflash.sample_from_anchor", from_anchor)
        tensors |= {"markov_w1": [size, RANK], "markov_w2": [size, RANK]}
        tensors |= {"conf_proj": [1, width + RANK]} if from_anchor else {}
    if kind == "dflash2":
        sizes = {"conv_kernel_size": KERNEL, "conv_group_size": GROUP}
        for key, value in (sizes | {"selector_rank": RANK, "selector_top_k": LATTICE}).items():
            writer.add_uint32(f"dflash.{key}", value)
        tensors |= {f"selector_{name}": [size, RANK] for name in ("predecessor", "successor")}
        tensors |= {"selector_hidden": [RANK, width]}
        for part in ("attn", "ffn"):
            block = block | {f"{part}_conv_base": [2, KERNEL, width]}
            block[f"{part}_conv_proj"] = [2 * KERNEL * width // GROUP, width]
    for layer in range(shape.layers):
        tensors |= in_layer(layer, block)
    return tensors


def write_block(path, kind, *, shape=USUAL, layers=(0, 1), **options):
    writer = gguf.GGUFWriter(path, "dflash")
    size = add_bytes(writer, 0, "", (), ())
    return _finished(writer, path, block_head(writer, kind, shape, layers, size, **options))


def write_assistant(path, *, shape=NARROW, main_width=64):
    name, width = "gemma4-assistant", shape.width
    writer = gguf.GGUFWriter(path, name)
    add_shape(writer, name, shape, 512, 2)
    writer.add_uint32(f"{name}.nextn_predict_layers", 2)
    writer.add_uint32(f"{name}.embedding_length_out", main_width)
    tensors = {"token_embd": [add_bytes(writer, 0, "", (), ()), width], "output_norm": [width]}
    tensors |= {"nextn.pre_projection": [width, 2 * main_width]}
    tensors |= {"nextn.post_projection": [main_width, width]}
    for layer, block in enumerate(unusual_blocks(shape)["gemma4"]):
        own = {
            key: sizes for key, sizes in block.items() if not key.startswith(("attn_k", "attn_v"))
        }
        tensors |= in_layer(layer, own | {"layer_output_scale": [1]})
    return _finished(writer, path, tensors, output="token_embd")


def _finished(writer, path, tensors, output=None):
    for number, (name, sizes) in enumerate(tensors.items()):
        values = np.random.default_rng(number).normal(0, 0.15, sizes).astype(np.float32)
        if name == output:
            values[: LETTERS[0]] = values[LETTERS[-1] + 1 :] = 0
        if name == "markov_w2":  # So that the guesses lean to the letters.
            values[LETTERS] *= 30
        is_one = "norm" in name or name.endswith(("scale", "freqs"))
        add_tensor(writer, name, np.ones_like(values) if is_one else values, "F32")
    write_gguf(writer)
    return Path(path)


def _pair(architecture, write_head, **options):
    return lambda: (write_model("a.gguf", architecture, **options), write_head("h.gguf"))


# Each name starts with the pair's `--spec-type`, less "draft-". They write to the current folder.
PAIRS = {
    "eagle3": _pair("llama", partial(write_eagle3, shape=NARROW)),
    "eagle3 borrowing": _pair("llama", partial(write_eagle3, borrows=True)),
    "eagle3 hybrid": _pair("qwen35", partial(write_eagle3, layers=(0, 1, 2))),
    "mtp hybrid": _pair("qwen35", lambda _: None, mtp="inside"),
    "mtp apart": _pair("qwen35", partial(write_model, architecture="qwen35", mtp="alone")),
    "mtp layers": _pair("mimo2", lambda _: None, mtp="inside", num_mtp=3),
    "mtp assistant": _pair("gemma4", write_assistant),
    "dflash": _pair("qwen3", partial(write_block, kind="dflash")),
    "dflash hybrid": _pair("qwen35", partial(write_block, kind="dflash")),
    "dflash2": _pair("qwen3", partial(write_block, kind="dflash2")),
    "dspark": _pair("qwen3", partial(write_block, kind="dspark")),
    "dspark bonus": _pair("qwen3", partial(write_block, kind="dspark", from_anchor=False)),
}
