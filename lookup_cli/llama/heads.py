"""What a GGUF says of its draft head, and whether that fits a model. No weights are read."""

from pathlib import Path
from typing import NamedTuple

from lookup_base.errors import InputError
from lookup_cli.llama.head_trial import gives_layer_inputs
from lookup_cli.llama.header import Header
from lookup_cli.llama.native_context import EAGLE3, MTP
from lookup_cli.llama.shards import shards

NAMES = {EAGLE3: "EAGLE-3", MTP: "MTP"}
# The architectures for which the pinned llama.cpp has these graphs. On others it would abort.
_WITH_MTP = """bailingmoe3 cohere2moe deepseek2 deepseek32 deepseek4 glm-dsa glm4moe glm5-next hy_v3
    mellum mimo2 nemotron_h_moe qwen35 qwen35moe qwen3next qwen4exp step35 xing4_0"""
_WITH_SEVERAL_MTP = ("hy_v3", "mimo2", "step35")
_OTHER_HEADS = ("dflash", "dflash2", "dspark", "lilicorr", "gemma4-assistant")


class HeadFacts(NamedTuple):
    kind: str
    path: Path
    architecture: str
    is_alone: bool  # Whether its file has no model beside it.
    main_width: int
    width: int
    layers: tuple[int, ...] = ()  # The main model's, whose inputs EAGLE-3 reads.
    borrows: bool = False  # The main model's embeddings, or its output layer.

    @property
    def input_width(self) -> int:
        return self.main_width * (len(self.layers) or 1)


def head_in(path: Path) -> HeadFacts | None:
    """A file that cannot be read has none; loading it gives the cause."""
    if (header := Header.read(path)) is None:
        return None
    architecture, width = header.architecture, header.number("{}.embedding_length")
    num_layers, num_mtp = header.number("{}.block_count"), header.number("{}.nextn_predict_layers")
    if architecture in _OTHER_HEADS:
        raise InputError(f"{path}: is a {architecture} head, and lookup runs only EAGLE-3 and MTP")
    if architecture == EAGLE3:
        layers = tuple(header.numbers("{}.target_layers"))
        if len(layers) != 3 or num_layers != 1:
            raise InputError(f"{path}: is no EAGLE-3 head of one layer that reads three")
        main_width = header.number("{}.target_hidden_size")
        borrows = not all(map(header.has_tensor, ("token_embd.weight", "output.weight")))
        return HeadFacts(EAGLE3, path, architecture, True, main_width, width, layers, borrows)
    is_run = num_mtp == 1 or (num_mtp and architecture in _WITH_SEVERAL_MTP)
    if not (is_run and architecture in _WITH_MTP.split()):
        return None
    others = (Header.read(path.with_name(name)) for name in shards(path.name)[1:])
    headers = [header, *filter(None, others)]

    def has(name: str) -> bool:
        return any(part.has_tensor(f"blk.{name}.weight") for part in headers)

    has_head = has(f"{num_layers - num_mtp}.nextn.eh_proj")
    has_model = has("0.attn_norm") or has("0.hc_attn_norm")
    return HeadFacts(MTP, path, architecture, not has_model, width, width) if has_head else None


def check_fit(head: HeadFacts, model: Path) -> None:
    if (header := Header.read(model)) is None:
        return
    architecture, width = header.architecture, header.number("{}.embedding_length")
    num_layers = header.number("{}.block_count") - header.number("{}.nextn_predict_layers")
    if head.kind == MTP and head.architecture != architecture:
        cause = f"it is for the architecture {head.architecture}, not {architecture}"
    elif head.main_width != width:
        given = head._replace(main_width=width).input_width
        cause = f"it reads hidden states {head.input_width} wide, and the model gives {given}"
    elif head.borrows and head.width != width:
        cause = f"it is {head.width} wide, so it cannot borrow embeddings {width} wide"
    elif not all(0 <= layer <= num_layers for layer in head.layers):
        cause = f"it reads the layers {list(head.layers)}, and the model has {num_layers}"
    elif head.kind == EAGLE3 and not gives_layer_inputs(model, architecture):
        cause = f"llama.cpp gives no hidden states of the architecture {architecture}"
    else:
        return
    raise InputError(f"{head.path}: cannot draft for {model}: {cause}")
