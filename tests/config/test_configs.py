"""vLLM's, Baseten's and Edge-LLM's settings, without a model."""

import json
import shlex
from pathlib import Path

import pytest

from tests.rig.logs import BASETEN, EDGE, NGRAM
from tests.rig.tiny_models import write_model

BOMB = "a: &a [x, x, x, x, x, x, x, x]\n" + "".join(
    f"{b}: &{b} [{f'*{a}, ' * 8}]\n" for a, b in zip("abcdefghi", "bcdefghij", strict=True)
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_whole_baseten_file(lookup, encoding):
    Path("config.yaml").write_bytes(BASETEN.replace("\n", "\r\n").encode(encoding))
    facts = lookup("config", "config.yaml", "--json").json
    assert (facts["dialect"], facts["method"], facts["largest_step"]) == (
        "Baseten",
        "lookahead",
        6 + 5 * 7,
    )
    assert "model_name, resources, trt_llm.build.base_model" in facts["warnings"][0]


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (
            '{"method": "ngram", "num_speculative_tokens": "5", "prompt_lookup_max": 4.0, "model": null,}',
            "prompt-lookup --spec-draft-n-max 5 --prompt-lookup-max 4",
        ),
        (
            '{"model": "a/b", "num_speculative_tokens": 3}',
            "draft-model --spec-draft-n-max 3 -hfd a/b --spec-draft-p-min 0.0",
        ),
        (EDGE, "auto --spec-draft-top-k 4 --spec-draft-steps 4 --spec-draft-verify-size 15"),
        (EDGE.replace("16", "1"), "none"),
        (
            '{"method": "ngram_gpu", "num_speculative_tokens": 3}',
            "prompt-lookup --spec-draft-n-max 3",
        ),
        ('{"method": "suffix", "num_speculative_tokens": 32}', "auto --spec-draft-n-max 32"),
        ('{"method": "suffix", "suffix_decoding_max_tree_depth": 8}', "auto --spec-draft-n-max 8"),
        (
            '{"speculative_config": {"decoding_type": "NGram", "max_draft_len": 4}}',
            "prompt-lookup --spec-draft-n-max 4 --prompt-lookup-min 1 --prompt-lookup-max 2",
        ),
        ('{"speculator": {"enable_b10_lookahead": true, "lookahead_ngram_size": 1}}', "auto"),
    ],
)
def test_a_config_is_shown_as_flags(lookup, config, flags):
    assert lookup("config", config, "--json").json["flags"] == f"--spec-type {flags}"
    assert flags in lookup("config", config).out


