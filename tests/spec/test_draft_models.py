"""Draft models, lookahead and other engines' settings, live."""

import functools
import json
from dataclasses import replace

import pytest

from lookup_cli.constraints.structure import Schema
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.jobs.configs import combine, load_config, prepared
from lookup_cli.llama.settings import Sampling
from lookup_cli.spec.settings import DraftFiles, Speculation
from tests.rig.prompts import CODE
from tests.rig.tiny_models import write_model

PEOPLE = '{"name": "Ada", "city": "London", "age": 36}\n' * 4
SCHEMA = Schema({"type": "object", "required": ["name", "age"]}, "schema")
TINY = (
    "-p",
    "abcabdfe" * 4,
    "-n",
    40,
    "--ignore-eos",
    "-s",
    1,
    "--temp",
    0.3,
    "-t",
    1,
    "--check",
    "--json",
)


def lookahead(window, ngram, verify, **more):
    sizes = {
        "lookahead_windows_size": window,
        "lookahead_ngram_size": ngram,
        "lookahead_verification_set_size": verify,
    }
    return {"speculative_decoding_mode": "LOOKAHEAD_DECODING", **sizes, **more}


CONFIGS = [
    {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 5},
    {"method": "draft_model", "num_speculative_tokens": 3},
    {"draftingTopK": 4, "draftingStep": 4, "verifySize": 16},
    lookahead(8, 1, 1, enable_b10_lookahead=True),
    lookahead(3, 8, 3),
    lookahead(7, 3, 7),
]


@pytest.fixture(scope="module")
def answer(model):
    @functools.cache
    def generate(speculation, prompt, seed, constrained):
        sampling = Sampling(temperature=0) if seed is None else Sampling(seed=seed)
        request = Request(
            max_tokens=20, sampling=sampling, structure=SCHEMA if constrained else None
        )
        return (
            Session(model, speculation, DraftFiles())
            .generate(replace(request, prompt=model.tokenizer.encode(prompt.encode())))
            .finish()
        )

    return generate


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: "-".join(map(str, config.values())))
def test_configs_accept_tokens_and_equal_plain(model, k_quant_path, answer, config):
    speculation = combine(
        {"draft_model": str(k_quant_path)}, load_config(json.dumps(config)), "auto"
    )
    speculation = prepared(speculation, model.gguf.path, model.engine)
    for request in ((CODE, None, False), (PEOPLE, 3, True)):
        drafted = answer(speculation, *request)
        assert drafted.tokens == answer(Speculation(spec_type="none"), *request).tokens
        assert drafted.figures.num_accepted > 0


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 2, 1), (5, 2, 3), (1, 6, 1), (4, 3, 70), (15, 5, 15)]
)
def test_lookahead_takes_any_shape(lookup, shape):
    config = json.dumps(lookahead(*shape))
    outcome = lookup("-m", write_model("a.gguf", "llama"), *TINY, "--speculative-config", config)
    result, (window, ngram, verify) = outcome.json, shape
    assert result["check"]["identical"]
    assert (result["n_accept"] > 0) == (ngram > 1)
    most = max(ngram - 2, 0) + (window - 1 + verify) * (ngram - 1)
    assert (
        sum(source["n_drafted"] for source in result["sources"].values())
        <= most * result["n_steps"]
    )


def test_lookahead_gains_with_nothing_to_copy_and_says_when_it_is_not_exact(lookup, model_path):
    shape = ("--lookahead-window", 15, "--lookahead-ngram", 5, "--lookahead-verify", 15)
    flags = ("-m", model_path, "-p", "The", "-n", 20, "--temp", 0, "--spec-type", "lookahead")
    ours = lookup(*flags, *shape, "--json", "--check").json
    assert ours["n_predict"] > ours["n_steps"]
    assert (ours["inexact"], ours["check"]["identical"]) == (None, True)
    theirs = lookup(*flags, *shape, "--kernels", "llama", "-n", 9)
    assert theirs.err.count("exact only in steps of up to 63 tokens") == 1


@pytest.mark.parametrize(
    ("main", "helper"),
    [({}, {"padding": 9}), ({"padding": 9}, {}), ({}, {"context": 256})],
    ids=["padded helper", "padded main", "shorter context"],
)
def test_a_draft_model_that_differs_a_little_works(lookup, main, helper):
    flags = (
        "-m",
        write_model("a.gguf", "llama", **main),
        "-md",
        write_model("b.gguf", "llama", **helper),
    )
    result = lookup(
        *flags,
        *TINY,
        "-n",
        300,
        "--spec-type",
        "draft-simple",
        "--spec-draft-p-min",
        0,
        "--draft",
        3,
    ).json
    assert result["check"]["identical"]
    assert result["sources"]["draft_model"]["n_accept"] > 100


@pytest.mark.parametrize(
    "architectures",
    [("mamba", "mamba"), ("lfm2", "lfm2"), ("llama", "lfm2"), ("lfm2", "gemma3")],
    ids="-".join,
)
def test_a_running_state_gets_a_chain(lookup, architectures):
    main, helper = (write_model(f"{n}.gguf", kind) for n, kind in enumerate(architectures))
    outcome = lookup(
        "-m",
        main,
        "-md",
        helper,
        *TINY,
        "--temp",
        0,
        "--spec-draft-top-k",
        3,
        "--spec-draft-steps",
        3,
    )
    assert outcome.json["check"]["identical"]
    assert ("chain" in outcome.err) == (architectures[0] == "mamba")
    # Another model's guesses are right only by chance.
    assert outcome.json["n_accept" if len(set(architectures)) == 1 else "n_drafted"] >= 25


@pytest.fixture
def own_drafter(in_empty_folder):
    """The flags for a tiny model that drafts for itself."""
    path = write_model("a.gguf", "llama")
    return ("-m", path, "-md", path, *TINY, "--spec-type", "draft-model")


def test_a_draft_batch_of_one(lookup, own_drafter):
    result = lookup(*own_drafter, "--spec-draft-p-min", 0, "--spec-draft-batch-size", 1).json
    assert result["check"]["identical"] and result["n_accept"]


def test_an_unsure_draft_model_stops(lookup, own_drafter):
    strict, lax = (lookup(*own_drafter, "--spec-draft-p-min", p).json for p in (1, 0))
    assert strict["n_drafted"] == 0 < lax["n_drafted"]


def test_clashes_are_refused(lookup, model_path):
    flags = ("generate", "-m", model_path, "-p", "a")
    write_model("b.gguf", "llama")
    lookup(*flags, "-md", "b.gguf", "--spec-type", "lookahead").assert_refused(
        "-md", "--spec-type", status=2
    )
    lookup(*flags, "--spec-type", "draft-model").assert_refused("-md", status=2)
