"""`generate --batch`, `generate_many`, and an instruction with a file."""

import io
import json
import sys
from pathlib import Path

import pytest

from lookup_cli import api
from tests.rig.kernel_rig import needs_kernels
from tests.rig.logs import lines
from tests.rig.tiny_models import write_model

SCHEMA = {"enum": ["abc", "fed"]}
RECORDS = [
    {"id": "long", "prompt": "abcabc", "max_tokens": 40, "seed": 1},
    {"custom_id": "c", "body": {"messages": [{"role": "user", "content": "ab"}], "max_tokens": 2}},
    {
        "prompt": "fed",
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    },
    {"prompt": "a", "tools": [{"name": "f"}], "tool_choice": "f", "max_tokens": 5},
    {"prompt": [1, 100, 101], "temperature": 1, "seed": 2, "stop": "zz"},
]


@pytest.fixture
def batch(lookup):
    model = write_model("a.gguf", "llama", weights="Q8_0", context=1024)

    def run(content, *flags, name="a.jsonl"):
        Path(name).write_text(content)
        outcome = lookup("-m", model, "--temp", 0, "-n", 12, "--batch", name, *flags)
        return outcome, [json.loads(line) for line in outcome.out.splitlines()]

    return run


def test_results_come_in_order_with_each_records_own_settings(batch, lookup):
    outcome, results = batch(lines(RECORDS), "-np", 4, "--check")
    assert (outcome.status, "1 invalid" in outcome.err) == (1, True)
    assert [result["id"] for result in results] == ["long", "c", 3, 4, 5]
    assert [result["n_predict"] for result in results[:2]] == [40, 2]
    assert json.loads(results[2]["text"]) in SCHEMA["enum"]
    assert (results[3]["text"], results[3]["valid"]) == ("<tool", False)
    assert all(result["check"]["identical"] for result in results)
    single = lookup("-m", "a.gguf", "-p", "abcabc", "-n", 40, "--temp", 0, "--json", "--check").json
    assert (set(results[0]) - set(single), results[0]["tokens"]) == ({"id"}, single["tokens"])
    tokens = [result["tokens"] for result in results]
    assert tokens == [result["tokens"] for result in batch(lines(RECORDS), "-np", 1)[1]]
    many = (
        api.Model("a.gguf")
        .session()
        .generate_many(RECORDS, max_tokens=12, sampling=api.Sampling(temperature=0))
    )
    assert tokens == [result["tokens"] for result in many]


def test_a_bad_record_gives_an_error_line_and_the_rest_go_on(batch):
    bad = [
        {"prompt": "a", "seed": "x"},
        {"prompt": "a" * 2000},
        {"other": 1},
        {"prompt": "a", "schema": 5},
    ]
    outcome, results = batch(lines(RECORDS[:1]) + "{not json\n" + lines(bad) + lines(RECORDS[1:2]))
    assert [sorted(result) for result in results[1:6]] == [["error", "id"]] * 5
    for number, word in enumerate(["not valid JSON", "seed", "context", "'prompt'", "schema"], 2):
        assert (
            f"line {number}" in results[number - 1]["error"]
            and word in results[number - 1]["error"]
        )
    assert (results[6]["n_predict"], outcome.status) == (2, 1)
    assert outcome.err.endswith("lookup: a.jsonl: 5 of 7 requests failed; see their 'error'\n")


def test_tables_lines_and_an_instruction(batch):
    def tokens(*args, **options):
        return [(result["n_prompt"], result["tokens"]) for result in batch(*args, **options)[1]]

    expected = tokens(
        lines([{"prompt": "fe\n\nabc", "max_tokens": 3}, {"prompt": "fe\n\nde"}]), "--chat"
    )
    assert tokens("Prompt;max_tokens\nabc;3\nde;\n", "--chat", "-p", "fe", name="a.csv") == expected
    assert tokens("de\n\n", "--chat", "-p", "fe", name="a.txt") == expected[1:]
    batch("")[0].assert_refused("no requests")


@needs_kernels
@pytest.mark.parametrize(
    ("weights", "flags", "said"),
    [
        ("Q8_0", ("-np", 2), None),
        ("Q8_0", ("--kernels", "llama"), "one at a time"),
        ("Q8_0", ("--kernels", "llama", "-np", 2), "beside it"),
        ("F32", ("--kernels", "llama"), "beside it"),
    ],
)
def test_llama_cpps_kernels_batch_if_asked_or_inexact_anyway(lookup, weights, flags, said):
    model = write_model("b.gguf", "llama", weights=weights)
    Path("b.jsonl").write_text(lines([{"prompt": "abc"}, {"prompt": "fed"}]))
    outcome = lookup(
        "generate", "-m", model, "--batch", "b.jsonl", "-n", 99, "--ignore-eos", *flags
    )
    found = [words for words in ("one at a time", "beside it") if words in outcome.err]
    assert found == ([said] if said else [])
    assert bool(json.loads(outcome.out.splitlines()[1])["inexact"]) == (said == "beside it")


def test_requests_are_read_only_as_they_are_needed():
    taken = []
    endless = (taken.append(number) or "abc" for number in range(10**9))
    results = (
        api.Model(write_model("a.gguf", "llama"))
        .session()
        .generate_many(endless, parallel=3, max_tokens=4)
    )
    assert [next(results)["id"] for _ in range(20)] == list(range(1, 21))
    assert len(taken) <= 23


def test_other_ways_point_to_it(batch, lookup, piped):
    batch(lines(RECORDS[:1]))
    assert "--batch" in lookup("-m", "a.gguf", "-f", "a.jsonl", "-n", 1).err
    assert piped(["one", "two", "three"], model="a.gguf").err.count("--batch") == 1
    assert "--batch" not in piped(["one"], model="a.gguf").err


def test_an_instruction_and_a_file(lookup, monkeypatch):
    flags = ("-m", write_model("a.gguf", "llama"), "--chat", "--temp", 0, "-n", 9, "--json")
    whole = lookup(*flags, "-p", "Fix it\n\nabc").json
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"abc\n")))
    parts = lookup(*flags, "-p", "Fix it", "-f", "-").json
    assert (parts["n_prompt"], parts["tokens"]) == (whole["n_prompt"], whole["tokens"])
    for content in ("abc", ""):
        Path("stdin").write_text(content)
        with open("stdin") as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            assert ("`-f -`" in lookup(*flags, "-p", "Fix it").err) == bool(content)
            assert stdin.read() == content


def test_an_empty_answer_to_a_raw_question_points_to_chat(lookup, model_path):
    question, flags = "What is the capital of France?", ("-m", model_path, "--temp", 0, "-n", 4)
    Path("a.jsonl").write_text(lines([{"prompt": question}, {"prompt": "One, two,"}]))
    assert "1 of the answers came out empty" in lookup(*flags, "--batch", "a.jsonl").err
    assert "add --chat" in lookup(*flags, "-p", question).err
    assert "empty" not in lookup(*flags, "--batch", "a.jsonl", "--chat").err
    assert "empty" not in lookup(*flags, "-p", "One, two,").err
