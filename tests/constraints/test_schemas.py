"""Real schemas start an answer, and each finished answer is valid or is flagged."""

import http.server
import json
import threading
from pathlib import Path

import jsonschema
import pytest

from lookup_cli.chat.parsing.splitting import Form
from lookup_cli.chat.parsing.syntaxes import HERMES
from lookup_cli.constraints.structure import Schema, Tools
from lookup_cli.constraints.validation import why_invalid
from lookup_cli.llama.settings import Sampling
from tests.rig.real_schemas import CAT, DOG, SCHEMAS, TEXT, WHOLE, thing

PING = {"name": "ping", "parameters": {"type": "object", "properties": {}}}
DESCRIBED_CHILD = {"properties": {"child": {"allOf": [{"$ref": "#"}, {"description": "Its own"}]}}}
DEAD_END = thing(count=WHOLE) | {
    "patternProperties": {"^count$": {"maximum": 5}},
    "additionalProperties": False,
}


@pytest.fixture
def allows(model):
    def check(structure, text):
        structure = Schema.parse(structure, "-j") if isinstance(structure, dict) else structure
        tokens = model.tokenizer.encode(text.encode()).tolist()
        return model.forms.structure_constraint(structure).num_allowed(tokens) == len(tokens)

    return check


@pytest.fixture
def generate(lookup, model_path):
    return lambda *flags: lookup(
        "-m", model_path, "--chat", "-p", "Give JSON.", "--temp", 0, "--json", *flags
    )


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_real_schema_gives_a_valid_or_flagged_answer(api_model, name):
    schema, prompt = SCHEMAS[name], [{"role": "user", "content": "Give a very short JSON."}]
    options = {"json_schema": schema, "sampling": Sampling(seed=1), "max_tokens": 48}
    result = api_model.session().generate(prompt, **options).result()
    assert result["text"]
    assert result["valid"] == (result["invalid"] is None)
    if result["valid"]:
        kind = (
            jsonschema.Draft4Validator
            if "old" in name
            else jsonschema.validators.validator_for(schema)
        )
        kind(schema).validate(json.loads(result["text"]))
    elif result["stop_reason"] == "eos":
        assert name in MAY_BREAK, result["invalid"]


MAY_BREAK = [
    "pydantic set",
    "pydantic decimal",
    "zod email",
    "zod cuid and emoji",
    "openapi either",
    "openapi remote part",
    "openapi condition",
    "openapi some fields",
    "mcp dependencies",
    "mcp contains",
    "mcp old need",
    "mcp back reference",
]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (thing(size=WHOLE), '{"size": 1}', '{"size": 1,'),
        (thing(size=WHOLE) | {"additionalProperties": True}, '{"size": 1, "b": 2}', "{}"),
        (SCHEMAS["openapi inheritance"], '{"id": 1, "name": "a"}', '{"id": 1, "name": "a",'),
        (SCHEMAS["zod shared part"], '{"start": {"x": 1}, "end": {"x": 2}}', '{"start": {"x": 1,'),
        (SCHEMAS["pydantic recursive"], '{"value": 1, "next": {"value": 2}}', '{"value": 1, "x'),
        (DESCRIBED_CHILD, '{"child": {"child": {"child": {}}}}', '{"child": {"child": {"x'),
        (SCHEMAS["mcp undeclared need"], '{"a": 1, "b": []}', '{"a": 1}'),
        (SCHEMAS["mcp no type"], '{"path": "a"}', "5"),
        (SCHEMAS["openapi extensions"], '{"id": 1, "x-a": "b"}', '{"id": 1, "y'),
        ({"oneOf": [CAT, DOG]}, '{"dog_age": 1}', '{"kind": "cat", "dog'),
        (SCHEMAS["zod optional"], '{"note": "a"}', '{"note": 1'),
        (SCHEMAS["pydantic enum keys"], '{"tue": 1}', '{"wed'),
        (SCHEMAS["pydantic decimal"], '{"price": "1.50"}', '{"price": "1,'),
        (SCHEMAS["pydantic uuid4 and path"], '{"id": "12345678-', '{"id": "x'),
        (DEAD_END, '{"count": 5}', '{"count": 5,'),
        (DEAD_END, '{"count": 5}', '{"count": 6'),
        (
            thing(a=TEXT | {"pattern": "(?!x)"}, b=TEXT | {"pattern": "^b$"}),
            '{"a": "", "b": "b"}',
            '{"a": "", "b": "c',
        ),
        (
            thing(**{"not": WHOLE, "format": {"const": {"if": 1}}}),
            '{"not": 1, "format": {"if": 1}}',
            '{"format',
        ),
        (
            {"type": "json_schema", "json_schema": {"name": "f", "schema": {"type": "boolean"}}},
            "true",
            "1",
        ),
        ({"response_format": {"type": "json_object"}}, '{"a": 1}', "["),
    ],
)
def test_all_that_can_be_enforced_is(allows, schema, good, bad):
    assert (allows(schema, good), allows(schema, bad)) == (True, False)


