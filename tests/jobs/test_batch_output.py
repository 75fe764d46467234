"""A batch means what the server does, and with -o it resumes."""

import json
import signal
from pathlib import Path

import pytest

from cache_formats.cache import Cache
from lookup_cli.jobs.batch import BatchOutput
from tests.rig.bodies import FUNCTION, MESSAGES, RAIN, RESPONSES, TOOL
from tests.rig.logs import lines
from tests.rig.servers import CHAT, Server, until, user
from tests.rig.tiny_models import write_model

RECORDS = [{"id": f"r{n}", "prompt": "abc" * n, "max_tokens": 3} for n in range(1, 7)]
ENDLESS = {"id": "slow", "prompt": "a", "ignore_eos": True, "max_tokens": 100_000}
SAMPLED = {"temperature": 1.5, "seed": 3, "repetition_penalty": 1.5, "ignore_eos": True}
USE = {"type": "tool_use", "id": "a", "name": "rain", "input": {}}
CALL = {"type": "function_call", "call_id": "a", "name": "rain", "arguments": "{}"}
BODIES = [
    (
        CHAT,
        {
            "messages": user("a"),
            "logit_bias": {"101": 9},
            "chat_template_kwargs": {"b": "c"},
            **SAMPLED,
        },
    ),
    (CHAT, {"messages": [*user("a"), {"role": "assistant", "content": "b"}], **SAMPLED}),
    (
        CHAT,
        {
            "messages": user("a"),
            "tools": [{"type": "function", "function": RAIN}],
            "tool_choice": "required",
        },
    ),
    ("/v1/completions", {"prompt": "abc", "logit_bias": [["d", 9]], "n": 2, **SAMPLED}),
    ("/completion", {"prompt": "abc", "n_probs": 1, "samplers": ["top_k"], **SAMPLED}),
    (RESPONSES, {"model": "a", "input": "abc", **SAMPLED}),
    (
        RESPONSES,
        {
            "instructions": "b",
            "input": [
                *user("a"),
                CALL,
                {"type": "function_call_output", "call_id": "a", "output": "c"},
            ],
            "tools": [FUNCTION, {"type": "local_shell"}],
            "tool_choice": {"type": "local_shell"},
        },
    ),
    (
        MESSAGES,
        {
            "system": [{"type": "text", "text": "b"}, {"type": "text", "text": "c"}],
            "messages": [
                *user("a"),
                {"role": "assistant", "content": [USE]},
                *user(
                    [{"type": "tool_result", "tool_use_id": "a", "content": "c", "is_error": True}]
                ),
            ],
            "tools": [TOOL],
            "thinking": {"type": "disabled"},
            "max_tokens": 12,
            **SAMPLED | {"ignore_eos": False},
        },
    ),
]


@pytest.fixture
def flags():
    template = "{{ b }}{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}"
    model = write_model("a.gguf", "llama", context=1 << 17, template=template)
    return "-m", model, "--temp", 0, "-n", 12, "-t", 1, "--spec-type", "ngram-cache"


@pytest.fixture
def batch(lookup, flags):
    def run(records, *more, name="a.jsonl"):
        Path(name).write_text(records if isinstance(records, str) else lines(records))
        return lookup(*flags, "--batch", name, *more)

    return run


def results_in(text):
    return [json.loads(line) for line in text.splitlines()]


def written():
    return results_in(Path("out.jsonl").read_text())


def test_a_record_gives_the_servers_tokens_in_each_apis_form(batch, flags):
    with Server(*flags, "-c", 4096, "-lcd", "served.lkc") as server:
        for route, body in BODIES:
            assert server.http.post(route, json=body | {"cache_prompt": False}).status_code == 200
        server.stop()
    for name, records in (
        ("bare", [body for _, body in BODIES]),
        ("wrapped", [{"custom_id": "a", "url": route, "body": body} for route, body in BODIES]),
    ):
        results = results_in(batch(records, "-lcd", f"{name}.lkc", "-c", 4096).out)
        assert not any(result.keys() & {"error", "ignored_fields"} for result in results), results
        served, own = (Cache(Path(f"{it}.lkc")).learned.history for it in ("served", name))
        assert served.tokens.tolist() == own.tokens.tolist() and len(own.lengths) == len(BODIES) + 1
    assert len(results[3]["response"]["choices"]) == 2


def test_a_salted_record_stays_out_of_the_dynamic_cache(batch):
    batch([RECORDS[0], RECORDS[1] | {"cache_salt": "a"}], "-lcd", "d.lkc")
    assert len(Cache(Path("d.lkc")).learned.history.lengths) == 1


