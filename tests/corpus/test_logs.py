"""The same requests give the same figures, in whatever file and shape they come."""

import csv
import io
import json
import sys
from collections import Counter
from pathlib import Path

import pytest

from lookup_cli.chat.templates.template import ChatTemplate
from lookup_cli.corpus.logs import json_records
from lookup_cli.corpus.logs.records import Record
from lookup_cli.corpus.logs.shapes import ShapeReader
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.llama.tokenizer import Tokenizer
from tests.rig import oracle
from tests.rig.logs import (
    ANSWER,
    CHATS,
    FINAL,
    OPENAI,
    QUESTION,
    REQUESTS,
    RESULT,
    SYSTEM,
    THOUGHT,
    TOOLS,
    lines,
    table,
)
from tests.rig.tiny_models import write_model

FIGURES = ("n_requests", "n_skipped", "n_predict", "n_drafted", "n_accept", "n_steps")


@pytest.fixture
def replay(lookup, model_path):
    def run(name, content, *flags):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return lookup("stats", "-m", model_path, "-f", name, "--json", *flags)

    return run


def figures(outcome):
    return [outcome.json[key] for key in FIGURES]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(REQUESTS)),
        ("a.JSON", json.dumps(REQUESTS, indent=2).replace("\n", "\r\n").encode("utf-16")),
        ("a.json", json.dumps({"total": 3, "data": REQUESTS})),
        ("a.json", lines(REQUESTS)),
        ("a.csv", table()),
        ("a.csv", table(delimiter=";", names=["ID", "Prompt", " COMPLETION "]).encode("utf-8-sig")),
        ("a.tsv", table(delimiter="\t", quoting=csv.QUOTE_ALL).encode("utf-16")),
        (
            "a.csv",
            "Prompt log, March\n\n;;\n" + table(delimiter=";").replace("\r\n2", "\r\n;;\r\n\r\n2"),
        ),
        ("a.csv", table(REQUESTS[:1]) + table(REQUESTS[1:])),
        ("a.csv", table(names=["id", "input", "output"])),
    ],
    ids=lambda value: value if str(value).startswith("a.") else "",
)
def test_every_kind_of_file_gives_the_same_figures(replay, tokenizer, name, content):
    expected = figures(replay("log.jsonl", lines(REQUESTS)))
    num_tokens = sum(len(tokenizer.encode(request["completion"].encode())) for request in REQUESTS)
    assert expected[:3] == [3, 0, num_tokens]
    assert figures(replay(name, content)) == expected


@pytest.mark.parametrize(
    ("kind", "content"),
    [("jsonl", lines(REQUESTS)), ("json", json.dumps(REQUESTS)), ("csv", table())],
)
def test_standard_input_is_named_by_a_flag_or_warned_of(
    lookup, replay, model_path, monkeypatch, kind, content
):
    expected = figures(replay("log.jsonl", lines(REQUESTS)))

    def piped(*line):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
        return lookup(*line, "-m", model_path, "-f", "-", "--json")

    assert figures(piped("stats", "--input-format", kind)) == expected
    assert f"--input-format {kind}" in piped("stats").err
    bench = ("bench", "-n", 1, "--no-peer", "--spec-type", "none")
    assert piped(*bench, "--input-format", kind).json["n_prompts"] == 3
    assert f"--input-format {kind}" in piped(*bench, "--limit", 1).err


def test_create_takes_records_from_tables_only_when_asked(lookup, model_path):
    Path("a.jsonl").write_text(lines(REQUESTS))
    Path("a.csv").write_text(table())
    Path("a.txt").write_text(table())

    def counts(*flags):
        assert lookup("create", "-m", model_path, "-lcs", "out", "-f", *flags).status == 0
        return oracle.read_llama("out")

    assert counts("a.csv") == counts("a.txt") != counts("a.jsonl")
    assert counts("a.csv", "--input-format", "csv") == counts("a.jsonl")
    assert counts("a.csv", "--field", "Completion") == counts("a.jsonl")


