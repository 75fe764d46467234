"""The GGUF models that are on this machine already."""

import contextlib
import json
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import platformdirs

from cache_formats.support.errors import blaming
from cache_formats.support.files import user_cache_folder
from lookup_cli.llama.shards import shards, shards_of, weights_size
from lookup_cli.models.hub import head_files, hub_caches, model_files

OURS, HUB = "lookup", "Hugging Face"
OLLAMA_SERVICE_FOLDERS = (Path("/usr/share/ollama/.ollama/models"), Path("/var/lib/ollama"))
_HEADER = struct.Struct("<4sIQ")  # Magic, version, and the number of tensors.
_OLLAMA_WEIGHTS = "application/vnd.ollama.image.model"


class LocalModel(NamedTuple):
    name: str
    path: Path
    place: str

    @property
    def size(self) -> int:
        return weights_size(self.path)


def local_models(*folders: Path) -> list[LocalModel]:
    """Return the models in `folders` and in the caches of lookup, the Hub, llama.cpp and Ollama."""
    llama_cache = os.environ.get("LLAMA_CACHE") or platformdirs.user_cache_dir("llama.cpp")
    found = [
        *(model for folder in folders for model in _in_folder(folder, str(folder))),
        *map(_as_fetched, _in_folder(user_cache_folder() / "models", OURS)),
        *(model for cache in hub_caches() for model in _in_hub(cache)),
        *_in_folder(Path(llama_cache), "llama.cpp"),
        *(model for root in _ollama_folders() for model in _in_ollama(root)),
    ]
    by_name = {model.name: model for model in found[::-1] if _has_weights(model)}
    return list(by_name.values())[::-1]


def model_named(name: str) -> LocalModel | None:
    """Return the local model with this name, in any case. Ollama's ":latest" may be left out."""
    wanted = (name.lower(), f"{name.lower()}:latest")
    matches = (model for model in local_models() if model.name.lower() in wanted)
    return min(matches, key=lambda model: model.name != name, default=None)


def model_file(given: Path) -> Path:
    """Return `given` if that file exists, or else the path of any local model with that name."""
    found = None if os.path.lexists(given) else model_named(str(given))
    return found.path if found else given


def remove(model: LocalModel) -> None:
    """Delete a model's files. In the Hub's cache, delete each blob and every link to it."""
    for path in shards_of(model.path):
        with blaming(path, "remove"):
            blob = path.resolve()
            repo = next(
                (folder.parent for folder in path.parents if folder.name == "snapshots"), None
            )
            if model.place == HUB and repo and blob.parent == (repo / "blobs").resolve():
                for link in [
                    link for link in repo.glob("snapshots/**/*") if link.resolve() == blob
                ]:
                    link.unlink()
                path = blob
            path.unlink()


def _in_folder(folder: Path, place: str) -> Iterator[LocalModel]:
    with contextlib.suppress(OSError):
        for name in model_files(names := os.listdir(folder)) + head_files(names):
            yield LocalModel(name, folder / name, place)


def _as_fetched(model: LocalModel) -> LocalModel:
    """Name a converted model as -hf does."""
    return model._replace(name=re.sub(r"^(.+?)--(.+)-(\w+)\.gguf$", r"\1/\2:\3", model.name))


def _in_hub(cache: Path) -> Iterator[LocalModel]:
    from huggingface_hub import scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    with contextlib.suppress(CacheNotFound, OSError, ValueError):
        for repo in sorted(scan_cache_dir(cache).repos, key=lambda repo: repo.repo_id):
            for revision in sorted(repo.revisions, key=lambda revision: -revision.last_modified):
                folder = revision.snapshot_path
                names = [file.file_path.relative_to(folder).as_posix() for file in revision.files]
                for name in model_files(names) + head_files(names):
                    yield LocalModel(f"{repo.repo_id}/{name}", folder / name, HUB)


def _ollama_folders() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS")
    return [Path(chosen)] if chosen else [Path.home() / ".ollama/models", *OLLAMA_SERVICE_FOLDERS]


def _in_ollama(root: Path) -> Iterator[LocalModel]:
    for manifest in sorted(root.glob("manifests/*/*/*/*")):
        name = "{}/{}:{}".format(*manifest.parts[-3:]).removeprefix("library/")
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            for layer in json.loads(manifest.read_bytes())["layers"]:
                if layer["mediaType"] == _OLLAMA_WEIGHTS:
                    blob = root / "blobs" / layer["digest"].replace(":", "-")
                    yield LocalModel(name, blob, "Ollama")


def _has_weights(model: LocalModel) -> bool:
    """False for a GGUF that holds only a vocabulary, or a download that lacks some of its files."""
    try:
        if not (model.path.is_file() and model.size):
            return False
        with model.path.open("rb") as file:
            magic, _, num_tensors = _HEADER.unpack(file.read(_HEADER.size))
    except (OSError, struct.error):
        return False
    return magic == b"GGUF" and (num_tensors > 0 or len(shards(model.path.name)) > 1)
