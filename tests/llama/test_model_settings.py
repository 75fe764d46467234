"""What a model's file asks for, and what a machine without OpenMP gets."""

import subprocess
import sys
from dataclasses import replace

import pytest

from lookup_cli.api import Model
from lookup_cli.llama.native_context import HAS_OPENMP
from lookup_cli.llama.settings import Engine, Sampling
from tests.rig.tiny_models import write_model

LINE = ("-p", "abc", "-n", 40, "-s", 1, "--json")


def test_recommended_sampling_applies_and_flags_win(lookup):
    usual = write_model("usual.gguf", "llama")
    keys = {"general.sampling.top_k": 2, "general.sampling.temp": 3.0}
    own = write_model("own.gguf", "llama", metadata=keys | {"general.sampling.mirostat": 7})

    def tokens(model, *flags):
        return lookup("-m", model, *LINE, *flags).json["tokens"]

    assert tokens(own) == tokens(usual, "--top-k", 2, "--temp", 3) != tokens(usual)
    assert tokens(own, "--top-k", 40, "--temp", 0.8) == tokens(usual)
    generation = Model(own).session().generate("abc", max_tokens=40, sampling=Sampling(seed=1))
    assert generation.result()["tokens"] == tokens(own)
    for sampling, flags in (
        (replace(Sampling(), seed=1), ()),
        (replace(Sampling(), seed=1, top_k=40), ("--top-k", 40)),
        (replace(Sampling(top_k=40), seed=1, temperature=0.8), ("--top-k", 40, "--temp", 0.8)),
    ):
        generation = Model(own).session().generate("abc", max_tokens=40, sampling=sampling)
        assert generation.result()["tokens"] == tokens(own, *flags)
    assert "recommends --mirostat 7, which" in lookup("-m", own, *LINE).err
    keys = {"general.sampling.sequence": "xtc;temp", "general.sampling.xtc_probability": 0.5}
    further = tokens(write_model("further.gguf", "llama", metadata=keys))
    assert further == tokens(usual, "--samplers", "xt", "--xtc-probability", 0.5) != tokens(usual)


@pytest.mark.parametrize("temperature", [0, 1])
def test_suppressed_tokens_never_come(lookup, temperature):
    usual = lookup("-m", write_model("a.gguf", "llama"), *LINE, "--temp", temperature).json[
        "tokens"
    ]
    banned = {"tokenizer.ggml.suppress_tokens": usual[:2]}
    model = write_model("b.gguf", "llama", metadata=banned)
    assert not set(usual[:2]) & set(
        lookup("-m", model, *LINE, "--temp", temperature).json["tokens"]
    )


def test_a_thread_pool_gives_the_same_answer(monkeypatch):
    def answer():
        model = Model(write_model("a.gguf", "llama"), engine=Engine(threads=2))
        result = model.session().generate("abc", max_tokens=20, sampling=Sampling(seed=1)).result()
        return result["tokens"], model._loaded.kv.context._pool is not None

    tokens, _ = answer()
    monkeypatch.setattr("lookup_cli.llama.context.HAS_OPENMP", False)
    assert answer() == (tokens, True)


COUNT_THREADS = """
import psutil, time
from lookup_cli.api import Engine, Model, Sampling

def note(when):
    time.sleep(0.2)  # Dismissed threads take a moment to go.
    print(when, psutil.Process().num_threads())

session = Model("a.gguf", engine=Engine(threads=3)).session()
note("loaded")
counts = []
for _ in session.generate("abc", max_tokens=300, sampling=Sampling(seed=1, ignore_eos=True)):
    counts.append(psutil.Process().num_threads())
print("answering", max(counts))
note("done")
"""


@pytest.mark.skipif(not HAS_OPENMP, reason="ggml's own pool is shared by all threads")
def test_a_thread_keeps_no_idle_workers():
    write_model("a.gguf", "llama")
    lines = subprocess.check_output([sys.executable, "-c", COUNT_THREADS], text=True).splitlines()
    counts = {when: int(count) for when, count in map(str.split, lines)}
    assert counts["loaded"] == counts["done"] <= counts["answering"] - 2