@pytest.mark.parametrize(
    "listed",
    [
        [{"type": "function", "function": PING}],
        {
            "tools": [
                {
                    "name": "ping",
                    "inputSchema": PING["parameters"],
                    "annotations": {"readOnlyHint": True},
                }
            ]
        },
        {
            "result": {
                "tools": [{"name": "ping", "title": "Ping", "inputSchema": PING["parameters"]}]
            }
        },
        [
            {"name": "ping", "input_schema": PING["parameters"]},
            {"name": "mail", "parameters": SCHEMAS["zod email"]},
        ],
    ],
)
def test_tools_of_any_maker_take_no_invented_arguments(allows, listed):
    tools, call = (
        Tools.parse(listed, "required", "tools"),
        '<tool_call>\n{"name": "ping", "arguments": {',
    )
    assert (allows(tools, call + "}}"), allows(tools, call + '"')) == (True, False)


def test_what_is_not_enforced_is_named_once_and_checked(generate):
    schema = {
        "type": "array",
        "items": {"const": 1},
        "minItems": 2,
        "maxItems": 2,
        "uniqueItems": True,
    }
    outcome = generate("-j", json.dumps(schema))
    assert outcome.err.count("cannot enforce uniqueItems") == 1
    assert (json.loads(outcome.json["text"]), outcome.json["valid"]) == ([1, 1], False)
    assert "non-unique" in outcome.json["invalid"] and outcome.json["invalid"] in outcome.err
    harmless = generate("-j", json.dumps(SCHEMAS["zod record"] | {"maxProperties": 0}))
    assert (harmless.json["valid"], "enforce" in harmless.err) == (True, False)


@pytest.mark.parametrize(
    ("written", "ahead"),
    [
        ('{\n  "', 'sizes":'),
        ('{"sizes": [1\n', ""),
        ('{"sizes": [\n', ""),
        ('{"sizes": [1, 2\n', "]"),
        ('{"sizes": [1]\n', "}"),
        ('{"sizes": [1]', ""),
    ],
)
def test_what_must_follow_is_known_ahead(model, written, ahead):
    schema = thing(sizes={"type": "array", "items": WHOLE, "maxItems": 2})
    schema = Schema.parse(schema | {"additionalProperties": False}, "-j")
    *taken, last = model.tokenizer.encode(written.encode()).tolist()
    constraint = model.forms.structure_constraint(schema)
    for token in taken:
        constraint.accept(token)
    drafted = constraint.forced([last])
    constraint.accept(last)
    assert model.tokenizer.decode(drafted) == ahead
    assert constraint.forced([]) == drafted


def test_an_answer_that_is_cut_short_says_so(generate):
    Path("tools.json").write_text(json.dumps([PING]))
    for flags in (
        ("-j", json.dumps(thing(size=WHOLE))),
        ("--tools", "tools.json", "--tool-choice", "ping"),
    ):
        outcome = generate(*flags, "-n", 2)
        assert (outcome.json["valid"], outcome.json["invalid"]) == (
            False,
            "the answer was cut short by -n",
        )
        assert "cut short by -n" in outcome.err
    assert why_invalid(Schema(WHOLE, "-j"), Form().split("12"), "length")


def test_a_calls_arguments_are_checked_too():
    tools = Tools.parse([{"name": "f", "parameters": SCHEMAS["pydantic set"]}], "auto", "tools")
    call = '<tool_call>{"name": "f", "arguments": {"tags": [1, 2]}}</tool_call>'
    split = Form(syntax=HERMES).split
    assert why_invalid(tools, split(call), "eos") is None
    assert "tool 'f' at $.tags" in why_invalid(tools, split(call.replace("2", "1")), "eos")


def test_nothing_is_fetched_for_a_reference(generate):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        schema = {"$ref": f"http://127.0.0.1:{server.server_port}/a.json", "type": "boolean"}
        outcome = generate("-j", json.dumps(schema))
        server.shutdown()
    assert (asked, outcome.json["valid"]) == ([], False)
    assert "nothing is fetched" in outcome.err and "could not be checked" in outcome.err
