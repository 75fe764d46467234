"""`-hf REPO[:QUANT]`: a GGUF from the Hugging Face Hub, converted once if need be."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cache_formats.support.errors import InputError, UsageError, blaming, one_line
from cache_formats.support.files import user_cache_folder
from lookup_cli.base.threads import start_thread
from lookup_cli.llama.heads.kinds import ANY_NAME, ANY_NAME_BUT_MTP
from lookup_cli.llama.shards import shards

# Files that go beside a model: vision projectors, draft heads, and importance matrices.
# A head has its kind as a word of its name, or as its folder.
_HEADS = re.compile(
    rf"(?:^|/)({ANY_NAME})[-/]|[-_.]({ANY_NAME})\.gguf$|(?-i:(mtp)-)(?!.*/)"
    rf"|[-_.]({ANY_NAME_BUT_MTP}|(?<=-it-)assistant)[-_.](?!.*/)",
    re.I,
)
_COMPANIONS = re.compile(rf"(mmproj|imatrix)[^/]*$|{_HEADS.pattern}", re.I)
_REFERENCE = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]*)?")
_CONVERTED_QUANT = "Q8_0"
_DOWNLOADED_QUANT, _SECOND_CHOICE = "Q4_K_M", "Q8_0"
_HUB_SECONDS, _SEARCH_SECONDS = 20, 5
_log = logging.getLogger("lookup")


def looks_like_a_repository(name: str) -> bool:
    return bool(_REFERENCE.fullmatch(name)) and not (name.endswith(".gguf") or os.path.exists(name))


def hub_caches() -> list[Path]:
    """Return the folders that may hold Hub downloads. New downloads go to the first."""
    from huggingface_hub import constants

    return [Path(name) for name in (os.environ.get("LLAMA_CACHE"), constants.HF_HUB_CACHE) if name]


def fetch_model(reference: str, file: str | None = None, *, offline: bool = False) -> Path:
    """Return the model's local path. A model that is downloaded already needs no network."""
    repo, _, quant = reference.partition(":")
    if not _REFERENCE.fullmatch(reference):
        raise UsageError(f"-hf: {reference!r} is not of the form USER/MODEL or USER/MODEL:QUANT")
    name = f"{repo.replace('/', '--')}-{quant.upper() or _CONVERTED_QUANT}.gguf"
    converted = user_cache_folder() / "models" / name
    if file is None and converted.exists():
        return converted

    with _hub_errors(reference):
        if found := _already_here(repo, file, quant or _DOWNLOADED_QUANT):
            return found
        names = _local_files(repo) if offline else _remote_files(repo)
        if offline and not names:
            raise InputError(f"-hf {reference}: is not downloaded yet, and --offline forbids it")
        if file or model_files(names) or head_files(names):
            wanted = shards(_choose(reference, names, file, quant))
            _note_head(repo, names, wanted[0])
            _log.info(f"Fetching {wanted[0]} from {repo}.")
            return _download(repo, wanted, offline) / wanted[0]
        return _convert(
            reference, repo, names, quant.upper() or _CONVERTED_QUANT, converted, offline
        )


def _convert(
    reference: str, repo: str, names: list[str], quant: str, output: Path, offline: bool
) -> Path:
    from lookup_cli.models.convert import QUANTS, convert, why_not_convertible

    weights = [name for name in names if re.fullmatch(r"model[^/]*\.safetensors", name)]
    if not weights or not {"config.json", "tokenizer.json"} <= set(names):
        raise InputError(f"-hf {reference}: has neither a GGUF nor safetensors to convert")
    if (total := re.search(r"-of-(\d+)", weights[0])) and len(weights) < int(total[1]):
        raise InputError(f"-hf {reference}: is only partly downloaded; run this again when online")
    if quant not in QUANTS:
        raise UsageError(f"-hf {reference}: has no GGUF, and converts only to {', '.join(QUANTS)}")
    small = [
        name
        for name in names
        if re.fullmatch(r"((\d+_\w+/)?config|tokenizer\w*)\.json|chat_template\.jinja", name)
    ]
    if obstacle := why_not_convertible(_download(repo, small, offline)):
        raise InputError(
            f"-hf {repo}: has no GGUF, and cannot be converted: {obstacle}; "
            + _remedies(repo, offline)
        )
    _log.info(f"Fetching {repo} and converting it to {quant}. This happens once.")
    folder = _download(repo, small + weights, offline)
    with blaming(output.parent, "make the folder"):
        output.parent.mkdir(parents=True, exist_ok=True)
    convert(repo, folder, quant, output)
    return output


