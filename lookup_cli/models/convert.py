"""Safetensors of the Llama and BERT architectures to GGUF, without PyTorch."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import SafetensorsLocal
from numpy.typing import NDArray

from cache_formats.support.errors import InputError
from cache_formats.support.files import replacing_by_name
from lookup_cli.models import bert
from lookup_cli.models.token_list import add_tokens

QUANTS = {
    "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "Q4_0": gguf.LlamaFileType.MOSTLY_Q4_0,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "F32": gguf.LlamaFileType.ALL_F32,
}
# llama.cpp's names for the ways to split text before BPE, by the steps in tokenizer.json.
_PRE_TOKENIZERS = {("Digits", "ByteLevel"): "smollm", ("ByteLevel",): "gpt-2"}


def why_not_convertible(folder: Path) -> str | None:
    """Return why a model would convert incorrectly. Its weights need not be fetched yet."""
    config, tokenizer = _read(folder / "config.json"), _read(folder / "tokenizer.json")
    if config.get("model_type") == "bert":
        return bert.why_not_convertible(config, tokenizer, _modules(folder))
    if config.get("model_type") != "llama":
        return f"its architecture is {config.get('model_type')}, not llama or bert"
    if config.get("rope_scaling") or _rope(config).get("rope_type", "default") != "default":
        return "it uses RoPE scaling"
    if tokenizer["model"].get("type", "BPE") != "BPE" or not _pre_tokenizer(tokenizer):
        return "its tokenizer is not a plain byte-level BPE"
    return None


def convert(repo: str, folder: Path, quant: str, output: Path) -> None:
    config = _read(folder / "config.json")
    architecture, num_layers = config["model_type"], config["num_hidden_layers"]
    with replacing_by_name(output) as temporary:
        writer = gguf.GGUFWriter(temporary, architecture, use_temp_file=True)
        writer.add_name(repo.split("/")[-1])
        writer.add_file_type(QUANTS[quant])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_block_count(num_layers)
        writer.add_head_count(config["num_attention_heads"])
        if architecture == "bert":
            bert.add_header(writer, config, _read(folder / "tokenizer.json"), _modules(folder))
            tensors = bert.renamed(_tensors(folder), config)
        else:
            tensors = _with_paired_halves(_tensors(folder), _add_llamas_header(writer, config))
            _add_vocabulary(writer, folder, config["vocab_size"])
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], num_layers)
        for name, values in tensors:
            known = names.get_name(name, try_suffixes=(".weight", ".bias"))
            if known is None:
                raise InputError(f"-hf {repo}: cannot convert its tensor {name}")
            is_matrix = values.ndim == 2 and not known.startswith(bert.IN_FLOATS)
            kind = gguf.GGMLQuantizationType[quant if is_matrix else "F32"]
            if values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
                kind = gguf.GGMLQuantizationType.F16
            writer.add_tensor(known, gguf.quantize(values, kind), raw_dtype=kind)
        write_gguf(writer)


def _add_llamas_header(writer: gguf.GGUFWriter, config: dict[str, Any]) -> int:
    """Return the size of a head."""
    num_heads = config["num_attention_heads"]
    head_size: int = config.get("head_dim") or config["hidden_size"] // num_heads
    writer.add_head_count_kv(config.get("num_key_value_heads", num_heads))
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(_rope(config).get("rope_theta", 10000.0))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    return head_size


def _with_paired_halves(tensors: bert.Tensors, head_size: int) -> bert.Tensors:
    """Hugging Face rotates the two halves of a head, and llama.cpp neighbouring pairs."""
    for name, values in tensors:
        if re.search(r"\.[qk]_proj\.", name):
            by_half = values.reshape(-1, 2, head_size // 2, *values.shape[1:])
            values = by_half.swapaxes(1, 2).reshape(values.shape)
        yield name, values


def write_gguf(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    tokenizer = _read(folder / "tokenizer.json")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer(tokenizer))
    add_tokens(writer, tokenizer, size)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    """Return the RoPE settings, which newer configs keep in an object of their own."""
    return config.get("rope_parameters") or config


def _pre_tokenizer(tokenizer: dict[str, Any]) -> str:
    top = tokenizer.get("pre_tokenizer") or {}
    steps = top.get("pretokenizers", [top])
    if tokenizer.get("normalizer") or any(step.get("add_prefix_space") for step in steps):
        return ""
    return _PRE_TOKENIZERS.get(tuple(step.get("type") for step in steps), "")


def _tensors(folder: Path) -> Iterator[tuple[str, NDArray[np.float32]]]:
    for path in sorted(folder.glob("model*.safetensors")):
        for name, tensor in SafetensorsLocal(path).tensors.items():
            if name.endswith(("inv_freq", "position_ids")):  # These are buffers, not weights.
                continue
            data, kind = np.asarray(tensor.mmap_bytes()), gguf.GGMLQuantizationType[tensor.dtype]
            yield name, gguf.dequantize(data, kind).reshape(tensor.shape)


def _modules(folder: Path) -> dict[str, Any]:
    """Return the settings of each of sentence-transformers' steps after the model itself."""
    paths = sorted(folder.glob("[0-9]*_*/config.json"))
    return {path.parent.name.partition("_")[2]: _read(path) for path in paths}


def _read(path: Path) -> dict[str, Any]:
    content: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
    return content
