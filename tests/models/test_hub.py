"""`-hf` on a Hub cache that the test lays out, and the conversion on the real model."""

import http.server
import json
import os
import threading
from pathlib import Path
from urllib.parse import unquote

import gguf
import numpy as np
import pytest
from huggingface_hub import HfApi, constants

from cache_formats.support.errors import InputError
from lookup_cli.models.hub import fetch_model

FILES = ["m-F16.gguf", "m-IQ4_K_M.gguf", "m-Q4_K_M.gguf", "mmproj-Q8_0.gguf"]
FILES += ["q8/m-Q8_0-00001-of-00002.gguf", "q8/m-Q8_0-00002-of-00002.gguf"]


@pytest.fixture
def snapshot(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    folder = tmp_path / "models--a--b/snapshots/0123"
    (folder / "q8").mkdir(parents=True)
    Path("models--a--b/refs").mkdir()
    Path("models--a--b/refs/main").write_text("0123")
    return folder


def test_a_quant_or_a_file_is_chosen(snapshot):
    for name in FILES:
        (snapshot / name).touch()
    assert fetch_model("a/b", offline=True) == snapshot / "m-Q4_K_M.gguf"
    assert fetch_model("a/b:q8_0", offline=True) == snapshot / FILES[4]
    assert fetch_model("a/b", "m-F16.gguf", offline=True) == snapshot / "m-F16.gguf"
    with pytest.raises(InputError, match=r"has no Q2_K; it has m-F16\.gguf"):
        fetch_model("a/b:Q2_K", offline=True)
    with pytest.raises(InputError, match="--offline"):
        fetch_model("a/other", offline=True)


def test_heads_are_not_the_model_and_q8_0_is_the_second_choice(snapshot, caplog):
    caplog.set_level("INFO", "lookup")
    heads = [f"{kind}-m-Q4_K_M.gguf" for kind in ("eagle3", "mtp", "dflash", "dspark")]
    for name in (*heads, "imatrix.gguf", "m-BF16.gguf"):
        (snapshot / name).touch()
    assert fetch_model("a/b", offline=True).name == "m-BF16.gguf"
    (snapshot / "m-Q8_0.gguf").touch()
    assert fetch_model("a/b", offline=True).name == "m-Q8_0.gguf"
    assert fetch_model("a/b", heads[0], offline=True).name == heads[0]
    assert fetch_model("a/b:MTP", offline=True).name == heads[1]
    assert "-hfd a/b:dflash fetches it" in caplog.text


def test_llama_cache_is_read_and_written(snapshot, monkeypatch, tmp_path):
    (snapshot / FILES[2]).touch()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path))
    assert fetch_model("a/b", offline=True) == snapshot / FILES[2]

    def download(repo, name, cache_dir, **_):
        (cache_dir / snapshot.relative_to(tmp_path) / name).touch()

    monkeypatch.setattr("lookup_cli.models.hub._remote_files", lambda _: FILES)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert fetch_model("a/b:F16") == snapshot / FILES[0]


