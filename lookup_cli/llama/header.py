"""A GGUF's header, read without loading the model or its vocabulary."""

import ctypes
import os
import weakref
from collections import Counter
from ctypes import c_bool, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from lookup_cli.llama.native import llama
from lookup_cli.llama.native_context import ggml
from lookup_cli.llama.settings import POOLINGS

# Among GGUF's types of value. The integers have 32 bits.
_INTEGERS, _BOOL, _TEXT, _ARRAY = (4, 5), 7, 8, 9


class _Params(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


class Header:
    def __init__(self, handle: int) -> None:
        self._handle = handle
        weakref.finalize(self, ggml.function("gguf_free", None, c_void_p), handle).atexit = False
        self.architecture = self.text("general.architecture")

    @classmethod
    def read(cls, path: Path) -> "Header | None":
        opened = ggml.function("gguf_init_from_file", c_void_p, c_char_p, _Params)
        handle = opened(os.fsencode(path), _Params(True, None))
        return cls(handle) if handle else None

    def numbers(self, key: str) -> list[int]:
        """One number or a list of them. `{}` in the key stands for the architecture."""
        index = self._find("key", key.format(self.architecture))
        kind = self._get("kv_type", c_int32, index) if index >= 0 else None
        if kind in _INTEGERS:
            return [c_int32.from_address(self._get("val_data", c_void_p, index)).value]
        if kind == _BOOL:
            return [int(c_bool.from_address(self._get("val_data", c_void_p, index)).value)]
        inner = self._get("arr_type", c_int32, index) if kind == _ARRAY else None
        if inner not in (*_INTEGERS, _BOOL):
            return []
        values = self._get("arr_data", ctypes.POINTER(c_bool if inner == _BOOL else c_int32), index)
        return list(values[: self._get("arr_n", c_size_t, index)])

    def number(self, key: str) -> int:
        return next(iter(self.numbers(key)), 0)

    def has_tensor(self, name: str) -> bool:
        return self._find("tensor", name) >= 0

    @property
    def tensor_sizes(self) -> dict[str, int]:
        """In bytes, by name."""
        return {
            self._get("tensor_name", c_char_p, it).decode(errors="replace"): self._get(
                "tensor_size", c_size_t, it
            )
            for it in self._tensors()
        }

    @property
    def num_parameters(self) -> int:
        kinds = (self._get("tensor_type", c_int32, it) for it in self._tensors())
        traits = (ggml.get_type_traits(kind).contents for kind in kinds)
        sizes = self.tensor_sizes.values()
        return sum(size // it.block_size * it.block for size, it in zip(sizes, traits, strict=True))

    @property
    def pooling(self) -> str | None:
        """How it makes one vector or score of a text. None is for a model that generates."""
        if 0 < (stated := self.number("{}.pooling_type")) < len(POOLINGS):
            return POOLINGS[stated]
        if "bert" not in self.architecture:
            return None
        return "rank" if self.has_classifier else "mean"

    @property
    def has_classifier(self) -> bool:
        return self.has_tensor("cls.weight") or self.has_tensor("cls.output.weight")

    def place_of(self, name: str) -> tuple[int, int, int]:
        """Return where a tensor begins in the file, its bytes, and its type."""
        index = self._find("tensor", name)
        start = ggml.function("gguf_get_data_offset", c_size_t, c_void_p)(self._handle)
        fields = ("offset", c_size_t), ("size", c_size_t), ("type", c_int32)
        offset, size, kind = (self._get(f"tensor_{it}", result, index) for it, result in fields)
        return start + offset, size, kind

    @property
    def quantization(self) -> str | None:
        """Its own word for it, or else the type that most of its bytes have."""
        stated = self.numbers("general.file_type")
        for name, value in vars(llama).items():
            if name.startswith(("LLAMA_FTYPE_MOSTLY_", "LLAMA_FTYPE_ALL_")) and [value] == stated:
                return str(name.split("_", 3)[3])
        sizes: Counter[int] = Counter()
        for tensor in self._tensors():
            kind = self._get("tensor_type", c_int32, tensor)
            sizes[kind] += self._get("tensor_size", c_size_t, tensor)
        return ggml.type_name(sizes.most_common(1)[0][0]) if sizes else None

    def text(self, key: str) -> str:
        index = self._find("key", key)
        is_text = index >= 0 and self._get("kv_type", c_int32, index) == _TEXT
        return self._get("val_str", c_char_p, index).decode(errors="replace") if is_text else ""

    def _tensors(self) -> range:
        return range(ggml.function("gguf_get_n_tensors", c_int64, c_void_p)(self._handle))

    def _find(self, kind: str, name: str) -> int:
        find = ggml.function(f"gguf_find_{kind}", c_int64, c_void_p, c_char_p)
        return int(find(self._handle, name.encode()))

    def _get(self, name: str, result: object, index: int) -> Any:
        return ggml.function(f"gguf_get_{name}", result, c_void_p, c_int64)(self._handle, index)
