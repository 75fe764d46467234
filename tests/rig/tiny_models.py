"""Real GGUF models with random weights, a few hundred kilobytes each."""

import re
from ctypes import POINTER, c_char_p, c_float, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from lookup_cli.llama.header import Header
from lookup_cli.llama.native_context import ggml
from lookup_cli.models.convert import write_gguf
from tests.rig.weights import TYPES, block_of, quantized, random_rows

LAYERS, STATE, CONV, RANK, EXPERTS = 2, 16, 4, 4, 8
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant:"
RECURRENT = ("lfm2", "mamba", "qwen35")


@dataclass(frozen=True)
class Shape:
    width: int = 64
    inner: int = 128
    heads: int = 2
    kv_heads: int = 2
    head_size: int = 32
    layers: int = LAYERS  # This is for qwen3 and qwen3moe too, and the next four for qwen35.
    interval: int = 2  # Every so many layers, one attends.
    rank: int = RANK
    groups: int = RANK // 2
    state: int = STATE
    experts: int = EXPERTS
    experts_used: int = 2


WIDE = Shape(width=256, inner=256, heads=4, head_size=64)  # Enough for K-quants.


def blocks(shape):
    """The tensors of each architecture's layers."""
    width, inner, size = shape.width, shape.inner, shape.head_size
    queries, keys = shape.heads * size, shape.kv_heads * size
    attention = {
        "attn_norm": [width],
        "attn_q": [queries, width],
        "attn_k": [keys, width],
        "attn_v": [keys, width],
        "attn_output": [width, queries],
    }
    head_norms = {"attn_q_norm": [size], "attn_k_norm": [size]}
    gated = {"ffn_gate": [inner, width], "ffn_up": [inner, width], "ffn_down": [width, inner]}
    norm, post_norm = {"ffn_norm": [width]}, {"post_attention_norm": [width]}
    post_norms = post_norm | {"post_ffw_norm": [width]}
    experts = {f"{name}_exps": [shape.experts, *sizes] for name, sizes in gated.items()}
    experts["ffn_gate_inp"] = [shape.experts, width]
    biases = {f"{name}.bias": sizes[:-1] for name, sizes in experts.items()}
    sinks = {"attn_sinks": [shape.heads], "attn_output.bias": [width]}
    short_convolution = {
        "attn_norm": [width],
        "shortconv.conv": [width, 3],
        "shortconv.in_proj": [3 * width, width],
        "shortconv.out_proj": [width, width],
    }
    state_space = {
        "attn_norm": [width],
        "ssm_in": [2 * inner, width],
        "ssm_conv1d": [inner, CONV],
        "ssm_conv1d.bias": [inner],
        "ssm_x": [RANK + 2 * STATE, inner],
        "ssm_dt": [inner, RANK],
        "ssm_dt.bias": [inner],
        "ssm_a": [inner, STATE],
        "ssm_d": [inner],
        "ssm_out": [width, inner],
    }
    values, mixed = shape.rank * shape.state, (shape.rank + 2 * shape.groups) * shape.state
    delta_net = {
        "attn_norm": [width],
        "attn_qkv": [mixed, width],
        "attn_gate": [values, width],
        "ssm_conv1d": [mixed, CONV],
        "ssm_dt.bias": [shape.rank],
        "ssm_a": [shape.rank],
        "ssm_beta": [shape.rank, width],
        "ssm_alpha": [shape.rank, width],
        "ssm_norm": [shape.state],
        "ssm_out": [width, values],
    }
    gated_attention = attention | head_norms | {"attn_q": [2 * queries, width]}
    return {
        "llama": [attention | norm | gated] * LAYERS,
        "gemma2": [attention | norm | gated | post_norms] * LAYERS,
        "gemma3": [attention | head_norms | norm | gated | post_norms] * LAYERS,
        "qwen3moe": [attention | head_norms | norm | experts] * shape.layers,
        "gpt-oss": [attention | sinks | post_norm | experts | biases] * LAYERS,
        "lfm2": [short_convolution | norm | gated, attention | head_norms | norm | gated],
        "mamba": [state_space] * LAYERS,
        "qwen35": [
            (delta_net if (layer + 1) % shape.interval else gated_attention) | post_norm | gated
            for layer in range(shape.layers)
        ],
    }