def test_other_fields_are_refused_or_listed(batch):
    chat = {"messages": [*user("a"), {"role": "assistant", "content": "b"}]}
    more = ({"top_a": 0.2}, {"temprature": 1}, {"topic": "a", "answer": "b", "reasoning": "So."})
    outcome = batch([*(RECORDS[0] | fields for fields in more), chat, {"messages": user("a")}])
    refused, misspelt, listed, logged, asked = results_in(outcome.out)
    assert "top_a" in refused["error"] and "temperature" in misspelt["error"]
    assert sorted(listed["ignored_fields"]) == ["answer", "reasoning", "topic"]
    (both,) = results_in(batch([{"prompt": ["a", "b"], "url": "https://a.example/b"}]).out)
    assert (len(both["response"]["choices"]), both["ignored_fields"]) == (2, ["url"])
    assert "Not used: topic" in outcome.err and logged["n_prompt"] == asked["n_prompt"]


def test_a_table_as_people_write_it(batch):
    clean = {"prompt": "abc", "max_tokens": 5, "temperature": 1.5, "top_p": 0.95, "seed": 1}
    (expected,) = results_in(batch([clean | {"system": "b", "id": "q"}]).out)
    table = "ID;Prompt;Max Tokens;Temp;top-p;Seed;System Prompt\r\nq;abc;5.0;1,5;0,95;1;b\r\n"
    (found,) = results_in(batch(table, name="a.csv").out)
    assert (found["id"], found["tokens"], "ignored_fields" in found) == (
        "q",
        expected["tokens"],
        False,
    )
    asked = results_in(batch("model,input,temperature,max_tokens\na,abc,0,2\n", name="a.csv").out)
    assert asked[0]["n_predict"] == 2
    assert "max_tokens" in batch("prompt;max_tokens\na;1,000\n", name="a.csv").out


def test_a_second_run_does_only_what_is_missing(batch):
    bad = {"id": "bad", "prompt": "a", "seed": "x"}
    assert batch([*RECORDS[:3], bad], "-o", "out.jsonl").status == 1
    first = [line for line in written() if "error" not in line]
    with open("out.jsonl", "a") as file:
        file.write('{"id": "r4", "te')
    outcome = batch([*RECORDS, bad | {"seed": 1}, RECORDS[0]], "-o", "out.jsonl")
    assert (outcome.status, outcome.out) == (0, "")
    assert "5 answered, 3 earlier, 0 invalid" in outcome.err and "accepted" in outcome.err
    assert written()[:3] == first and len(written()) == 8
    assert all(line["id"] == line["request"]["id"] and line["tokens"] for line in written())


def test_an_output_of_something_else_is_left_alone(batch):
    batch(RECORDS, "-o", "out.jsonl")
    Path("notes").write_text("Buy milk")
    before = Path("out.jsonl").read_bytes()
    batch([RECORDS[0] | {"prompt": "b"}, *RECORDS[1:]], "-o", "out.jsonl").assert_refused(
        "other records"
    )
    batch(RECORDS, "-o", "out.jsonl", "--temp", 1).assert_refused("other flags")
    batch(RECORDS, "-o", "notes").assert_refused("notes", "left alone")
    batch(RECORDS, "-o", "a.jsonl").assert_refused("input too", status=2)
    other = BatchOutput(Path("out.jsonl"), private=False)
    batch(RECORDS, "-o", "out.jsonl").assert_refused("another batch")
    other.close()
    assert (Path("out.jsonl").read_bytes(), Path("notes").read_text()) == (before, "Buy milk")


def test_invalid_answers_are_counted_and_fail_the_run(batch):
    records = [
        {"prompt": "a", "json_schema": {"const": "abcdef"}, "max_tokens": n} for n in (2, 20)
    ]
    for said in ("2 answered, 1 invalid", "0 answered, 2 earlier, 1 invalid"):
        outcome = batch(records, "-o", "out.jsonl")
        assert (outcome.status, said in outcome.err) == (1, True)


def test_finished_answers_outlive_a_kill_behind_a_slow_one(spawn, batch, flags):
    Path("a.jsonl").write_text(lines([ENDLESS, *RECORDS]))
    process = spawn(*flags, "--batch", "a.jsonl", "-o", "out.jsonl")
    until(lambda: Path("out.jsonl").exists() and Path("out.jsonl").read_text().count("\n") == 6)
    process.kill()
    process.communicate()
    outcome = batch([ENDLESS | {"max_tokens": 1}, *RECORDS], "-o", "out.jsonl")
    assert "1 answered, 6 earlier" in outcome.err


def test_ctrl_c_prints_the_answers_that_waited_for_a_slow_one(batch, monkeypatch):
    counts = []

    def advance(_, amount):
        counts.append(amount)
        if sum(counts) == len(RECORDS):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("lookup_cli.cli.report.progress._Lines.advance", advance)
    outcome = batch([ENDLESS, *RECORDS])
    assert [result["id"] for result in results_in(outcome.out)] == [it["id"] for it in RECORDS]
    assert (outcome.status, "6 answered" in outcome.err) == (130, True)
