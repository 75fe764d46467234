"""A GGUF file, loaded: its weights, or its vocabulary alone."""

import contextlib
import ctypes
import os
import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from cache_formats.support.errors import InputError, blaming, check_address_space
from lookup_cli.llama.adapters import load_adapter, override_array, overrides_in_use
from lookup_cli.llama.lifetimes import free_with, in_model_thread, using_models
from lookup_cli.llama.model_file import ModelFiles
from lookup_cli.llama.native import first_error, forget_errors, llama
from lookup_cli.llama.settings import Engine
from lookup_cli.llama.shards import weights_size

if TYPE_CHECKING:
    from lookup_cli.llama.gpus.placement import Needs
    from lookup_cli.llama.native_context import Role

_THREADS_BYTES = 256 << 20  # Each thread takes address space for its stack and its heap.


def file_identity(path: Path) -> tuple[object, ...]:
    with blaming(path, "read the model"):
        status = path.stat()
    return path, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _why_not_loaded(path: Path, error: str) -> str:
    from lookup_cli.llama.header import Header

    header = Header.read(path)
    if header and header.text("general.type") == "adapter":
        return "is an adapter, not a model; give it as --lora, beside its model"
    if header and path.name.startswith("sha256-"):
        return (
            f"cannot load the model: {error}; Ollama keeps some architectures, perhaps "
            f"{header.architecture}, in a form of its own, so fetch a GGUF of it with -hf"
        )
    return f"cannot load the model: {error}"


class GgufModel:
    def __init__(
        self,
        path: Path,
        engine: Engine | None = None,
        role: "Role | None" = None,
        *,
        is_draft: bool = False,
        needs: "Needs | None" = None,
        pooling: str | None = None,
    ) -> None:
        """Without `engine`, load the vocabulary alone. With `role`, only its head will run.

        With `pooling`, it embeds.
        """
        self.path, self.identity = path, file_identity(path)
        with blaming(path, "read the model"), path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise InputError(f"{path}: is not a GGUF model")
        self._files = ModelFiles(path) if engine and engine.mmap else None
        params = llama.llama_model_default_params()
        params.vocab_only, self.overrides = engine is None, engine.metadata if engine else {}
        params.kv_overrides = override_array(self.overrides) if self.overrides else None
        if engine:
            check_address_space(f"{path} and its threads", weights_size(path) + _THREADS_BYTES)
            from lookup_cli.llama.backend import Backend  # A tokenizer needs no compiler.
            from lookup_cli.llama.gpus.placement import Needs
            from lookup_cli.llama.heads.facts import head_in

            self.head = head_in(path)
            if self.head and self.head.is_alone and not role:
                raise InputError(f"{path}: is a draft head, not a model; give it as -md")
            params.load_mtp = bool(self.head)
            self.backend = Backend(engine, is_draft=is_draft)
            self.backend.configure(params, path, None if role or pooling else needs or Needs())
        forget_errors()
        self.handle = in_model_thread(
            lambda: llama.llama_model_load_from_file(os.fsencode(path), params)
        )
        if not self.handle:
            hint = (
                "; if the GPU is full, lower -ngl"
                if engine and self.backend.placement.uses_gpu
                else ""
            )
            raise InputError(f"{path}: {_why_not_loaded(path, first_error())}{hint}")
        free_with(self, llama.llama_model_free, self.handle)
        self.overrides = overrides_in_use(self.overrides)
        if engine:
            from lookup_cli.llama.native_context import Weights

            self.adapter_files = [file_identity(file) for file, _ in engine.adapters]
            adapters = [(load_adapter(self.handle, file), scale) for file, scale in engine.adapters]
            self.weights = Weights(self.handle, path, adapters, pooling)
            self.backend.take_weights(self.weights, role)

    def reading_weights(self) -> contextlib.AbstractContextManager[None]:
        """Put this around each forward pass. It raises if the mapped weights have changed."""
        return self._files or contextlib.nullcontext()

    @using_models()
    def metadata(self, key: str) -> str | None:
        if (value := self.overrides.get(key)) is not None:
            return str(value).lower() if isinstance(value, bool) else str(value)
        size = llama.llama_model_meta_val_str(self.handle, key.encode(), None, 0)
        if size < 0:
            return None
        buffer = ctypes.create_string_buffer(size + 1)
        llama.llama_model_meta_val_str(self.handle, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace")

    @property
    def name(self) -> str:
        """A converter takes the name from a folder, which in the Hub's cache is a commit hash."""
        own = self.metadata("general.name") or ""
        return self.path.stem if re.fullmatch("(?i)[0-9a-f ]{32,}|", own) else own

    @property
    def trained_context(self) -> int:
        return int(self.metadata(f"{self.metadata('general.architecture')}.context_length") or 0)

    @property
    def vocabulary_size(self) -> int:
        return int(llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.handle)))

    @property
    def num_parameters(self) -> int:
        return int(llama.llama_model_n_params(self.handle))

    @cached_property
    def has_experts(self) -> bool:
        return int(self.metadata(f"{self.metadata('general.architecture')}.expert_count") or 0) > 1

    @property
    def has_chat_template(self) -> bool:
        return bool(self.metadata("tokenizer.chat_template"))

    @property
    def window(self) -> int:
        """Of its sliding attention, or 0."""
        return int(llama.llama_model_n_swa(self.handle))

    @property
    def is_recurrent(self) -> bool:
        """Whether some layers keep a recurrent state, which cannot be cut short."""
        handle = self.handle
        return bool(llama.llama_model_is_recurrent(handle) or llama.llama_model_is_hybrid(handle))