def unusual_blocks(shape):
    """Architectures with operations that only a trial shows to be exact."""
    width, size, heads = shape.width, shape.head_size, shape.heads
    alternating = {
        "inp_gate": [256, width],
        "proj": [width, 256],
        "altup_correct_coef": [4, 4],
        "altup_predict_coef": [16, 4],
        "altup_router": [4, width],
        "laurel_l": [64, width],
        "laurel_r": [width, 64],
    }
    norms = ("post_norm", "altup_correct_scale", "altup_router_norm", "laurel_post_norm")
    latent = {
        "attn_q_a": [size, width],
        "attn_q_a_norm": [size],
        "attn_q_b": [2 * heads * size, size],
        "attn_kv_a_mqa": [3 * size, width],
        "attn_kv_a_norm": [2 * size],
        "attn_k_b": [heads, 2 * size, size],
        "attn_v_b": [heads, size, 2 * size],
        "ffn_gate_shexp": [shape.inner, width],
        "ffn_up_shexp": [shape.inner, width],
        "ffn_down_shexp": [width, shape.inner],
    }
    usual = blocks(shape)
    kept = {k: v for k, v in usual["qwen3moe"][0].items() if not re.match(r"attn_[qkv]", k)}
    return {
        "gemma3n": [usual["gemma3"][0] | alternating | {name: [width] for name in norms}] * 21,
        "mistral4": [kept | latent] * LAYERS,
        "gemma4": [usual["gemma3"][0], usual["gemma3"][0] | {"/rope_freqs": [size // 2]}],
        "mimo2": [_with_fused_qkv(block) for block in usual["llama"]],
        "qwen3": [usual["llama"][0] | {"attn_q_norm": [size], "attn_k_norm": [size]}]
        * shape.layers,
    }


def _with_fused_qkv(block):
    apart = ("attn_q", "attn_k", "attn_v")
    fused = [sum(block[name][0] for name in apart), block["attn_q"][1]]
    return {name: sizes for name, sizes in block.items() if name not in apart} | {"attn_qkv": fused}


ARCHITECTURES = list(blocks(Shape()))


def write_model(
    path,
    architecture,
    *,
    shape=Shape(),
    weights="F32",
    vocabulary=None,
    padding=0,
    context=512,
    seed=0,
    template=TEMPLATE,
    tags=(),
    controls=(),
    metadata=(),
    mtp=None,
    num_mtp=1,
):
    """`vocabulary` is a GGUF to take the tokenizer from. By default a token is a byte.

    `mtp` is "inside" for a model with an MTP layer, or "alone" for that layer without the model.
    """
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name(Path(path).stem)
    for key, value in dict(metadata).items():
        inner = gguf.GGUFValueType.INT32 if isinstance(value, list) else None
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value), inner)
    layers = (blocks(shape) | unusual_blocks(shape))[architecture]
    add_shape(writer, architecture, shape, context, len(layers) + bool(mtp) * num_mtp)
    size = (
        copy_vocabulary(writer, vocabulary)
        if vocabulary
        else add_bytes(writer, padding, template, tags, controls)
    )
    last_norm = "token_embd_norm" if architecture == "lfm2" else "output_norm"
    table = [size, shape.width]
    tensors = {"token_embd": table, last_norm: [shape.width], "output": table}
    if architecture == "gemma2":  # Its embeddings are its output layer, so it repeats itself.
        del tensors["output"]
    if architecture == "gemma3n":
        tensors |= dict.fromkeys(("altup_proj", "altup_unembd_proj"), (3, shape.width, shape.width))
        tensors |= {
            "per_layer_token_embd": [size, 256 * len(layers)],
            "per_layer_model_proj": [256 * len(layers), shape.width],
            "per_layer_proj_norm": [256],
        }
    for layer, block in enumerate(layers):
        tensors |= in_layer(layer, block)
    if mtp:
        writer.add_uint32(f"{architecture}.nextn_predict_layers", num_mtp)
        norms = {f"nextn.{name}": [shape.width] for name in ("enorm", "hnorm")}
        block = layers[-1] | norms
        block["nextn.eh_proj"] = [shape.width, 2 * shape.width]
        for layer in range(LAYERS, LAYERS + num_mtp):
            tensors |= in_layer(layer, block)
    skipped = tuple(f"blk.{layer}." for layer in range(LAYERS) if mtp == "alone")
    for number, (name, sizes) in enumerate(tensors.items()):
        if name.startswith(skipped):
            continue
        random = np.random.default_rng([seed, number])
        if np.prod(sizes) >= 1 << 20 and name.startswith("blk."):
            add_rows(
                writer, f"{name}.weight", random_rows(sizes, weights, 0.15, random), sizes, weights
            )
            continue
        values = random.normal(0, 0.15, sizes).astype(np.float32)
        if name == "output" and not vocabulary:  # It writes a few letters, so that they recur.
            values[: 3 + ord("a")] = values[3 + ord("g") :] = 0
        values = np.ones_like(values) if name.endswith(("norm", "freqs")) else values
        values = -np.abs(values) if name.endswith("ssm_a") else values
        add_tensor(writer, name, values, weights)
    write_gguf(writer)
    return Path(path)


def write_lora(path, sizes, *, architecture="llama", rank=8, weights="F32", deviation=0.2, seed=0):
    """`sizes` has the rows and columns of each matrix that it changes, by name."""
    writer, random = gguf.GGUFWriter(path, architecture), np.random.default_rng(seed)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", rank)
    for name, (rows, columns) in sizes.items():
        for part, shape in (("a", (rank, columns)), ("b", (rows, rank))):
            values = random.normal(0, deviation, shape).astype(np.float32)
            add_rows(
                writer, f"{name}.weight.lora_{part}", quantized(values, weights), shape, weights
            )
    write_gguf(writer)
    return Path(path)


def in_layer(layer, block):
    """A name that starts with a slash belongs to no layer."""
    return {n[1:] if n[0] == "/" else f"blk.{layer}.{n}": sizes for n, sizes in block.items()}


def add_tensor(writer, name, values, weights):
    full_name = name if name.endswith(("bias", "ssm_a", "ssm_d", "_base")) else f"{name}.weight"
    stays = values.ndim == 1 or name.endswith(("bias", "conv", "conv1d", "ssm_a", "gate_inp"))
    if stays or values.shape[-1] % block_of(weights):
        writer.add_tensor(full_name, values)
    else:
        add_rows(writer, full_name, quantized(values, weights), values.shape, weights)


def add_rows(writer, name, rows, sizes, weights):
    """As signed bytes, so that the gguf package need not know the type."""
    writer.add_tensor(name, rows.view(np.int8), raw_shape=sizes, raw_dtype=TYPES[weights])


def add_shape(writer, architecture, shape, context, num_layers):
    writer.add_context_length(context)
    writer.add_embedding_length(shape.width)
    writer.add_block_count(num_layers)
    writer.add_layer_norm_rms_eps(1e-5)
    is_mamba, is_lfm2 = architecture == "mamba", architecture == "lfm2"
    writer.add_feed_forward_length(0 if is_mamba else shape.inner)
    writer.add_head_count(0 if is_mamba else shape.heads)
    if architecture == "mistral4":
        size = shape.head_size
        writer.add_head_count_kv(1)
        writer.add_expert_shared_count(1)
        writer.add_rope_dimension_count(size)
        writer.add_float32("mistral4.attention.temperature_scale", 0.1)
        sizes = {"key_length": 3, "value_length": 2, "key_length_mla": 2, "value_length_mla": 1}
        sizes |= {"q_lora_rank": 1, "kv_lora_rank": 2, "temperature_length": 1}
        for key, times in sizes.items():
            writer.add_uint32(f"mistral4.attention.{key}", times * size)
    elif not is_mamba:
        writer.add_head_count_kv([0, shape.kv_heads] if is_lfm2 else shape.kv_heads)
        writer.add_key_length(shape.head_size)
        writer.add_value_length(shape.head_size)
    if architecture in ("mamba", "qwen35"):
        writer.add_ssm_conv_kernel(CONV)
        writer.add_ssm_inner_size(shape.inner if is_mamba else shape.rank * shape.state)
        writer.add_ssm_state_size(shape.state)
        writer.add_ssm_time_step_rank(shape.rank)
    if architecture == "qwen35":
        writer.add_ssm_group_count(shape.groups)
        writer.add_full_attention_interval(shape.interval)
        writer.add_rope_dimension_sections([shape.head_size // 8] * 3 + [0])
    if is_lfm2:
        writer.add_shortconv_l_cache(3)
    if architecture in ("gemma2", "gemma3", "gemma3n", "gpt-oss"):
        writer.add_sliding_window(8)
    if architecture in ("gemma4", "gemma4-assistant", "mimo2"):
        writer.add_sliding_window(8)
        writer.add_sliding_window_pattern([layer % 2 == 0 for layer in range(num_layers)])
        writer.add_expert_feed_forward_length(shape.inner)
        for key in ("key_length_swa", "value_length_swa"):
            writer.add_uint32(f"{architecture}.attention.{key}", shape.head_size)
        writer.add_uint32(f"{architecture}.embedding_length_per_layer_input", 0)
    if architecture == "gemma2":
        writer.add_attn_logit_softcapping(2.0)
    if architecture in ("qwen3moe", "gpt-oss", "mistral4"):
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.experts_used)
        writer.add_expert_feed_forward_length(shape.inner)


def add_bytes(writer, padding, template, tags, controls):
    kinds = gguf.TokenType
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [f"[PAD{number}]" for number in range(padding)] + [*controls, *tags]
    tokens += (space := ["▁"] * bool(controls))  # Without it, a space is spelled as its bytes.
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types(
        [
            kinds.UNKNOWN,
            kinds.CONTROL,
            kinds.CONTROL,
            *[kinds.BYTE] * 256,
            *[kinds.UNUSED] * padding,
            *[kinds.CONTROL] * len(controls),
            *[kinds.USER_DEFINED] * len(tags),
            *[kinds.NORMAL] * len(space),
        ]
    )
    writer.add_add_space_prefix(False)
    if template:
        writer.add_chat_template(template)
    return len(tokens)


def copy_vocabulary(writer, source):
    """With ggml's reader, since the gguf package's takes many seconds over a large vocabulary."""
    header = Header.read(Path(source))
    for key in ("model", "pre"):
        if value := header.text(f"tokenizer.ggml.{key}"):
            writer.add_string(f"tokenizer.ggml.{key}", value)
    if template := header.text("tokenizer.chat_template"):
        writer.add_chat_template(template)
    for kind in ("bos", "eos", "unknown", "padding"):
        for token in header.numbers(f"tokenizer.ggml.{kind}_token_id"):
            writer.add_uint32(f"tokenizer.ggml.{kind}_token_id", token)
    for key in ("add_bos_token", "add_eos_token", "add_space_prefix"):
        for flag in header.numbers(f"tokenizer.ggml.{key}"):
            writer.add_bool(f"tokenizer.ggml.{key}", bool(flag))
    writer.add_token_types(header.numbers("tokenizer.ggml.token_type"))
    writer.add_token_list(tokens := _array(header, "tokens"))
    writer.add_token_merges(_array(header, "merges"))
    writer.add_token_scores(_array(header, "scores"))
    return len(tokens)


def _array(header, name):
    """Texts, or scores. It is empty where the file has none."""
    if (key := header._find("key", f"tokenizer.ggml.{name}")) < 0:
        return []
    size = header._get("arr_n", c_size_t, key)
    if name == "scores":
        return header._get("arr_data", POINTER(c_float), key)[:size]
    text_at = ggml.function("gguf_get_arr_str", c_char_p, c_void_p, c_int64, c_size_t)
    return [text_at(header._handle, key, index) for index in range(size)]
