"""`-md auto`, on caches that the test lays out."""

import json
import re
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants
from tiny_models import WIDE, write_model

LINE = ("-m", "main.gguf", "-p", "abcabc", "-n", 8, "--temp", 0, "--check", "--json", "-md", "auto")
COMMIT = "0" * 40


@pytest.fixture(autouse=True)
def empty_machine(in_empty_folder, monkeypatch, tmp_path):
    monkeypatch.setattr("lookup_cli.models.local.user_cache_folder", lambda: Path("ours"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("LLAMA_CACHE", "llama")
    monkeypatch.setenv("OLLAMA_MODELS", "ollama")
    write_model("main.gguf", "llama", shape=WIDE)
    shutil.copy("main.gguf", "as-large.gguf")
    Path("cut.gguf").write_bytes(Path("main.gguf").read_bytes()[:100])


def put(path, content=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path).write_text(content) if content else write_model(path, "llama")


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("small.gguf", "small.gguf"),
        ("ours/models/small.gguf", "small.gguf"),
        ("llama/small.gguf", "small.gguf"),
        (f"hub/models--a--b/snapshots/{COMMIT}/small.gguf", "a/b/small.gguf"),
        ("ollama/blobs/sha256-12", "smol:135m"),
    ],
)
def test_a_small_model_is_found_and_named(lookup, path, name):
    put(path)
    layers = [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:12"}]
    put("ollama/manifests/registry/library/smol/135m", json.dumps({"layers": layers}))
    put("ollama/manifests/registry/library/smol/broken", "[")
    outcome = lookup(*LINE, "--spec-type", "draft-model", "--spec-draft-p-min", 0)
    assert f"drafting with {name} " in outcome.err
    assert (
        outcome.json["check"]["identical"] and outcome.json["sources"]["draft_model"]["n_drafted"]
    )


def test_without_one_that_fits_it_says_so(lookup):
    other = put("other-tokenizer.gguf")
    swap = {b"<0x41>": b"<0x42>", b"<0x42>": b"<0x41>"}
    other.write_bytes(re.sub(b"<0x4[12]>", lambda found: swap[found[0]], other.read_bytes()))
    outcome = lookup(*LINE)
    assert "none is used" in outcome.err and outcome.json["n_predict"] == 8
    lookup(*LINE, "--spec-type", "draft-model").assert_refused("-md auto", "-hfd")
