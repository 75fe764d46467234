"""The GGUF models that are on this machine already."""

import contextlib
import json
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import platformdirs

from lookup_base.folders import user_cache_folder
from lookup_cli.models.hub import model_files, shards

_HEADER = struct.Struct("<4sIQ")  # Magic, version, and the number of tensors.
_OLLAMA_WEIGHTS = "application/vnd.ollama.image.model"


class LocalModel(NamedTuple):
    name: str
    path: Path

    @property
    def size(self) -> int:
        return sum(self.path.with_name(name).stat().st_size for name in shards(self.path.name))


def local_models(*folders: Path) -> list[LocalModel]:
    """Those in these folders, in our cache, the Hub's, llama.cpp's and Ollama's."""
    llama_cache = os.environ.get("LLAMA_CACHE") or platformdirs.user_cache_dir("llama.cpp")
    places = (*folders, user_cache_folder() / "models", Path(llama_cache))
    found = [*(model for place in places for model in _in_folder(place)), *_in_hub(), *_in_ollama()]
    return list(
        {model.path.resolve(): model for model in found[::-1] if _has_weights(model)}.values()
    )


def _in_folder(folder: Path) -> Iterator[LocalModel]:
    with contextlib.suppress(OSError):
        for name in model_files(os.listdir(folder)):
            yield LocalModel(name, folder / name)


def _in_hub() -> Iterator[LocalModel]:
    from huggingface_hub import constants, scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    with contextlib.suppress(CacheNotFound, OSError):
        for repo in scan_cache_dir(constants.HF_HUB_CACHE).repos:
            for revision in repo.revisions:
                folder = revision.snapshot_path
                names = [file.file_path.relative_to(folder).as_posix() for file in revision.files]
                for name in model_files(names):
                    yield LocalModel(f"{repo.repo_id}/{name}", folder / name)


def _in_ollama() -> Iterator[LocalModel]:
    root = Path(os.environ.get("OLLAMA_MODELS") or Path.home() / ".ollama/models")
    for manifest in root.glob("manifests/*/*/*/*"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            for layer in json.loads(manifest.read_bytes())["layers"]:
                if layer["mediaType"] == _OLLAMA_WEIGHTS:
                    blob = root / "blobs" / layer["digest"].replace(":", "-")
                    yield LocalModel(f"{manifest.parent.name}:{manifest.name}", blob)


def _has_weights(model: LocalModel) -> bool:
    """Not so a vocabulary alone, or a download that lacks some of its files."""
    try:
        if not (model.path.is_file() and model.size):
            return False
        with model.path.open("rb") as file:
            magic, _, num_tensors = _HEADER.unpack(file.read(_HEADER.size))
    except (OSError, struct.error):
        return False
    return magic == b"GGUF" and (num_tensors > 0 or len(shards(model.path.name)) > 1)
