"""A GGUF file, loaded: its weights, or its vocabulary alone."""

import ctypes
import os
import weakref
from pathlib import Path

from cache_formats.errors import InputError, UsageError, blaming
from lookup_cli.model.native import first_error, forget_errors, in_thread, llama
from lookup_cli.model.settings import Engine, layers_of

_TILING = "GGML_CPU_TILED_MM"


class GgufModel:
    has_loaded_weights = False  # In this process.

    def __init__(self, path: Path, engine: Engine | None = None) -> None:
        """Without `engine`, load the vocabulary alone."""
        self.path = path
        with blaming(path, "read the model"), path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise InputError(f"{path}: is not a GGUF model")
        params = llama.llama_model_default_params()
        params.vocab_only = engine is None
        if engine:
            params.n_gpu_layers = layers_of("-ngl", engine.gpu_layers)
            if engine.exact:
                # Both switch to other kernels for batches. ggml reads the variable only once.
                params.use_extra_bufts = False
                if GgufModel.has_loaded_weights and os.environ.get(_TILING) != "0":
                    raise UsageError("exact: must be set for the first model that a process loads")
                os.environ[_TILING] = "0"
            GgufModel.has_loaded_weights = True
            if not engine.mmap:
                params.load_mode = llama.LLAMA_LOAD_MODE_NONE
        forget_errors()
        self.handle = in_thread(lambda: llama.llama_model_load_from_file(os.fsencode(path), params))
        if not self.handle:
            raise InputError(f"{path}: cannot load the model: {first_error()}")
        weakref.finalize(self, llama.llama_model_free, self.handle).atexit = False

    def metadata(self, key: str) -> str | None:
        size = llama.llama_model_meta_val_str(self.handle, key.encode(), None, 0)
        if size < 0:
            return None
        buffer = ctypes.create_string_buffer(size + 1)
        llama.llama_model_meta_val_str(self.handle, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace")

    @property
    def name(self) -> str:
        return self.metadata("general.name") or self.path.stem

    @property
    def trained_context(self) -> int:
        return int(self.metadata(f"{self.metadata('general.architecture')}.context_length") or 0)

    @property
    def has_chat_template(self) -> bool:
        return bool(self.metadata("tokenizer.chat_template"))

    @property
    def is_recurrent(self) -> bool:
        """Whether some layers keep a running state, which cannot be cut short."""
        handle = self.handle
        return bool(llama.llama_model_is_recurrent(handle) or llama.llama_model_is_hybrid(handle))
