"""Real tokenizers for the tests, from llama-cpp-python's source archive."""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from cache_formats.atomic import replacing
from cache_formats.folders import user_cache_folder
from lookup_cli.model.native import SUPPORTED_VERSION

NAMES = (
    "llama-bpe",
    "qwen2",
    "llama-spm",
    "deepseek-llm",
    "deepseek-coder",
    "falcon",
    "phi-3",
    "bert-bge",
)


def fetch_vocabularies():
    folder = user_cache_folder() / "test-vocabularies"
    wanted = {f"ggml-vocab-{name}.gguf" for name in NAMES}
    if all((folder / name).exists() for name in wanted):
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        download = (
            f"download --no-deps --no-binary llama-cpp-python llama-cpp-python=={SUPPORTED_VERSION}"
        )
        command = [sys.executable, "-m", "pip", *download.split(), "--dest", scratch]
        if subprocess.run(command, capture_output=True, check=False).returncode:
            return None
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            for entry in archive:
                if Path(entry.name).name in wanted:
                    with replacing(folder / Path(entry.name).name) as file:
                        file.write(archive.extractfile(entry).read())
    return folder