def test_those_flags_give_the_same_replay(lookup, model_path, samples):
    config = '{"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 3}'
    stats = ("stats", "-m", model_path, "-f", samples / "log.jsonl", "--json")
    by_flags = lookup(*stats, *shlex.split(lookup("config", config, "--json").json["flags"])).json
    Path("live.yaml").write_text(BASETEN)
    outcome = lookup(
        *stats, "--compare", "--speculative-config", config, "--speculative-config", "live.yaml"
    )
    rows = {row["name"]: row for row in outcome.json["compare"]}
    assert rows["config 1"]["n_accept"] == by_flags["n_accept"] < rows["auto"]["n_accept"]
    assert "live.yaml: needs a model that runs" in outcome.err


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"method": "guess", "num_speculative_tokens": 3}', ["unknown method", "guess"]),
        ('{"method": "n-gram", "num_speculative_tokens": 3}', ["did you mean ngram"]),
        ('{"method": "ngram"}', ["num_speculative_tokens is missing"]),
        (
            '{"method": "ngram", "num_speculative_token": 3}',
            ["did you mean num_speculative_tokens"],
        ),
        (
            '{"method": "ngram", "num_speculative_tokens": true}',
            ["num_speculative_tokens", "whole number"],
        ),
        ("docker_server: {start_command: vllm serve m}", ["no command with --speculative-config"]),
        ('{"method": "ngram", "method": "ngram"}', ["twice"]),
        ('{"method": "ngram", "verifySize": 3}', ["mixes", "verifySize"]),
        (EDGE.replace("16", "0"), ["verifySize", "from 1"]),
        (
            BASETEN.replace("LOOKAHEAD_DECODING", "LOOKAHEAD_DECODE"),
            ["did you mean LOOKAHEAD_DECODING"],
        ),
        (BASETEN.replace("speculator", "speculater"), ["speculater", "misspelt"]),
        (BASETEN.replace("windows_size", "window_size"), ["did you mean lookahead_windows_size"]),
        ("a: [1,\nb: 2", ["not valid JSON or YAML at line"]),
        ("a: !!python/name:os.getcwd", ["not valid"]),
        ("", ["empty"]),
        (BOMB, ["aliases"]),
        ("a: &a [*a]", ["aliases"]),
        ("[" * 65 + "]" * 65, ["64 levels"]),
        ("[" * 100_000, ["64 levels"]),
        ("# " + "x" * 1_000_000, ["limit of 1,000,000 bytes"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_nothing_is_dropped_in_silence(lookup, text, words):
    Path("my.yaml").write_text(text)
    lookup("config", "my.yaml").assert_refused("my.yaml", *words)


def test_capacities_are_checked_before_any_model_is_read(lookup):
    generate = (
        "generate",
        "-m",
        "gone.gguf",
        "-md",
        "gone.gguf",
        "-p",
        "a",
        "--speculative-config",
    )
    lookup(*generate, EDGE, "--spec-draft-batch-size", 8).assert_refused(
        "is 16", "is 8", "--spec-draft-batch-size", status=2
    )
    lookup(*generate, EDGE, "-b", 16, "--spec-draft-batch-size", 16).assert_refused("gone.gguf")
    lookup(*generate, EDGE.replace("16", "17"), "-b", 16).assert_refused(
        "16", "is 15", "raise -b", status=2
    )
    lookup(*generate, EDGE, "--spec-draft-top-k", 2).assert_refused(
        "--spec-draft-top-k", "--speculative-config", status=2
    )
    facts = lookup("config", EDGE, "-md", "b.gguf", "--spec-draft-batch-size", 32, "--json").json
    assert (facts["method"], facts["effective_proposal_size"], facts["runtime_batch"]) == (
        "draft-model",
        32,
        32,
    )
    assert "batches differ" in facts["warnings"][0]


def test_large_lookahead_steps(lookup):
    def sized(size):
        return json.dumps(
            dict.fromkeys(
                (
                    "lookahead_windows_size",
                    "lookahead_ngram_size",
                    "lookahead_verification_set_size",
                ),
                size,
            )
        )

    assert "more than 512" in lookup("config", sized(20)).out
    lookup("config", sized(40)).assert_refused("3119", "2048", status=2)
    lookup("config", sized(20), "-m", write_model("a.gguf", "llama")).assert_refused(
        "759", "raise -c", status=2
    )


EXTERNAL = "draft-model --spec-draft-n-max 3 -hfd a/b --spec-draft-p-min 0.0"
CHECKPOINT = "checkpoint_repository: {source: HF, repo: a/b}"


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (BASETEN + "      num_draft_tokens: 41\n      enable_b10_lookahead: true\n", "auto"),
        (
            BASETEN + "      num_draft_tokens: 41\n",
            "lookahead --lookahead-window 3 --lookahead-ngram 8 --lookahead-verify 3",
        ),
        (
            f"speculator: {{speculative_decoding_mode: DRAFT_TOKENS_EXTERNAL, num_draft_tokens: 3, {CHECKPOINT}}}",
            EXTERNAL,
        ),
        (f"speculator: {{num_draft_tokens: 3, build: {{{CHECKPOINT}}}}}", EXTERNAL),
        *(
            (
                json.dumps({"docker_server": {"start_command": command}}),
                "prompt-lookup --spec-draft-n-max 3",
            )
            for command in (
                f"vllm serve m \\\n --speculative-config {NGRAM} --port 8000",
                shlex.join(["sh", "-c", f"vllm serve m --speculative_config={NGRAM}"]),
                "vllm serve m --speculative-config.method ngram --speculative-config.num_speculative_tokens 3",
                "vllm serve m --speculative-model [ngram] --num-speculative-tokens 3",
            )
        ),
    ],
)
def test_deployments(lookup, text, flags):
    Path("config.yaml").write_text(text)
    assert lookup("config", "config.yaml", "--json").json["flags"] == f"--spec-type {flags}"


def test_what_has_no_effect_is_named(lookup):
    def read(**fields):
        facts = lookup("config", json.dumps({"num_speculative_tokens": 3, **fields}), "--json").json
        return facts["method"], " ".join(facts["warnings"])

    method, warnings = read(method="ngram", quantization="fp8", disable_by_batch_size=4)
    assert (method, warnings) == (
        "prompt-lookup",
        "these have no effect here: quantization, disable_by_batch_size",
    )
    assert (
        "suffix_decoding_min_token_prob"
        in read(method="suffix", suffix_decoding_min_token_prob=0.1)[1]
    )
    method, warnings = read(method="medusa", model="a/b")
    assert method == "auto" and "lacks the method 'medusa'" in warnings and "model" in warnings


@pytest.mark.parametrize(
    ("flags", "noted"),
    [
        *(
            (f"--spec-type {name}", "runs as auto")
            for name in ("ngram-simple", "ngram-map-k", "ngram-mod")
        ),
        (
            "--spec-type ngram-mod,ngram-cache --spec-ngram-mod-n-max 64",
            "--spec-ngram-mod-n-max: no effect",
        ),
        ("--spec-default --jinja --mlock --no-display-prompt -no-cnv", "tokens/s"),
        ("-md a.gguf --spec-draft-ngl 0 --spec-type draft-simple,ngram-mod", "runs as auto"),
    ],
)
def test_llama_cpps_flags_work(lookup, flags, noted):
    line = ("-m", write_model("a.gguf", "llama"), "-p", "abcabcabc", "-n", 30, "--temp", 0)
    outcome = lookup(*line, *flags.split())
    assert (outcome.status, outcome.out) == (0, lookup(*line, "--spec-type", "none").out)
    assert noted in outcome.err and "accepted" in outcome.err


def test_a_conversation_and_a_displayed_prompt(lookup, piped):
    model = write_model("a.gguf", "llama")
    assert len(piped(["two"], "-cnv", "-p", "one", "--json", model=model).json["turns"]) == 2
    line = ("-m", model, "-p", "xyz", "-n", 3, "--temp", 0)
    assert lookup(*line, "--display-prompt").out == "xyz" + lookup(*line).out
