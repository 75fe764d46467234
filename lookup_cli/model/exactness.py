"""Where a batch gives the very logits of single steps, so that drafting changes no token."""

from lookup_cli.model.gguf_model import GgufModel
from lookup_cli.model.native import llama
from lookup_cli.model.settings import Engine, layers_of

# By GGUF's general.file_type.
_EXACT_TYPES = {2: "Q4_0", 7: "Q8_0"}
_FLOAT_TYPES = {0: "F32", 1: "F16", 32: "BF16"}


def why_inexact(model: GgufModel, engine: Engine) -> str | None:
    """Return why a near tie may fall otherwise than in plain decoding, with the remedy."""
    named = model.metadata("general.file_type") or ""
    file_type = int(named) if named.isdecimal() else None
    if llama.llama_supports_gpu_offload() and layers_of("-ngl", engine.gpu_layers):
        return "a GPU is not known to be exact, even with --exact; --check tells"
    if file_type in _FLOAT_TYPES:
        return f"{_FLOAT_TYPES[file_type]} weights are not exact, even with --exact; Q8_0 is"
    if engine.flash_attn == "off":
        return "-fa off is not exact; use --exact instead"
    if file_type not in _EXACT_TYPES and not engine.exact:
        return "this quantization is exact only with --exact"
    return None