def test_a_token_goes_to_the_hub_and_is_never_shown(spawn):
    seen = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["Authorization"])
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {**os.environ, "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        _, err = spawn("-hf", "a/gated", "-hft", "hf_word", "-p", "a", env=env).communicate()
        server.shutdown()
    assert "Bearer hf_word" in seen
    assert b"a/gated" in err and b"hf_word" not in err


def test_another_architecture_is_not_converted(snapshot):
    (snapshot / "config.json").write_text('{"model_type": "gpt2"}')
    (snapshot / "tokenizer.json").write_text("{}")
    (snapshot / "model.safetensors").touch()
    with pytest.raises(InputError, match="gpt2, not llama"):
        fetch_model("a/b", offline=True)


def test_a_model_is_converted_once_and_rightly(snapshot, monkeypatch):
    monkeypatch.setenv("LOOKUP_CACHE_DIR", "kept")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 2}
    config = {"model_type": "llama", "num_hidden_layers": 1, "max_position_embeddings": 9, **sizes}
    (snapshot / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 1e-5}))
    vocabulary = {"model": {"vocab": {"a": 0, "b": 1}, "merges": ["a b"]}, "added_tokens": []}
    (snapshot / "tokenizer.json").write_text(
        json.dumps(vocabulary | {"pre_tokenizer": {"type": "ByteLevel"}})
    )
    values = np.arange(64, dtype="<f4").reshape(8, 8)
    stored = {
        "q": ("BF16", values.view("<u2")[:, 1::2]),
        "v": ("F16", values.astype("<f2")),
        "o": ("F32", values),
    }
    header, data = {"__metadata__": {}}, b""
    for name, (kind, array) in stored.items():
        place = [len(data), len(data := data + array.tobytes())]
        header[f"model.layers.0.self_attn.{name}_proj.weight"] = {
            "dtype": kind,
            "shape": [8, 8],
            "data_offsets": place,
        }
    text = json.dumps(header).encode()
    (snapshot / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)

    path = fetch_model("a/b:F32", offline=True)
    found = {tensor.name: tensor.data.tolist() for tensor in gguf.GGUFReader(path).tensors}
    assert found == {
        "blk.0.attn_q.weight": values[[0, 2, 1, 3, 4, 6, 5, 7]].tolist(),  # Halves become pairs.
        "blk.0.attn_v.weight": values.tolist(),
        "blk.0.attn_output.weight": values.tolist(),
    }
    (snapshot / "model.safetensors").unlink()
    assert fetch_model("a/b:F32", offline=True) == path


def test_a_download_that_meets_a_new_commit_ends_whole(snapshot, monkeypatch):
    shards, newer = FILES[4:], snapshot.with_name("4567")
    (snapshot / shards[0]).touch()

    def download(repo, name, **_):
        Path("models--a--b/refs/main").write_text(newer.name)
        (newer / name).parent.mkdir(parents=True, exist_ok=True)
        (newer / name).touch()

    monkeypatch.setattr("lookup_cli.models.hub._remote_files", lambda _: shards)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert fetch_model("a/b:Q8_0") == newer / shards[0]
    assert all((newer / name).exists() for name in shards)


def test_a_head_is_known_by_its_folder_or_the_end_of_its_name(snapshot):
    (snapshot / "MTP").mkdir()
    for name in (
        "MTP/gemma-4-12B-it-Q8_0-MTP.gguf",
        "m-Q8_0.eagle3.gguf",
        "m-BF16.gguf",
        "m-DSpark-Q8_0.gguf",
        "m-it-assistant-Q8_0.gguf",
    ):
        (snapshot / name).touch()
    assert fetch_model("a/b", offline=True).name == "m-BF16.gguf"
    assert fetch_model("a/b:dspark", offline=True).name == "m-DSpark-Q8_0.gguf"
    (snapshot / "m-MTP-Q8_0.gguf").touch()  # A whole model that has its MTP layer.
    assert fetch_model("a/b", offline=True).name == "m-MTP-Q8_0.gguf"


def test_a_model_that_cannot_be_converted_names_its_quantizations(snapshot, monkeypatch):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            is_asked = "base_model:quantized:a/b" in unquote(self.path)
            self.wfile.write(json.dumps([{"id": "c/b-GGUF"}] * is_asked).encode())

    (snapshot / "config.json").write_text('{"model_type": "gpt2"}')
    (snapshot / "tokenizer.json").write_text("{}")
    names = ["config.json", "tokenizer.json", "model.safetensors"]
    monkeypatch.setattr("lookup_cli.models.hub._remote_files", lambda _: names)
    monkeypatch.setattr("lookup_cli.models.hub._download", lambda *_: snapshot)
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        api = HfApi(f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("huggingface_hub.list_models", api.list_models)
        with pytest.raises(InputError, match=r"try -hf c/b-GGUF, or .* convert_hf_to_gguf\.py"):
            fetch_model("a/b")
        server.shutdown()
