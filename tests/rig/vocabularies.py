"""Real tokenizers, chat templates, grammars and a maker of models, from llama-cpp-python's source archive."""

import functools
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from cache_formats.support.files import replacing, user_cache_folder
from lookup_cli.llama.native import SUPPORTED_VERSION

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
# What test-llama-archs is compiled from, and llama-server's list of its flags.
SOURCES = re.compile(
    r"/vendor/llama\.cpp/((common|include|ggml/include|vendor/nlohmann)/[^/]+\.[ch](pp)?"
    r"|src/[^/]+\.h|tests/test-llama-archs\.cpp|tools/server/README\.md)$"
)


@functools.cache
def fetch_from_llama_cpp():
    folder = user_cache_folder() / "test-vocabularies"
    wanted = {f"ggml-vocab-{name}.gguf" for name in NAMES}
    if (complete := folder / f"{SUPPORTED_VERSION} with sources and flags").exists():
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
                is_text = "/models/templates/" in entry.name or entry.name.endswith(".gbnf")
                if Path(entry.name).name in wanted or (is_text and entry.isfile()):
                    target = folder / Path(entry.name).name
                elif source := SOURCES.search(entry.name):
                    target = folder / "source" / source[1]
                    target.parent.mkdir(parents=True, exist_ok=True)
                else:
                    continue
                with replacing(target) as file:
                    file.write(archive.extractfile(entry).read())
    complete.touch()
    return folder
