"""What converting BERT takes, as a model of sentence-transformers or as a cross-encoder."""

import re
from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from lookup_cli.models.token_list import add_tokens

Json = dict[str, Any]
Tensors = Iterator[tuple[str, NDArray[np.float32]]]

# llama.cpp adds the first as it is. The others are small, and every score passes through them.
IN_FLOATS = ("token_types", "position_embd", "cls")
_POOLINGS = {
    "mean": gguf.PoolingType.MEAN,
    "mean_tokens": gguf.PoolingType.MEAN,
    "cls": gguf.PoolingType.CLS,
    "cls_token": gguf.PoolingType.CLS,
    "lasttoken": gguf.PoolingType.LAST,
}
_HEAD = {"pooler.dense.": "classifier.dense.", "classifier.": "classifier.out_proj."}
_MARKS = {"bos": "[CLS]", "eos": "[SEP]", "sep": "[SEP]", "unk": "[UNK]", "pad": "[PAD]"}


def why_not_convertible(config: Json, tokenizer: Json, modules: Json) -> str | None:
    if config.get("position_embedding_type", "absolute") != "absolute":
        return "its positions are relative"
    if config.get("hidden_act", "gelu") != "gelu":
        return f"its activation is {config['hidden_act']}"
    is_word_piece = (tokenizer.get("normalizer") or {}).get("type") == "BertNormalizer"
    if not (is_word_piece and {*_MARKS.values()} <= {*tokenizer["model"]["vocab"]}):
        return "its tokenizer is not BERT's WordPiece"
    if _is_ranker(config):
        return None if len(config.get("id2label", "ab")) == 1 else "it has several labels"
    if others := modules.keys() - {"Pooling", "Normalize"}:
        return f"it ends in a layer of the kind {min(others)}"
    return None if _pooling(modules) else "it names no pooling by the mean, or by one token"


def add_header(writer: gguf.GGUFWriter, config: Json, tokenizer: Json, modules: Json) -> None:
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(_pooling(modules) or gguf.PoolingType.RANK)
    writer.add_token_type_count(config["type_vocab_size"])
    writer.add_tokenizer_model("bert")
    add_tokens(writer, tokenizer, config["vocab_size"], _spelled)
    for name, mark in _MARKS.items():
        getattr(writer, f"add_{name}_token_id")(tokenizer["model"]["vocab"][mark])
    lowers, strips = (tokenizer["normalizer"].get(it) for it in ("lowercase", "strip_accents"))
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", bool(lowers))
    writer.add_bool(
        "tokenizer.ggml.normalizer.strip_accents", bool(lowers if strips is None else strips)
    )


def _spelled(piece: str) -> str:
    """WordPiece marks a piece within a word, and llama.cpp one that begins a word."""
    return piece[2:] if piece.startswith("##") and piece[2:] else f"▁{piece}"


def renamed(tensors: Tensors, config: Json) -> Tensors:
    """A cross-encoder's pooler becomes the first layer of llama.cpp's classifier."""
    for name, values in tensors:
        name = re.sub(
            r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name.removeprefix("bert."))
        )
        if start := next((it for it in _HEAD if name.startswith(it)), None):
            if _is_ranker(config):
                yield _HEAD[start] + name.removeprefix(start), values
        elif not name.startswith("cls."):  # Those predict masked words.
            yield name, values


def _is_ranker(config: Json) -> bool:
    return "BertForSequenceClassification" in config.get("architectures", ())


def _pooling(modules: Json) -> gguf.PoolingType | None:
    settings = modules.get("Pooling", {})
    modes = [
        it.removeprefix("pooling_mode_")
        for it in settings
        if it.startswith("pooling_mode_") and settings[it]
    ]
    modes = modes or [str(settings.get("pooling_mode"))]
    return _POOLINGS.get(modes[0]) if len(modes) == 1 else None
