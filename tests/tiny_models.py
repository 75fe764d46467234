"""Real GGUF models with random weights, a few hundred kilobytes each."""

from pathlib import Path

import gguf
import numpy as np

from lookup_cli.model.convert import write_gguf

WIDTH, HEADS, LAYERS, INNER, STATE, CONV, RANK = 64, 2, 2, 128, 16, 4, 4
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant:"

ATTENTION = {
    "attn_norm": [WIDTH],
    **{f"attn_{part}": [WIDTH, WIDTH] for part in ("q", "k", "v", "output")},
}
HEAD_NORMS = {"attn_q_norm": [WIDTH // HEADS], "attn_k_norm": [WIDTH // HEADS]}
FEED_FORWARD = {
    "ffn_norm": [WIDTH],
    "ffn_gate": [INNER, WIDTH],
    "ffn_up": [INNER, WIDTH],
    "ffn_down": [WIDTH, INNER],
}
SHORT_CONVOLUTION = {
    "attn_norm": [WIDTH],
    "shortconv.conv": [WIDTH, 3],
    "shortconv.in_proj": [3 * WIDTH, WIDTH],
    "shortconv.out_proj": [WIDTH, WIDTH],
}
STATE_SPACE = {
    "attn_norm": [WIDTH],
    "ssm_in": [2 * INNER, WIDTH],
    "ssm_conv1d": [INNER, CONV],
    "ssm_conv1d.bias": [INNER],
    "ssm_x": [RANK + 2 * STATE, INNER],
    "ssm_dt": [INNER, RANK],
    "ssm_dt.bias": [INNER],
    "ssm_a": [INNER, STATE],
    "ssm_d": [INNER],
    "ssm_out": [WIDTH, INNER],
}
BLOCKS = {
    "llama": [ATTENTION | FEED_FORWARD] * LAYERS,
    "gemma3": [
        ATTENTION
        | HEAD_NORMS
        | FEED_FORWARD
        | {"post_attention_norm": [WIDTH], "post_ffw_norm": [WIDTH]}
    ]
    * LAYERS,
    "lfm2": [SHORT_CONVOLUTION | FEED_FORWARD, ATTENTION | HEAD_NORMS | FEED_FORWARD],
    "mamba": [STATE_SPACE] * LAYERS,
}


def write_model(
    path,
    architecture,
    *,
    vocabulary=None,
    padding=0,
    context=512,
    seed=0,
    template=TEMPLATE,
    tags=(),
):
    """`vocabulary` is a GGUF to take the tokenizer from. By default a token is a byte."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name(Path(path).stem)
    _add_shape(writer, architecture, context)
    size = (
        _copy_vocabulary(writer, vocabulary)
        if vocabulary
        else _add_bytes(writer, padding, template, tags)
    )
    last_norm = "token_embd_norm" if architecture == "lfm2" else "output_norm"
    shapes = {"token_embd": [size, WIDTH], last_norm: [WIDTH], "output": [size, WIDTH]}
    for layer, block in enumerate(BLOCKS[architecture]):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
    for number, (name, shape) in enumerate(shapes.items()):
        values = np.random.default_rng([seed, number]).normal(0, 0.15, shape).astype(np.float32)
        if name == "output" and not vocabulary:  # It writes a few letters, so that they recur.
            values[: 3 + ord("a")] = values[3 + ord("g") :] = 0
        values = np.ones_like(values) if name.endswith("norm") else values
        values = -np.abs(values) if name.endswith("ssm_a") else values
        writer.add_tensor(
            name if name.endswith(("bias", "ssm_a", "ssm_d")) else f"{name}.weight", values
        )
    write_gguf(writer)
    return Path(path)


def _add_shape(writer, architecture, context):
    writer.add_context_length(context)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_layer_norm_rms_eps(1e-5)
    is_mamba = architecture == "mamba"
    writer.add_feed_forward_length(0 if is_mamba else INNER)
    writer.add_head_count(0 if is_mamba else HEADS)
    if is_mamba:
        writer.add_ssm_conv_kernel(CONV)
        writer.add_ssm_inner_size(INNER)
        writer.add_ssm_state_size(STATE)
        writer.add_ssm_time_step_rank(RANK)
    elif architecture == "lfm2":
        writer.add_head_count_kv([0, HEADS])
        writer.add_shortconv_l_cache(3)
    elif architecture == "gemma3":
        writer.add_sliding_window(8)


def _add_bytes(writer, padding, template, tags):
    kinds = gguf.TokenType
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [f"[PAD{number}]" for number in range(padding)] + list(tags)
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
            *[kinds.USER_DEFINED] * len(tags),
        ]
    )
    writer.add_add_space_prefix(False)
    if template:
        writer.add_chat_template(template)
    return len(tokens)


def _copy_vocabulary(writer, source):
    fields = gguf.GGUFReader(source).fields
    for name, field in fields.items():
        if name.startswith("tokenizer."):
            kind, *inner = field.types
            writer.add_key_value(name, field.contents(), kind, *inner)
    return len(fields["tokenizer.ggml.tokens"].data)
