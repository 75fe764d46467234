"""Ollama's routes, through the `ollama` package and a real server with two models."""

import json
import math
from datetime import UTC, datetime

import ollama
import pytest

from lookup_cli.llama.tokenizer import Tokenizer
from lookup_cli.protocol.ollama_models import keep_seconds
from tests.rig.basics import from_llama_cpp
from tests.rig.servers import Server, until, user
from tests.rig.tiny_models import write_model

OPTIONS = {"temperature": 0.9, "seed": 5, "top_k": 20, "num_predict": 12, "repeat_penalty": 1.1}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
RAIN = {"type": "function", "function": {"name": "rain", "description": "", "parameters": CITY}}


@pytest.fixture(scope="module")
def server(model_path, tmp_path_factory):
    """The tiny model reasons first, and then calls a tool whenever it may."""
    folder, template = tmp_path_factory.mktemp("models"), from_llama_cpp("Qwen3.5-4B.jinja")
    tags = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    tiny = write_model(
        folder / "tiny.gguf", "llama", context=8192, template=template.read_text(), tags=tags
    )
    (call,) = Tokenizer.open(tiny).encode(b"<tool_call>")[-1:]
    (folder / "models.ini").write_text(
        f"[smol]\nmodel = {model_path}\n[tiny]\nmodel = {tiny}\nreasoning-budget = 5\n"
        f"[caller]\nmodel = {tiny}\nlogit-bias = {call}+100\n"
    )
    with Server("--models-preset", folder / "models.ini", "--spec-type", "prompt-lookup") as up:
        yield up


@pytest.fixture(scope="module")
def client(server):
    return ollama.Client(server.url)


@pytest.mark.parametrize("name", ["smol", "tiny"])
def test_chat_and_generate_give_the_answer_of_openais_route(server, client, name):
    messages = [{"role": "system", "content": "Be brief."}, *user("Name a colour.")]
    theirs = server.client.chat.completions.create(
        model=name, messages=messages, extra_body=OPTIONS | {"think": False}
    )
    text, given = theirs.choices[0].message.content, {"options": OPTIONS, "think": False}
    whole = client.chat(name, messages, **given)
    *parts, last = client.chat(f"{name}:latest", messages, stream=True, **given)
    assert whole.message.content == "".join(it.message.content for it in parts) == text
    assert last.done and not any(it.done for it in parts) and last.model == name
    assert last.done_reason == whole.done_reason == theirs.choices[0].finish_reason
    assert (last.prompt_eval_count, last.eval_count) == (
        theirs.usage.prompt_tokens,
        theirs.usage.completion_tokens,
    )
    assert last.total_duration >= last.eval_duration > 0
    chunks = client.generate(name, "Name a colour.", system="Be brief.", stream=True, **given)
    assert "".join(it.response for it in chunks) == text
    raw = server.client.completions.create(model=name, prompt="One, two,", extra_body=OPTIONS)
    assert (
        client.generate(name, "One, two,", raw=True, options=OPTIONS).response
        == raw.choices[0].text
    )


def test_format_think_and_stop(client):
    ask = {"messages": user("Where?"), "options": {"temperature": 0, "num_predict": 40}}
    assert json.loads(client.chat("smol", format=CITY, **ask).message.content) == {"city": "Oslo"}
    assert client.chat("smol", format="json", **ask).message.content.startswith("{")
    said = client.chat("tiny", think=True, **ask).message
    assert len(said.thinking) == 5 and "think" not in said.content
    parts = [
        it.message.thinking or "" for it in client.chat("tiny", think=True, stream=True, **ask)
    ]
    assert "".join(parts) == said.thinking
    options = {"temperature": 0, "stop": [" 6"], "num_predict": -2}
    assert client.generate("smol", "1, 2, 3,", raw=True, options=options).response == " 4, 5,"


