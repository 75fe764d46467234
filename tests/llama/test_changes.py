"""Further samplers, and changes to a model: each acts, and no draft or cache undoes that."""

import dataclasses
from pathlib import Path

import gguf
import numpy as np
import pytest

from lookup_cli.llama.context import Context
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.identity import arithmetic_of, weights_digest
from lookup_cli.llama.placement_settings import PlacementSettings
from lookup_cli.llama.settings import Engine, Sampling
from tests.rig.changes import CHANGES, SAMPLERS
from tests.rig.kernel_rig import needs_kernels
from tests.rig.tiny_models import write_lora, write_model

MATRICES = {"blk.0.attn_v": (64, 64), "blk.1.ffn_down": (64, 128), "blk.1.ffn_up": (128, 64)}


@pytest.fixture
def answer(lookup):
    write_model("a.gguf", "llama", padding=4)
    write_lora("lora.gguf", MATRICES)
    line = ("-m", "a.gguf", "-p", "abcabcfed" * 9, "-n", 60, "-s", 1, "--ignore-eos", "--json")
    return lambda *flags: lookup(*line, *flags)


@needs_kernels
@pytest.mark.parametrize("flags", SAMPLERS + CHANGES)
def test_each_acts_and_drafts_change_no_token(answer, flags):
    plain, drafted = (
        answer(*flags.split(), "--spec-type", way).json for way in ("none", "prompt-lookup")
    )
    assert drafted["tokens"] == plain["tokens"]
    assert drafted["n_drafted"] and not drafted["inexact"]
    greedy = ["--temp", 0] if "--temp 0 " in f"{flags} " else []
    assert plain["tokens"] != answer("--spec-type", "none", *greedy).json["tokens"]


def logits(path, **settings):
    engine = Engine(threads=1, **settings)
    context = Context(GgufModel(Path(path), engine), engine, 256, 1)
    return context.decode(range(100, 109), range(9), 9).copy()


def test_an_adapter_gives_the_logits_of_the_merged_model(answer):
    adapter = {it.name: it.data for it in gguf.GGUFReader("lora.gguf").tensors}
    for tensor in gguf.GGUFReader(write_model("merged.gguf", "llama", padding=4), "r+").tensors:
        if f"{tensor.name}.lora_a" in adapter:
            tensor.data[:] += (
                0.5 * adapter[f"{tensor.name}.lora_b"] @ adapter[f"{tensor.name}.lora_a"]
            )
    merged = logits("merged.gguf")
    assert np.allclose(logits("a.gguf", lora_scaled="lora.gguf:0.5"), merged, atol=0.02)
    assert not np.allclose(logits("a.gguf"), merged, atol=0.2)


CHANGE_NO_CELL = """ctx_size threads threads_batch mmap packing mlock check_tensors parallel prompt_cache
    prompt_cache_size cache_ram swa_full""".split()  # noqa: SIM905
CHANGE_CELLS = {
    "flash_attn": "off",
    "cache_type_k": "q8_0",
    "cache_type_v": "q8_0",
    "kernels": "llama",
    "rope_scaling": "yarn",
    "rope_scale": 2,
    "rope_freq_scale": 0.25,
    "rope_freq_base": 9,
    **dict.fromkeys(("yarn_ext_factor", "yarn_attn_factor", "yarn_beta_slow", "yarn_beta_fast"), 2),
    "yarn_orig_ctx": 64,
    "lora": "lora.gguf",
    "lora_scaled": "lora.gguf:2",
    "override_kv": "llama.attention.layer_norm_rms_epsilon=float:0.1",
}
ON_LLAMAS_KERNELS = {"batch_size": 16, "ubatch_size": 8, "exact": True}


@needs_kernels
def test_the_prompt_cache_knows_every_setting_that_changes_a_cell(answer):
    """A new setting must be put in one of these lists. `make test-gpu` has those of placement."""
    listed = {*CHANGE_NO_CELL, *CHANGE_CELLS, *ON_LLAMAS_KERNELS, *PlacementSettings.settings()}
    assert listed == {field.name for field in dataclasses.fields(Engine)}

    def identity(loaded, **more):
        model = GgufModel(Path("a.gguf"), loaded)
        engine = dataclasses.replace(loaded, **more)
        return weights_digest(model) + arithmetic_of(Context(model, loaded, 256, 1), engine)

    found = [identity(Engine(**{name: value})) for name, value in CHANGE_CELLS.items()]
    found += [identity(Engine(kernels="llama"), **{n: it}) for n, it in ON_LLAMAS_KERNELS.items()]
    write_lora("lora.gguf", MATRICES, seed=1)
    found += [identity(Engine()), identity(Engine(lora="lora.gguf"))]
    assert len(set(found)) == len(found)


def test_a_stretched_context_is_no_longer_warned_of(answer):
    assert "may answer badly past 512" in answer("-c", 1024).err
    assert "badly" not in answer("-c", 1024, "--rope-scaling", "yarn", "--rope-scale", 2).err
    assert "badly" not in answer("-c", 1024, "--override-kv", "llama.context_length=int:1024").err


@pytest.mark.parametrize(
    ("flags", "words", "status"),
    [
        ("--samplers top_k;best", ["--samplers", "'best'", "typ_p"], 2),
        ("--mirostat 3", ["--mirostat", "0 to 2"], 2),
        ("--logit-bias 5", ["--logit-bias", "15043"], 2),
        ("--logit-bias 9999+1", ["logit_bias", "token id"], 2),
        ("--rope-scale 2 --rope-freq-scale 0.5", ["inverse"], 2),
        ("--override-kv a=yes", ["--override-kv", "TYPE:VALUE"], 2),
        ("--override-kv a=bool:maybe", ["--override-kv", "TYPE:VALUE"], 2),
        ("--lora-scaled lora.gguf", ["--lora-scaled", "FILE:SCALE"], 2),
        ("--lora none.gguf", ["none.gguf", "No such file"], 1),
        ("--lora a.gguf", ["a.gguf", "no LoRA adapter"], 1),
        ("--lora other.gguf", ["other.gguf", "no LoRA adapter for this model"], 1),
    ],
)
def test_bad_settings(answer, flags, words, status):
    write_lora("other.gguf", {"blk.0.attn_v": (32, 32)})
    answer(*flags.split()).assert_refused(*words, status=status)


def test_an_override_that_is_not_read_is_named(answer):
    overrides = "llama.context_length=str:long,llama.contxt=int:9,general.sampling.top_k=int:1"
    outcome = answer("--override-kv", overrides)
    assert "--override-kv llama.context_length, llama.contxt: no effect" in outcome.err
    assert outcome.json["tokens"] == answer("--top-k", 1).json["tokens"]


def test_samplers_have_llama_cpps_spellings():
    spellings = ("Top-K;temp", "kt", ["topk", "temperature"], "top_k, temperature")
    assert {Sampling(samplers=it).samplers for it in spellings} == {("top_k", "temperature")}
