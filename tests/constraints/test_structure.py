"""Grammars, schemas and tool calls: valid, and the same as plain decoding."""

import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from lookup_cli.base.drafts import ROOT, Draft, Source
from lookup_cli.chat.parsing.splitting import Form
from lookup_cli.chat.parsing.syntaxes import HERMES
from lookup_cli.constraints.stepping import prune
from lookup_cli.constraints.structure import Grammar, Schema, Tools
from lookup_cli.llama.settings import Sampling
from lookup_cli.spec.settings import Speculation

SHORT = {"type": "string", "maxLength": 16}
SMALL = {"type": "integer", "minimum": 1, "maximum": 99}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SCHEMAS = [
    record(name=SHORT, age=SMALL),
    {"enum": ["red", "green", 7, None]},
    {"type": "array", "items": SMALL, "minItems": 3, "maxItems": 4},
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}, ok={"type": "boolean"}),
    {"anyOf": [record(a=SMALL), record(b=SHORT)]},
    {"$defs": {"n": SMALL}, **record(x={"$ref": "#/$defs/n"}, y={"$ref": "#/$defs/n"})},
    {"type": "array", "prefixItems": [SHORT, {"const": "é你"}], "items": False, "minItems": 2},
    record(outer=record(inner={"type": ["null", "boolean"]})),
    record(age={"type": "integer", "multipleOf": 5, "exclusiveMinimum": 40, "maximum": 60}),
]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "By city.",
            "parameters": record(city=SHORT),
        },
    },
    {"type": "function", "function": {"name": "add", "parameters": SCHEMAS[6]}},
    {"type": "function", "function": {"name": "paint", "parameters": record(colour=SCHEMAS[1])}},
    {"type": "function", "function": {"name": "book.day", "parameters": SCHEMAS[4]}},
    {"type": "function", "function": {"name": "ping"}},
]
# Similar JSON that breaks the schemas, for drafts to copy.
MISLEADING = '{"name": "Ada", "age": "old", "x": [1]}\n{"name": 5, "age": 360, "code": "no"}\n' * 3


@pytest.fixture
def both(api_model):
    def generate(prompt, spec_type="auto", **options):
        drafted, plain = (
            api_model.session(Speculation(spec_type=name)).generate(prompt, **options).result()
            for name in (spec_type, "none")
        )
        assert (drafted["tokens"], drafted["stop_reason"]) == (plain["tokens"], "eos")
        return drafted

    return generate


@pytest.mark.parametrize("number", range(len(SCHEMAS)))
def test_schemas(both, number):
    spec_type = ("auto", "ngram-cache")[number % 2]
    for sampling in (Sampling(temperature=0), Sampling(seed=number)):
        result = both(
            MISLEADING, spec_type, json_schema=SCHEMAS[number], sampling=sampling, max_tokens=400
        )
        jsonschema.validate(json.loads(result["text"]), SCHEMAS[number])


@pytest.mark.parametrize("tool", TOOLS, ids=lambda tool: tool["function"]["name"])
def test_tools(both, tool):
    name, schema = tool["function"]["name"], tool["function"].get("parameters", record())
    messages = [{"role": "user", "content": f"Call {name} for Oslo, 3 and 4."}]
    result = both(
        messages,
        "ngram-cache",
        tools=TOOLS,
        tool_choice=name,
        sampling=Sampling(seed=1),
        max_tokens=120,
    )
    (call,) = result["tool_calls"]
    assert (call["type"], call["function"]["name"]) == ("function", name)
    jsonschema.validate(json.loads(call["function"]["arguments"]), schema)


def test_a_free_choice_holds_only_the_call_to_its_schema(model):
    constraint = model.forms.structure_constraint(Tools.parse(TOOLS, "auto", "tools"))
    text = 'Let me <b>see</b>. <tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call> Done.'
    for said, is_allowed in (
        (text, True),
        ("No call.", True),
        (text.replace('"Oslo"', "5"), False),
        (text.replace("weather", "rain"), False),
        (text[:40], False),
    ):
        tokens = [*model.tokenizer.encode(said.encode()).tolist(), model.tokenizer.eos]
        assert (constraint.num_allowed(tokens) == len(tokens)) == is_allowed, said
    assert Form(syntax=HERMES).split(text).calls_as_json()[0]["function"] == {
        "name": "weather",
        "arguments": '{"city": "Oslo"}',
    }