def test_a_file_that_is_no_log_is_replayed_as_text_with_a_warning(replay):
    for name, content in (
        ("a.json", '{"name": "x", "version": 1}'),
        ("a.csv", "q,r\nhello,there\n"),
    ):
        outcome = replay(name, content)
        assert "--field" in outcome.err
        assert figures(outcome) == figures(replay("a.txt", content))
    assert figures(replay("a.csv", content, "--field", "r", "--prompt-field", "q"))[:3] == [1, 0, 1]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "prompt,completion\na,b\nc,d,e\n", ["line 3", "3 cells", "quotes"]),
        ("a.csv", 'prompt,completion\na,"b\n', ["line 2", "not valid CSV"]),
        ("a.csv", "prompt,Prompt,completion\na,b,c\n", ["two columns"]),
        ("a.json", json.dumps(REQUESTS)[:-1], ["ends inside"]),
        (
            "a.json",
            json.dumps(REQUESTS, indent=1).replace('"2"', "two"),
            ["line 8", "not valid JSON"],
        ),
        ("a.json", '[{"prompt": ' + "[" * 200 + "]" * 200 + "}]", ["100 levels"]),
        (
            "a.jsonl",
            lines([{"error": "timeout", "prompt": "a"}] * 2),
            ["no usable", "line 1", "failed"],
        ),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_a_broken_log_is_refused(replay, name, content, words):
    replay(name, content).assert_refused(name, *words)


def test_an_array_is_read_in_pieces_within_a_limit(replay, monkeypatch):
    text = json.dumps([*REQUESTS, {"n": -1.5e10, "ok": True, "u": "é😀"}] * 3, indent=1)
    for size in (1, 7, 100):
        pieces = (text[at : at + size] for at in range(0, len(text), size))
        found = json_records.read_json(Input(Path("a")), pieces)
        assert [record.fields for record in found] == json.loads(text)
    monkeypatch.setattr(json_records, "MAX_LINE_CHARACTERS", 1000)
    replay("a.json", json.dumps([{"prompt": "a" * 10**6}])).assert_refused("limit of 1,000")


@pytest.mark.parametrize("shape", CHATS)
def test_every_shape_of_chat_is_the_same_chat(replay, tokenizer, shape):
    exchange = ShapeReader(Reading(), None, Counter()).read(Record(CHATS[shape], "here"))
    *_, call, result, answer = chat = exchange.chat()
    assert [message["content"] for message in chat] == [SYSTEM, QUESTION, "", RESULT, FINAL]
    assert (exchange.tools, answer["reasoning_content"]) == (TOOLS, THOUGHT)
    assert call["tool_calls"][0]["id"] == result["tool_call_id"] == "call00001"
    assert json.loads(call["tool_calls"][0]["function"]["arguments"]) == {"shop": "north"}
    found = figures(replay("a.jsonl", lines([CHATS[shape]]), "--spec-type", "auto"))
    assert found == figures(replay("b.jsonl", lines([CHATS["openai"]]), "--spec-type", "auto"))
    assert found[2] == len(tokenizer.encode(f"{THOUGHT}\n{FINAL}".encode()))


def test_alpaca_is_a_chat(replay):
    alpaca = {"instruction": "Copy this.", "input": ANSWER, "output": ANSWER, "text": "all of it"}
    said = (("user", f"Copy this.\n\n{ANSWER}"), ("assistant", ANSWER))
    chat = {"messages": [{"role": role, "content": text} for role, text in said]}
    assert figures(replay("a.jsonl", lines([alpaca]))) == figures(replay("b.jsonl", lines([chat])))


def test_a_part_that_is_not_read_is_counted_and_named(replay):
    question = {"role": "user", "content": [{"type": "image_url", "image_url": {}}] * 2}
    assert (
        "2 image_url parts" in replay("a.jsonl", lines([{"messages": [question, OPENAI[-1]]}])).err
    )


