"""`generate` from the command line."""

import json
import os
from pathlib import Path

import pytest

from lookup_cli.engine.session import check_against_plain
from tests.rig import oracle
from tests.rig.prompts import REPETITIVE
from tests.rig.tiny_models import write_model

KEYS = "text tokens stop_reason n_prompt n_predict n_steps n_drafted n_accept t_prompt_ms t_decode_ms tokens_per_second"


@pytest.fixture
def generate(lookup, model_path):
    return lambda *args: lookup("generate", "-m", model_path, "--temp", 0, "-c", 256, *args)


def test_a_chat_answer(generate):
    result = generate("--chat", "-p", "What is the capital of France?", "-n", 150, "--json").json
    assert set(KEYS.split()) <= set(result)
    assert ("Paris" in result["text"], result["stop_reason"]) == (True, "eos")
    flags = ("-p", "What is the capital of France?", "-n", 20, "--json")
    longer = generate(*flags, "-sys", "Be brief.", "--ignore-eos").json
    assert (longer["n_predict"], longer["n_prompt"] < result["n_prompt"]) == (20, True)


def test_a_llama_lookup_line_runs_without_a_command(lookup, model_path):
    engine = "-ngl all --no-mmap -fa on -ctk q8_0 -ctv q8_0 -c 0 -b 16 -ub 8 -t 2 -tb 2 -co off"
    outcome = lookup(
        "-m",
        model_path,
        "-p",
        REPETITIVE,
        "-n",
        9,
        "-n",
        4,
        "--draft-max",
        16,
        "--top-k",
        1,
        "-s",
        1,
        *engine.split(),
    )
    assert outcome.out == " three four five six"
    assert "4 tokens" in outcome.err.splitlines()[-1]


@pytest.mark.parametrize("num_prompt", [240, 250, 255])
def test_a_full_context_is_a_clean_stop(generate, num_prompt):
    result = generate("-p", " a" * num_prompt, "-n", -1, "--draft", 16, "--json").json
    assert (result["n_prompt"] + result["n_predict"], result["stop_reason"]) == (256, "context")


def test_prompts_that_cannot_work(generate):
    generate("-p", " a" * 256).assert_refused("256 tokens", "context of 256", "-c")
    generate("-p", "").assert_refused("prompt is empty", status=2)


@pytest.mark.parametrize("batch", [1, 2, 3, 5])
def test_a_tiny_batch_works(generate, batch):
    assert (
        generate("-p", REPETITIVE, "-n", 4, "-b", batch, "--draft", 16).out
        == " three four five six"
    )


def test_the_context_grows_to_what_the_prompt_needs(lookup):
    model = write_model("long.gguf", "llama", context=20_000)
    assert lookup("-m", model, "-p", "ab" * 4500, "-n", 3, "--json").json["n_predict"] == 3


@pytest.mark.parametrize("max_tokens", [4, 5, 6])
def test_a_cut_character_is_left_out(generate, max_tokens):
    flags = ("-p", "🚲你🎉" * 6, "-n", max_tokens)
    text = generate(*flags).out
    assert text == generate(*flags, "--spec-type", "none").out
    assert text.startswith("🚲")
    assert "\ufffd" not in text


@pytest.mark.parametrize("name", ["new.bin", "new.lkc"])
def test_a_dynamic_cache_is_created_and_grows(generate, tokenizer, name):
    flags = (
        "-p",
        "The capital of France",
        "-n",
        12,
        "-lcd",
        name,
        "--spec-type",
        "ngram-cache",
        "--json",
    )
    first = generate(*flags).json
    counts = oracle.count(
        [[*tokenizer.encode(b"The capital of France"), *first["tokens"]]], (1, 2, 3, 4)
    )
    assert oracle.read_any(name) == counts
    generate(*flags)
    assert oracle.read_any(name) == oracle.add(counts, counts)
    assert generate(*flags).json["sources"]["dynamic"]["n_accept"] > 6
    assert os.stat(name).st_mode & 0o777 == 0o600