def test_a_grammar(both):
    grammar = 'root ::= (colour ", "){5} colour "."\ncolour ::= "red" | "green" | "青"'
    result = both(
        "red, blue, green, red, blue, green, " * 3,
        "ngram-cache",
        grammar=grammar,
        sampling=Sampling(seed=3),
    )
    assert set(result["text"].removesuffix(".").split(", ")) <= {"red", "green", "青"}
    assert result["n_accept"] > 0


@pytest.mark.parametrize(
    "structure", [Grammar('root ::= "[" [1-3] "]"', ""), Schema({"enum": [[1], [2], [3]]}, "")]
)
def test_drafts_never_hold_what_is_forbidden(model, structure):
    draft = Draft(8)
    tokens = [model.tokenizer.encode(text)[0] for text in (b"[", b"7", b"]", b"2", b"]")]
    for token, parent in zip(
        [*tokens, model.tokenizer.eos, tokens[0]], [ROOT, 0, 1, 0, 3, 4, 5], strict=True
    ):
        draft.add(token, parent, Source.CONTEXT)
    prune(draft, model.forms.structure_constraint(structure))
    assert model.tokenizer.decode(draft.tokens[: draft.size]) == "[2]<|im_end|>"
    assert np.array_equal(draft.parents[: draft.size], [ROOT, 0, 1, 2])


def test_from_files_as_people_save_them(lookup, model_path):
    flags = (
        "generate",
        "-m",
        model_path,
        "-p",
        "What is the weather in Oslo?",
        "--temp",
        0,
        "-n",
        60,
        "--json",
    )
    Path("s.json").write_bytes(
        json.dumps(SCHEMAS[1], indent=1).replace("\n", "\r\n").encode("utf-16")
    )
    Path("g.gbnf").write_bytes('\ufeff# a comment\r\nroot ::= "yes" | "no"\r\n'.encode())
    Path("t.json").write_text(json.dumps(TOOLS[:1]))
    assert json.loads(lookup(*flags, "-jf", "s.json").json["text"]) in SCHEMAS[1]["enum"]
    assert lookup(*flags, "--grammar-file", "g.gbnf").json["text"] in ("yes", "no")
    assert lookup(*flags, "--tools", "t.json", "--tool-choice", "required").json["tool_calls"]
    assert (
        lookup(*flags, "--tools", "t.json", "--tool-choice", "none", "-n", 3).json["tool_calls"]
        == []
    )
    lookup(*flags, "--tools", "t.json", "--tool-choice", "x").assert_refused("weather", status=2)
    lookup(*flags, "-j", "{}", "--grammar", "x").assert_refused("-j", "--grammar", status=2)
    lookup(*flags, "-j", "{}", "--ignore-eos").assert_refused("-j", "--ignore-eos", status=2)


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("-j", '{"type": "integer", "minimum": 5, "maximum": 1}', "Unsatisfiable"),
        ("-j", '{"type": "colour"}', "colour"),
        ("-j", '{"$ref": "#/$defs/gone"}', "gone"),
        ("-j", '{"type": "object"', "not valid JSON"),
        ("-j", "[]", "not a JSON schema"),
        ("-j", '{"items": ' * 150 + "{}" + "}" * 150, "nested"),
        ("--grammar", 'root ::= "a', "end of input"),
        ("--grammar", "root ::= other", "other"),
        ("--grammar", 'start ::= "a"', "root"),
        ("--grammar", 'root ::= root "a"', "left recursion"),
        ("--grammar", "root ::= " + "(" * 5000 + '"a"' + ")" * 5000, "nested"),
    ],
    ids=lambda value: value[:24],
)
def test_what_cannot_be_enforced_is_named(lookup, model_path, flag, value, cause):
    lookup("generate", "-m", model_path, "-p", "a", flag, value).assert_refused(flag, cause)