@pytest.mark.parametrize("flags", [(), ("--field", "response.body.choices.0.message.content")])
def test_a_batchs_calls_are_replayed_and_its_failures_counted(replay, tokenizer, flags):
    said = ({"role": "assistant", "content": FINAL}, OPENAI[2])
    records = [{"response": {"body": {"choices": [{"message": m}]}}, "error": None} for m in said]
    records += [
        {"response": None, "error": {"code": "expired"}},
        {"response": {"status_code": 500, "body": {"error": {"message": "busy"}}}},
        {"messages": [*OPENAI, OPENAI[1]], "error": "timeout"},
    ]
    outcome = replay("a.jsonl", lines(records), *flags)
    texts = (FINAL, '{"name": "hours", "arguments": {"shop": "north"}}')
    assert figures(outcome)[:3] == [2, 3, sum(len(tokenizer.encode(t.encode())) for t in texts)]
    assert "Skipped 3 requests: a.jsonl: line 3: it failed" in outcome.err


@pytest.mark.parametrize(
    "name",
    [
        "mistralai-Mistral-Nemo-Instruct-2407",
        "openai-gpt-oss-120b",
        "Qwen-Qwen3-0.6B",
        "meta-llama-Llama-3.1-8B-Instruct",
        None,
    ],
)
def test_tools_calls_and_results_reach_real_templates(real_template, model_path, name):
    path = write_model("a.gguf", "llama", template=real_template(name)) if name else model_path
    record = json.loads(json.dumps(CHATS["developer"]).replace("call00001", "call_Xy7-long-id"))
    exchange = ShapeReader(Reading(), None, Counter()).read(Record(record, "here"))
    text = ChatTemplate(Tokenizer.open(path)).render(
        exchange.prompt, exchange.tools, is_logged=True
    )
    for part in (QUESTION, "A shop's hours.", '{"shop": "north"}', RESULT):
        assert part in text
    assert ("You can call these tools" in text) == (name is None)


def test_load_takes_any_shape(piped):
    Path("a.json").write_text(json.dumps(CHATS["anthropic's batch"]))
    assert piped(["/load a.json", "Thanks", "/save b.json"]).status == 0
    saved = json.loads(Path("b.json").read_text())["messages"]
    assert [message["content"] for message in saved[:6]] == [
        SYSTEM,
        QUESTION,
        "",
        RESULT,
        FINAL,
        "Thanks",
    ]


@pytest.mark.parametrize(
    "answer",
    [
        {"from": "Paris", "to": "Rome"},
        [{"from": "Paris", "value": 3}],
        {"role": "user", "name": "Ann"},
        {"question": "Which?", "choices": ["a", "b"]},
        {"choices": [{"text": "a"}, {"text": "b"}]},
    ],
)
def test_an_answer_in_json_is_text(answer):
    record = Record({"prompt": "Go", "completion": json.dumps(answer)}, "here")
    exchange = ShapeReader(Reading(), None, Counter()).read(record)
    assert exchange.answer == json.dumps(answer).encode()


@pytest.mark.parametrize("choices", [["A", "B"], {"text": ["A"]}, [{"label": "A", "text": "A"}]])
def test_a_quizs_choices_are_not_its_answer(choices):
    record = Record({"question": "Which?", "choices": choices, "answer": "B"}, "here")
    assert ShapeReader(Reading(), None, Counter()).read(record).answer == b"B"


def test_alpaca_is_run_again_as_a_chat():
    reader, fields = ShapeReader(Reading(), None, Counter()), {"instruction": "Go", "input": ""}
    assert reader.request(Record(fields, "here")).is_a_message
    chat = reader.request(Record(fields | {"history": [["Hi", "Hello"]]}, "here")).prompt
    assert [message["content"] for message in chat] == ["Hi", "Hello", "Go"]


def test_a_records_own_list_is_no_wrapper(replay):
    assert figures(replay("a.json", json.dumps(REQUESTS[0] | {"examples": []})))[0] == 1


def test_a_line_in_a_cell_is_no_header(replay):
    records = [{"id": 1, "text": "def f():\n    g(x, prompt, output, y)\n"}, {"id": 2, "text": "b"}]
    assert figures(replay("a.csv", table(records))) == figures(replay("a.jsonl", lines(records)))