def test_tools_are_called_and_their_results_are_read(server, client):
    given = {"tools": [RAIN], "think": False, "options": {"num_predict": 100, "temperature": 0}}
    whole = client.chat("caller", user("Rain?"), **given)
    streamed = client.chat("caller", user("Rain?"), stream=True, **given)
    calls = [call for it in streamed for call in it.message.tool_calls or ()]
    assert calls == whole.message.tool_calls
    assert {(it.function.name, *it.function.arguments.values()) for it in calls} == {
        ("rain", "Oslo")
    }
    history = [*user("Rain?"), {"role": "assistant", "tool_calls": calls[:1]}]
    short, long = (
        client.chat(
            "caller", [*history, {"role": "tool", "tool_name": "rain", "content": it}], **given
        )
        for it in ("a", "a" * 50)
    )
    assert long.prompt_eval_count == short.prompt_eval_count + 49 > whole.prompt_eval_count + 99


def test_listing_showing_loading_and_unloading(server, client, model_path):
    smol, tiny, _ = client.list().models
    assert (smol.model, smol.size, tiny.model) == ("smol", model_path.stat().st_size, "tiny")
    details = smol.details
    assert (details.family, details.parameter_size, details.quantization_level) == (
        "llama",
        "135M",
        "Q8_0",
    )
    assert client.show("smol").modelinfo["llama.context_length"] == 8192
    assert client.show("tiny").capabilities == ["completion", "tools", "thinking"]
    assert server.http.get("/api/version").json()["version"].count(".") == 2
    assert client.generate("tiny", keep_alive=0).done_reason == "unload"
    assert "tiny" not in server.loaded()
    assert client.chat("tiny", keep_alive="1h30m").done_reason == "load"
    (own,) = [it for it in client.ps().models if it.model == "tiny"]
    assert 5000 < (own.expires_at - datetime.now(UTC)).total_seconds() <= 5400
    assert client.generate("tiny", "a", keep_alive=0, options={"num_predict": 3}).eval_count == 3
    until(lambda: "tiny" not in server.loaded())


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        (None, None),
        (0, 0),
        ("0", 0),
        ("-0s", 0),
        (2.5, 2.5),
        ("300", 300),
        ("1m500ms", 60.5),
        (-1, math.inf),
        ("-1m", math.inf),
        (10**400, math.inf),
    ],
)
def test_keep_alive_is_read_as_ollama_reads_it(given, seconds):
    assert keep_seconds(given) == seconds


def test_what_cannot_be_done_is_refused_with_what_to_do(server, client):
    for call, status, words in (
        (lambda: client.pull("llama3"), 400, "lookup models --fetch"),
        (lambda: client.create("x", from_="smol"), 400, "--models-preset"),
        (lambda: client.delete("smol"), 400, "lookup models --remove"),
        (lambda: client.chat("llama3", user("a")), 404, "smol, tiny"),
        (lambda: client.show("llama3"), 404, "smol, tiny"),
        (lambda: client.chat("smol", [user("a")[0] | {"images": [b"a"]}]), 400, "only text"),
        (lambda: client.generate("smol", "a", images=[b"a"]), 400, "only text"),
        (lambda: client.generate("smol", "a", context=[1]), 400, "/api/chat"),
        (lambda: client.chat("smol", user("a"), keep_alive="soon"), 400, "keep_alive"),
        (lambda: client.chat("smol", user("a"), options={"temprature": 0}), 400, "temperature"),
        (lambda: client.chat("smol", user("a"), options={"top_p": 3}), 400, "top_p"),
    ):
        with pytest.raises(ollama.ResponseError, match=words) as refusal:
            call()
        assert refusal.value.status_code == status
    body = {
        "model": "smol",
        "prompt": "a",
        "stream": False,
        "options": {"num_ctx": 9, "num_predict": 1},
    }
    assert server.http.post("/api/generate", json=body).json()["ignored_fields"] == [
        "options.num_ctx"
    ]
