"""All that decides the bits of a KV cache, so that stored cells meet only their own arithmetic."""

import hashlib
import logging
import os
import platform
from pathlib import Path

import xxhash

from cache_formats.support.errors import InputError, blaming
from cache_formats.support.files import Memo
from lookup_cli.kernels.ir.compiling import sources_digest
from lookup_cli.llama.backend import system_info
from lookup_cli.llama.context import Context
from lookup_cli.llama.gguf_model import GgufModel, file_identity
from lookup_cli.llama.gpus.devices import gpus
from lookup_cli.llama.model_changes import RopeSettings
from lookup_cli.llama.native import SUPPORTED_VERSION
from lookup_cli.llama.native_context import lacks_room_to_rotate
from lookup_cli.llama.settings import Engine
from lookup_cli.llama.shards import shards_of

_SLOW_BYTES = 4 << 30


def weights_digest(model: GgufModel) -> str:
    """Hash every byte of the model and its adapters, or recall the hash of these very files."""
    digests = [_file_digest(shard) for shard in shards_of(model.path)]
    digests += [_file_digest(Path(str(path))) for path, *_ in model.adapter_files]
    for loaded in (model.identity, *model.adapter_files):
        if file_identity(Path(str(loaded[0]))) != loaded:
            raise InputError(f"{loaded[0]}: was replaced after it was loaded; load it again")
    return "".join(digests)


def arithmetic_of(context: Context, engine: Engine) -> str:
    model = context.model
    # Our kernels give the same bits on every instruction set. llama.cpp runs the other operations.
    layout, kernels = (
        model.backend.placement.layout,
        [sources_digest() if model.backend.isa else None],
    )
    if layout.uses_gpu or not model.backend.isa:
        kernels += [repr((engine.exact, engine.batch_size, engine.ubatch_size))]
    if layout.uses_gpu:
        devices = [(gpu.name, gpu.description) for gpu in gpus()]
        kernels += [repr((layout, devices, engine.kv_offload, engine.op_offload))]
    rope = [getattr(engine, name) for name in RopeSettings.settings()]
    changes = rope, engine.metadata, [scale for _, scale in engine.adapters]
    switches = sorted(item for item in os.environ.items() if item[0].startswith("GGML_"))
    switches += [item for item in os.environ.items() if item[0] == "LLAMA_ATTN_ROT_DISABLE"]
    switches += [("LLAMA_ATTN_ROT_DISABLE", "1")] * lacks_room_to_rotate(model.weights, engine)
    # LongRoPE takes other frequencies in a context that is longer than the first training's.
    key = f"{model.metadata('general.architecture')}.rope.scaling.original_context_length"
    is_long = context.size > int(model.metadata(key) or context.size)
    build = SUPPORTED_VERSION, platform.machine(), platform.libc_ver(), system_info()
    cache = engine.cache_type_k, engine.cache_type_v, engine.flash_attn == "off"
    return repr((kernels, build, switches, cache, changes, is_long))


def _file_digest(path: Path) -> str:
    with blaming(path, "read the model"), path.open("rb") as file:
        status = os.fstat(file.fileno())
        # Unlike the time of change, no copy can set the last of these.
        facts = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        memo = Memo("digests", platform.node(), facts)
        if known := memo.read():
            return known.decode()
        if status.st_size > _SLOW_BYTES:
            logging.getLogger("lookup").info(f"Hashing {path.name} for the prompt cache, once.")
        return memo.write(hashlib.file_digest(file, xxhash.xxh3_128).hexdigest().encode()).decode()