def test_a_damaged_dynamic_cache_is_left_alone(generate):
    Path("bad").write_bytes(b"these are someone's notes")
    generate("-p", "a", "-lcd", "bad").assert_refused("bad", "damaged")
    assert Path("bad").read_bytes() == b"these are someone's notes"
    generate("-p", "a", "-lcd", "no/folder").assert_refused("no/folder", "cannot write")
    generate("-p", "a", "-lcd", ".").assert_refused("directory")
    generate("-p", "a", "-lcs", oracle.write_llama("big", {(1, 2): {60_000: 9}})).assert_refused(
        "big", "60000"
    )


def test_bad_models(lookup, model_path):
    Path("text.gguf").write_text("not a model")
    with model_path.open("rb") as model:
        start = model.read(3_000_000)
    Path("cut.gguf").write_bytes(start)
    Path("stub.gguf").write_bytes(start[:2000])
    for name, cause in (
        ("gone.gguf", "No such file"),
        ("text.gguf", "not a GGUF"),
        ("cut.gguf", "cannot load"),
        ("stub.gguf", "cannot load"),
    ):
        lookup("generate", "-m", name, "-p", "a").assert_refused(name, cause)
    bare = write_model("bare.gguf", "llama", template=None)
    lookup("generate", "-m", bare, "-p", "a", "--chat").assert_refused(
        "bare.gguf", "no chat template"
    )


def test_commands_that_only_tokenize_need_no_weights(lookup, vocabulary_path):
    flags = ("-m", vocabulary_path("qwen2"), "-p", "a b")
    assert lookup("tokenize", *flags, "-o", "a.npy", "--json").json["n_tokens"] == 2
    lookup("generate", *flags).assert_refused("qwen2", "cannot load")


def test_a_closed_pipe_ends_quietly(spawn, model_path):
    process = spawn("generate", "-m", model_path, "-p", REPETITIVE, "--temp", 0, "-c", 2048)
    assert process.stdout.read(6) == b" three"
    process.stdout.close()
    assert process.wait() == 0
    assert b"rror" not in process.stderr.read()


def test_without_a_model_the_default_is_named(lookup, model_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "lookup_cli.cli.options.common.fetch_model",
        lambda repo, *_, **__: asked.append(repo) or model_path,
    )
    outcome = lookup("generate", "-p", "a", "-n", 1, "--json")
    assert json.loads(outcome.out)["n_predict"] == 1
    assert asked == ["HuggingFaceTB/SmolLM2-360M-Instruct"]
    assert asked[0] in outcome.err


def test_a_reported_seed_repeats_the_run(lookup, model_path):
    line = ("-m", model_path, "-p", "Once", "-n", 12, "--json")
    first = lookup(*line).json
    assert lookup(*line, "-s", first["seed"], "--spec-type", "none").json["text"] == first["text"]


def test_a_message_keeps_its_backslashes_unless_asked(lookup):
    flags = ("-m", write_model("a.gguf", "llama"), "-n", 1, "--display-prompt")
    typed = r"C:\new"
    for where in (("--chat", "-p", typed), ("-sys", typed, "-p", "a")):
        assert typed in lookup(*flags, *where).out
        assert "C:\new" in lookup(*flags, *where, "-e").out
    assert "C:\new" in lookup(*flags, "-p", typed).out


def test_an_invalid_answer_or_a_difference_is_exit_status_1(lookup, monkeypatch):
    flags = ("-m", write_model("a.gguf", "llama"), "-p", "a", "--temp", 0)
    schema = ("-j", '{"const": "abcdef"}')
    assert [lookup(*flags, *schema, "-n", count).status for count in (20, 3)] == [0, 1]
    assert lookup(*flags, "-n", 4, "--check").status == 0
    monkeypatch.setattr(
        "lookup_cli.cli.chat.presenter.check_against_plain",
        lambda model, request, tokens: check_against_plain(model, request, [9, *tokens[1:]]),
    )
    outcome = lookup(*flags, "-n", 4, "--check")
    assert (outcome.status, "differs at token 0" in outcome.err) == (1, True)
