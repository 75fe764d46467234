"""Handing a model's changes to llama.cpp: values for its header, and LoRA adapters."""

import ctypes
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cache_formats.support.errors import InputError, blaming
from lookup_cli.llama.lifetimes import in_model_thread
from lookup_cli.llama.model_changes import Value
from lookup_cli.llama.native import first_error, forget_errors, llama, used_overrides

_READ_HERE = ("general.sampling.", "tokenizer.chat_template")  # By lookup, and not by llama.cpp.
# Each type's field. Its place is its tag.
_FIELDS = {int: "val_i64", float: "val_f64", bool: "val_bool", str: "val_str"}


def override_array(values: Mapping[str, Value]) -> Any:
    """An entry without a key ends it."""
    used_overrides.difference_update(values)
    entries = (llama.llama_model_kv_override * (len(values) + 1))()
    for entry, (key, value) in zip(entries, values.items(), strict=False):
        entry.key, entry.tag = os.fsencode(key), list(_FIELDS).index(type(value))
        stored = os.fsencode(value) if isinstance(value, str) else value
        setattr(entry.value, _FIELDS[type(value)], stored)
    return entries


def overrides_in_use(values: Mapping[str, Value]) -> dict[str, Value]:
    """Call this after a load. llama.cpp passes over an unknown key, or a wrong type."""
    found = {
        key: it for key, it in values.items() if key in used_overrides or key.startswith(_READ_HERE)
    }
    if unused := [key for key in values if key not in found]:
        logging.getLogger("lookup").warning(
            f"--override-kv {', '.join(unused)}: no effect; check the name and the type."
        )
    return found


def load_adapter(model: int, path: Path) -> int:
    """The model frees it."""
    with blaming(path, "read the adapter"), path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise InputError(f"{path}: is not a GGUF; convert it with convert_lora_to_gguf.py")
    forget_errors()
    adapter = in_model_thread(lambda: llama.llama_adapter_lora_init(model, os.fsencode(path)))
    if not adapter:
        raise InputError(f"{path}: is no LoRA adapter for this model: {first_error()}")
    if llama.llama_adapter_get_alora_n_invocation_tokens(adapter):
        raise InputError(f"{path}: is an activated LoRA, which only llama-server applies")
    return int(ctypes.cast(adapter, ctypes.c_void_p).value or 0)
