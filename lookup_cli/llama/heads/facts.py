"""What a GGUF says of its draft head, and whether that fits a model. No weights are read."""

from pathlib import Path
from typing import NamedTuple

from cache_formats.support.errors import InputError
from lookup_cli.llama.header import Header
from lookup_cli.llama.heads.kinds import HEAD_KINDS, HeadKind
from lookup_cli.llama.heads.trial import gives_layer_inputs, runs_mtp
from lookup_cli.llama.shards import shards_of

_USUAL_BLOCK = 16
_UNBOUNDED = 1 << 30


class HeadFacts(NamedTuple):
    kind: HeadKind
    path: Path
    architecture: str
    is_alone: bool  # Whether its file has no model beside it.
    main_width: int
    width: int
    layers: tuple[int, ...] = ()  # The main model's, whose inputs it reads.
    borrows: bool = False  # The main model's embeddings, or its output layer.
    max_length: int = _UNBOUNDED  # Of a chain: by its block, or by its number of MTP layers.
    first_place: int = 0  # The place in a block that guesses the first token.
    has_confidence: bool = False  # Whether a block gives each guess's chance to be accepted.

    @property
    def is_bounded(self) -> bool:
        return self.max_length < _UNBOUNDED

    @property
    def input_width(self) -> int:
        return self.main_width * (len(self.layers) or 1)


def head_in(path: Path) -> HeadFacts | None:
    """A file that cannot be read has none; loading it gives the cause."""
    if (header := Header.read(path)) is None:
        return None
    for kind in HEAD_KINDS:
        if kind.architecture == header.architecture and (
            kind.marker is None or header.has_tensor(kind.marker)
        ):
            return _own_file(kind, path, header)
    return _own_layers(next(k for k in HEAD_KINDS if k.architecture is None), path, header)


def _own_file(kind: HeadKind, path: Path, header: Header) -> HeadFacts:
    width, layers = header.number("{}.embedding_length"), tuple(header.numbers("{}.target_layers"))
    main_width = header.number("{}.target_hidden_size") or header.number("{}.embedding_length_out")
    borrows = not all(map(header.has_tensor, ("token_embd.weight", "output.weight")))
    facts = HeadFacts(
        kind, path, header.architecture, True, main_width or width, width, layers, borrows
    )
    if not kind.is_block:
        if kind.reads_layers and (len(layers), header.number("{}.block_count")) != (3, 1):
            raise InputError(f"{path}: is no {kind.title} head of one layer that reads three")
        return facts
    if header.number("lilicorr.hidden_size") and not kind.marker:
        raise InputError(f"{path}: is a LiliCorr head, which lookup does not run")
    size = header.number("{}.block_size")
    if not layers or (kind.marker and size < 2):
        raise InputError(f"{path}: is a {kind.title} head without its target_layers or block_size")
    # Only DSpark may guess from the place of the last real token.
    first = int(kind.name != "dspark" or header.numbers("{}.sample_from_anchor") == [0])
    return facts._replace(
        main_width=width,
        max_length=(size or _USUAL_BLOCK) - first,
        first_place=first,
        has_confidence=header.has_tensor("conf_proj.weight"),
    )


def _own_layers(kind: HeadKind, path: Path, header: Header) -> HeadFacts | None:
    num_layers, num_mtp = header.number("{}.block_count"), header.number("{}.nextn_predict_layers")
    others = (Header.read(shard) for shard in shards_of(path)[1:] if num_mtp)
    headers = [header, *filter(None, others)]

    def has(name: str) -> bool:
        return any(part.has_tensor(f"blk.{name}.weight") for part in headers)

    if not (
        has(f"{num_layers - num_mtp}.nextn.eh_proj")
        and runs_mtp(path, header.architecture, num_mtp)
    ):
        return None
    is_alone = not (has("0.attn_norm") or has("0.hc_attn_norm"))
    width = header.number("{}.embedding_length")
    facts = HeadFacts(kind, path, header.architecture, is_alone, width, width)
    return facts._replace(max_length=num_mtp) if num_mtp > 1 else facts


def check_fit(head: HeadFacts, model: Path) -> None:
    if (header := Header.read(model)) is None:
        return
    architecture, width = header.architecture, header.number("{}.embedding_length")
    num_layers = header.number("{}.block_count") - header.number("{}.nextn_predict_layers")
    wanted = head.kind.main_architecture if head.kind.architecture else head.architecture
    if wanted not in (None, architecture):
        cause = f"it is for the architecture {wanted}, not {architecture}"
    elif head.main_width != width:
        given = head._replace(main_width=width).input_width
        cause = f"it reads hidden states {head.input_width} wide, and the model gives {given}"
    elif head.borrows and head.kind.reads_layers and head.width != width:
        cause = f"it is {head.width} wide, so it cannot borrow embeddings {width} wide"
    elif not all(0 <= layer <= num_layers for layer in head.layers):
        cause = f"it reads the layers {list(head.layers)}, and the model has {num_layers}"
    elif head.kind.main_architecture and _cache_shape(head.path) != _cache_shape(model):
        cause = "it reads the model's KV cache, whose heads have another size"
    elif head.kind.reads_layers and not gives_layer_inputs(model, architecture):
        cause = f"llama.cpp gives no hidden states of the architecture {architecture}"
    else:
        return
    raise InputError(f"{head.path}: cannot draft for {model}: {cause}")


def _cache_shape(path: Path) -> list[set[int]]:
    header, keys = Header.read(path), ("key_length", "key_length_swa", "head_count_kv")
    return [set(header.numbers(f"{{}}.attention.{key}")) for key in keys] if header else []
