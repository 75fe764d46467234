"""A GGUF's quantization, from its header alone."""

import ctypes
import os
from collections import Counter
from ctypes import c_bool, c_char_p, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path

from lookup_cli.llama.native import llama
from lookup_cli.llama.native_context import ggml

_UINT32 = 4  # Among GGUF's types of value.


class _Params(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


def quantization_of(path: Path) -> str | None:
    """Its own word for it, or else the type that most of its bytes have."""
    opened = ggml.function("gguf_init_from_file", c_void_p, c_char_p, _Params)
    if not (header := opened(os.fsencode(path), _Params(True, None))):
        return None

    def ask(name: str, result: object, index: int) -> int:
        value: int = ggml.function(f"gguf_get_{name}", result, c_void_p, c_int64)(header, index)
        return value

    try:
        key = ggml.function("gguf_find_key", c_int64, c_void_p, c_char_p)(
            header, b"general.file_type"
        )
        stated = (
            ask("val_u32", c_uint32, key)
            if key >= 0 and ask("kv_type", c_int32, key) == _UINT32
            else -1
        )
        for name, value in vars(llama).items():
            if name.startswith(("LLAMA_FTYPE_MOSTLY_", "LLAMA_FTYPE_ALL_")) and value == stated:
                return str(name.split("_", 3)[3])
        sizes: Counter[int] = Counter()
        for tensor in range(ggml.function("gguf_get_n_tensors", c_int64, c_void_p)(header)):
            sizes[ask("tensor_type", c_int32, tensor)] += ask("tensor_size", c_size_t, tensor)
        return ggml.type_name(sizes.most_common(1)[0][0]) if sizes else None
    finally:
        ggml.function("gguf_free", None, c_void_p)(header)
