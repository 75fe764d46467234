"""Whatever a request brings, its work is bounded, and other requests go on."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cache_formats.support.errors import InputError
from lookup_cli.api import Model
from lookup_cli.chat.parsing.splitting import Parts
from lookup_cli.constraints.gbnf.automaton import GrammarConstraint
from lookup_cli.constraints.structure import Grammar, Schema
from lookup_cli.constraints.validation import why_invalid
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.spec.settings import PLAIN, DraftFiles
from tests.rig.basics import steady_model
from tests.rig.kernel_rig import needs_kernels
from tests.rig.servers import CHAT, Server, user
from tests.rig.stepping import greedy, letters, started, stepping
from tests.rig.tiny_models import write_model

# Each level of brackets multiplies the stacks of a parser that does not share them by nine.
AMBIGUOUS = """root ::= sum
sum ::= product "+" sum | product "-" sum | product
product ::= atom "*" product | atom "/" product | atom
atom ::= "(" sum ")" | [0-9]+"""
BACKTRACKS, NEAR_MISS = "^([a-z]+ ?)*$", "a" * 60 + "!"


@pytest.fixture(scope="module")
def server(model_path):
    with Server("-m", model_path, "-c", 256, "--temp", 0) as up:
        yield up


def invalid(schema, value):
    return why_invalid(Schema(schema, "s"), Parts("", json.dumps(value), [], False), "eos")


def test_an_ambiguous_grammar_is_answered(server, tokenizer):
    bias = {str(tokenizer.encode(b"(")[0]): 100}
    body = {"prompt": "1+", "max_tokens": 60, "grammar": AMBIGUOUS, "logit_bias": bias}
    assert server.http.post("/v1/completions", json=body).json()["choices"][0]["text"] == "(" * 60


def test_equal_choices_in_a_full_cache_all_finish(server):
    body = {"messages": user("Tell of a fox."), "max_tokens": 100, "n": 4, "ignore_eos": True}
    choices = server.http.post(CHAT, json=body).json()["choices"]
    assert [choice["finish_reason"] for choice in choices] == ["length"] * 4
    assert len({choice["message"]["content"] for choice in choices}) == 1


def test_each_bad_grammar_gets_its_own_message(server):
    def message(number):
        body = {"prompt": "a", "grammar": f"root ::= missing{number}"}
        return server.http.post("/v1/completions", json=body).json()["error"]["message"]

    with ThreadPoolExecutor(8) as pool:
        messages = list(pool.map(message, range(40)))
    assert all(f"'missing{number}'" in said for number, said in enumerate(messages))


def test_huge_bodies_are_refused_from_their_size(server):
    text = "1 2 " * 2_500_000
    for path, body, word in (
        ("/v1/completions", {"prompt": text}, "has at least 256 tokens"),
        (CHAT, {"messages": user(text)}, "has at least 256 tokens"),
        (
            CHAT,
            {"messages": user("a"), "prediction": {"content": text}},
            "prediction: has at least",
        ),
        (CHAT, {"messages": user("a") * 300}, "has at least 256 tokens"),
        (CHAT, {"messages": user("a") * 300_000}, "at most 16384"),
        (CHAT, {"messages": user("a"), "other": [[]] * 2_000_000}, "commas and brackets"),
    ):
        response = server.http.post(path, json=body)
        assert (response.status_code, word in response.text) == (400, True), response.text


def test_tokenizing_stops_early_and_refuses_nothing_that_fits(tokenizer, monkeypatch):
    sizes, encode = [], tokenizer.encode
    roomy = b"    indented words<|im_end|>\n" * 9000
    assert not tokenizer.surely_exceeds(roomy, len(encode(roomy)) + 1)
    monkeypatch.setattr(tokenizer, "encode", lambda text: sizes.append(len(text)) or encode(text))
    assert tokenizer.surely_exceeds(b"1 2 " * 2_500_000, 32768)
    assert sum(sizes) < 100_000


def test_a_schema_with_600_optional_properties(api_model):
    schema = {"properties": {f"field_{n}": {"type": "boolean"} for n in range(600)}}
    prompt, sampling = '{"field_3": true, "field_599": false}\n' * 3, Sampling(temperature=0)
    result = api_model.session().generate(prompt, json_schema=schema, sampling=sampling).result()
    assert result["valid"] and json.loads(result["text"])


@pytest.mark.parametrize(
    ("schema", "value", "cause"),
    [
        ({"anyOf": [{"pattern": BACKTRACKS}, {"type": "string"}]}, NEAR_MISS, None),
        ({"pattern": BACKTRACKS}, NEAR_MISS, "does not match"),
        (
            {
                "items": {
                    "$schema": "http://json-schema.org/draft-07/schema#",
                    "pattern": BACKTRACKS,
                }
            },
            [NEAR_MISS],
            "does not match",
        ),
        ({"patternProperties": {BACKTRACKS: False}}, {NEAR_MISS: 1}, None),
        ({"patternProperties": {BACKTRACKS: {"type": "string"}}}, {"ab": 1}, "not of type"),
        ({"patternProperties": {BACKTRACKS: {}}, "additionalProperties": False}, {"ab": 1}, None),
        (
            {"patternProperties": {BACKTRACKS: {}}, "additionalProperties": False},
            {NEAR_MISS: 1},
            "not allowed",
        ),
        (
            {"patternProperties": {BACKTRACKS: {}}, "unevaluatedProperties": True},
            {NEAR_MISS: 1},
            None,
        ),
        ({"properties": {"a": {}}, "unevaluatedProperties": False}, {"b": 1}, "not allowed"),
        ({"pattern": r"^(?!no)\u0061.$"}, "aé", None),
        ({"pattern": "(?=a)((a{1000}){1000}){1000}"}, "a", "past the limit of 1,000,000"),
        ({"pattern": "^(?!no)"}, "no", "does not match"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_patterns_never_backtrack(schema, value, cause):
    found = invalid(schema, value)
    assert (found is None) if cause is None else (cause in found)


def test_checks_that_would_take_for_ever_name_their_limit(monkeypatch):
    monkeypatch.setattr("lookup_cli.base.limits.MAX_SECONDS", 0.2)
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(50)}
    schema = {"$defs": doubling | {"d50": {}}, "$ref": "#/$defs/d0"}
    assert "past the limit of 0.2 seconds" in invalid(schema, {})
    assert "past the limit of 0.2 seconds" in invalid({"pattern": "^(?=a)(a|aa)+$"}, "a" * 99 + "!")


def test_compiling_and_templates_name_their_time_limit(monkeypatch):
    template = (
        "{% for a in messages %}{% for b in messages %}{% for c in messages %}{{ c.role[:0] }}"
    )
    model = Model(
        write_model("a.gguf", "llama", context=4096), chat_template=template + "{% endfor %}" * 3
    )
    monkeypatch.setattr("lookup_cli.base.limits.MAX_SECONDS", 0.2)
    with pytest.raises(InputError, match="running the chat template is past the limit"):
        model.session().generate(user("a") * 3000)
    schema = {"properties": {f"p{n}": {"pattern": f"^a{{{n}}}$"} for n in range(20_000)}}
    with pytest.raises(InputError, match="json_schema: compiling it is past the limit"):
        model.session().generate("a", json_schema=schema).result()


@needs_kernels
def test_a_slow_grammar_is_deferred_and_one_past_the_limit_fails_alone(monkeypatch):
    def slowly(self, token):
        deadline = time.thread_time() + 0.1
        while time.thread_time() < deadline:
            pass

    monkeypatch.setattr(GrammarConstraint, "accept", slowly)
    monkeypatch.setattr("lookup_cli.engine.scheduler.time.monotonic", lambda: 0.0)
    model = steady_model(write_model("a.gguf", "llama"), Engine(ctx_size=256, threads=1))
    session = Session(model, PLAIN, DraftFiles())
    request = Request(prompt=b"a", max_tokens=3, structure=Grammar('root ::= "a" root', "g"))
    with stepping(model) as stepper:
        slow, other = started(session, request), started(session, greedy(letters(3, 0), 40))
        stepper.until_done(slow, other)
        assert [len(batch) for batch in stepper.batches] == [2] + [1] * 41
        monkeypatch.setattr("lookup_cli.constraints.stepping.MAX_GRAMMAR_SECONDS", 0.05)
        slow, other = started(session, request), started(session, greedy(letters(3, 0), 40))
        stepper.until_done(slow, other)
    assert len(other.finish().tokens) == 40
    with pytest.raises(InputError, match=r"g: is past the limit of 0\.05 seconds for one step"):
        slow.finish()