def _remedies(repo: str, offline: bool) -> str:
    """Name the most used repositories that quantize this one, where the Hub can tell."""
    from huggingface_hub import list_models

    names: list[str] = []
    if not offline:
        # The search has no timeout of its own, and its failure must not hide the real cause.
        tags = [f"base_model:quantized:{repo}", "gguf"]
        search = start_thread(
            lambda: [m.id for m in list_models(filter=tags, sort="downloads", limit=3)]
        )
        with suppress(Exception):
            names = search.result(_SEARCH_SECONDS)
    ready = f"try -hf {' or '.join(names)}" if names else "look for a GGUF of it"
    return f"{ready}, or convert it with llama.cpp's convert_hf_to_gguf.py"


def model_files(names: list[str]) -> list[str]:
    return [name for name in _first_shards(names) if not _COMPANIONS.search(name)]


def head_files(names: list[str]) -> list[str]:
    return [name for name in _first_shards(names) if _head_kind(name)]


def _first_shards(names: list[str]) -> list[str]:
    return [name for name in sorted(names) if name.endswith(".gguf") and shards(name)[0] == name]


def _head_kind(name: str) -> str | None:
    found = _HEADS.search(name)
    return next(filter(None, found.groups())).lower().replace("assistant", "mtp") if found else None


def _note_head(repo: str, names: list[str], chosen: str) -> None:
    if (heads := head_files(names)) and chosen not in heads:
        kind = _head_kind(heads[0])
        _log.info(f"{repo} has a draft head too, for more speed. -hfd {repo}:{kind} fetches it.")


def _with_quant(names: list[str], quant: str) -> list[str]:
    if heads := [name for name in head_files(names) if _head_kind(name) == quant.lower()]:
        return sorted(heads, key=lambda name: _SECOND_CHOICE not in name.upper())
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(quant)}[.-]", re.IGNORECASE)
    return [name for name in model_files(names) if pattern.search(name)]


def _choose(reference: str, names: list[str], file: str | None, quant: str) -> str:
    if file:
        matches = [file] if file in names else []
    else:
        matches = _with_quant(names, quant or _DOWNLOADED_QUANT)
        matches += [] if quant else _with_quant(names, _SECOND_CHOICE) + model_files(names)
        matches += [] if quant else head_files(names)
    if not matches:
        listed = ", ".join(model_files(names) + head_files(names)) or "no GGUF"
        raise InputError(f"-hf {reference}: has no {file or quant}; it has {listed}")
    return matches[0]


def _already_here(repo: str, file: str | None, quant: str) -> Path | None:
    names = _local_files(repo)
    for name in [file] if file else _with_quant(names, quant):
        if set(shards(name)) <= set(names) and (folder := _local_folder(repo)):
            return folder / name
    return None


def _local_folder(repo: str) -> Path | None:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    for cache in hub_caches():
        # Ignoring every file lets a partly downloaded snapshot be found.
        with suppress(LocalEntryNotFoundError):
            found = snapshot_download(
                repo, cache_dir=cache, local_files_only=True, ignore_patterns="*"
            )
            return Path(found)
    return None


def _local_files(repo: str) -> list[str]:
    folder = _local_folder(repo)
    if folder is None:
        return []
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _remote_files(repo: str) -> list[str]:
    """List the repository's files, or only the downloaded files if the Hub cannot be reached."""
    from huggingface_hub import model_info

    try:
        # list_repo_files has no timeout, and would wait for ever on a network that stays silent.
        return [file.rfilename for file in model_info(repo, timeout=_HUB_SECONDS).siblings or ()]
    except Exception:
        if names := _local_files(repo):
            return names
        raise


def _download(repo: str, names: list[str], offline: bool) -> Path:
    from huggingface_hub import hf_hub_download

    if not set(names) <= set(_local_files(repo)):
        # Download every file: after a new commit, the new snapshot lacks the files that the old one
        # had.
        for name in names:
            hf_hub_download(repo, name, cache_dir=hub_caches()[0], local_files_only=offline)
    folder = _local_folder(repo)
    if folder is None:
        raise InputError(f"-hf {repo}: the download left no files in the Hub's cache")
    return folder


@contextmanager
def _hub_errors(reference: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # The Hub's client also raises HTTP and system errors.
        raise InputError(f"-hf {reference}: cannot fetch it: {one_line(error)}") from error
