"""`lookup models`, and models by name or by `-md auto`, on caches that the test lays out."""

import io
import json
import re
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import constants

from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.models.convert import write_gguf
from tests.rig.tiny_models import WIDE, write_model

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


def test_a_sibling_goes_before_another_tokenizer(lookup):
    other = put("a-other.gguf")
    swap = {b"<0x41>": b"<0x42>", b"<0x42>": b"<0x41>"}
    other.write_bytes(re.sub(b"<0x4[12]>", lambda found: swap[found[0]], other.read_bytes()))
    assert "drafting with a-other.gguf" in lookup(*LINE).err
    put("b-sibling.gguf")
    assert "drafting with b-sibling.gguf" in lookup(*LINE).err


def test_without_one_it_gives_the_command_that_fetches_one(lookup, model_path, monkeypatch):
    monkeypatch.setattr("lookup_cli.jobs.draft_choice._SUGGESTED_BYTES", 1000)
    outcome = lookup(*LINE)
    assert "none is used" in outcome.err and outcome.json["n_predict"] == 8
    command = re.search("`lookup (.*)`", outcome.err)[1]
    lookup(*LINE, "--spec-type", "draft-model").assert_refused("-md auto", command)
    assert lookup(*command.split()).out == f"{model_path}\n"


@pytest.fixture
def everywhere():
    """Return the files, by the names that they are listed under."""
    layers = [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:12"}]
    put("ollama/manifests/registry/library/smol/135m", json.dumps({"layers": layers}))
    link = Path(f"hub/models--a--b/snapshots/{COMMIT}/in-hub.gguf")
    link.parent.mkdir(parents=True)
    link.symlink_to(put("hub/models--a--b/blobs/34").resolve())
    Path("llama").mkdir()
    return {
        "a/b:F32": put("ours/models/a--b-F32.gguf"),
        "a/b/in-hub.gguf": Path("hub/models--a--b/blobs/34"),
        "small.gguf": write_model("llama/small.gguf", "llama", weights="Q8_0"),
        "smol:135m": put("ollama/blobs/sha256-12"),
    }


def test_each_listed_name_runs(lookup, everywhere):
    put("llama/mmproj-small.gguf")
    put("llama/page.gguf", "<html>")
    listed = lookup("models", "--json").json["models"]
    assert [(m["name"], m["bytes"], m["quantization"]) for m in listed] == [
        (name, path.stat().st_size, "Q8_0" if name == "small.gguf" else "F32")
        for name, path in everywhere.items()
    ]
    assert re.search(r"smol:135m +[\d.]+ kB +F32 +Ollama", lookup("models").out)
    for name in everywhere:
        assert lookup("-m", name, "-md", name.upper(), "-p", "a", "-n", 2, "--json").json["tokens"]
    lookup("-m", "smol:1b", "-p", "a").assert_refused("smol:1b", "No such file")


def test_removing_asks_first_and_leaves_other_programs_files(lookup, everywhere, monkeypatch):
    def remove(name, reply):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(reply)))
        return lookup("models", "--remove", name)

    for reply in (b"", b"\n", b"no\n"):
        remove("a/b:F32", reply).assert_refused("not confirmed")
    remove("smol:135m", b"y\n").assert_refused("Ollama")
    remove("small.gguf", b"y\n").assert_refused("llama.cpp")
    remove("main.gguf", b"y\n").assert_refused("is not a name", status=2)
    assert all(path.exists() for path in everywhere.values())
    assert [remove(name, b"Y\r\n").status for name in ("a/b:F32", "a/b/in-hub.gguf")] == [0, 0]
    assert [path.exists() for path in everywhere.values()] == [False, False, True, True]
    assert not list(Path("hub").rglob("*.gguf"))


def test_ollamas_service_folder_is_searched_and_a_blob_of_its_own_says_so(lookup, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setattr("lookup_cli.models.local.OLLAMA_SERVICE_FOLDERS", [Path("service")])
    layers = [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:12"}]
    put("service/manifests/registry/library/own/1b", json.dumps({"layers": layers}))
    blob = put("service/blobs/sha256-12")
    assert lookup("-m", "own:1b", "-p", "a", "-n", 2, "--json").json["tokens"]
    blob.write_bytes(blob.read_bytes().replace(b"llama", b"other", 1))
    lookup("-m", "own:1b", "-p", "a").assert_refused("Ollama", "-hf")


def test_an_adapter_is_called_one(lookup):
    writer = gguf.GGUFWriter("lora.gguf", "llama")
    writer.add_type("adapter")
    writer.add_tensor("blk.0.attn_q.weight.lora_a", np.zeros((2, 64), np.float32))
    write_gguf(writer)
    lookup("-m", "lora.gguf", "-p", "a").assert_refused("lora.gguf", "is an adapter")


def test_a_model_named_by_a_commit_hash_goes_by_its_files_name():
    path = write_model(f"{'a1' * 20}.gguf", "llama").rename("smol.gguf")
    assert GgufModel(path).name == "smol"
