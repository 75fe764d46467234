"""`make test-server-flags`: on llama.cpp's kernels, one command line gives both servers' tokens."""

import pytest

from benchmarks.clients import running
from benchmarks.harness import peer_path
from tests.rig.changes import CHANGES, SAMPLERS
from tests.rig.tiny_models import write_lora

PROMPT = "A cat is a pet. A dog is a pet. A cat is a pet: a small one.\nA dog is"


@pytest.mark.parametrize(
    ("flags", "adapter"),
    [*((it, "Q8_0") for it in SAMPLERS + CHANGES), ("--lora lora.gguf", "F16")],
)
def test_our_tokens_are_llama_servers(lookup, model_path, flags, adapter):
    matrices = {f"blk.{layer}.attn_q": (576, 576) for layer in range(0, 30, 3)}
    matrices["blk.20.ffn_down"] = 576, 1536
    write_lora("lora.gguf", matrices, rank=32, weights=adapter, deviation=0.07)
    line = ["-m", model_path, "-c", 512, "-t", 1, "-n", 40, "-s", 7, "--ignore-eos", "-fa", "on"]
    with running(peer_path("llama-server"), *line, *flags.split(), "-np", 1) as (_, http):
        theirs = http.post("/completion", json={"prompt": PROMPT, "return_tokens": True}).json()

    def ours(way, *more):
        return lookup(
            *line, *more, "-p", PROMPT, "--kernels", "llama", "--spec-type", way, "--json"
        ).json

    drafted = ours("prompt-lookup", "--prompt-lookup-min", 1, *flags.split())
    plain = ours("none", *flags.split())
    if adapter == "F16":  # llama.cpp's kernels sum such weights in another order in a batch.
        assert "lora_a in F16" in drafted["inexact"] and theirs["tokens"][0] == plain["tokens"][0]
    else:
        assert theirs["tokens"] == plain["tokens"] == drafted["tokens"] and drafted["n_drafted"]
