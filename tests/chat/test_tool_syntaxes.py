"""Each family's real template writes an answer, which our constraint and our parser take."""

import json
import random
import re

import jsonschema
import pytest

from lookup_cli.api import Model
from lookup_cli.chat.parsing.calls import Call
from lookup_cli.chat.parsing.splitting import Form
from lookup_cli.chat.parsing.syntaxes import SYNTAXES
from lookup_cli.chat.templates.jinja import TemplateSource
from lookup_cli.constraints.schemas.compiler import SchemaCompiler
from lookup_cli.constraints.structure import Tools
from lookup_cli.engine.request import Request
from lookup_cli.engine.structured_outputs import StructuredOutputs
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.llama.tokenizer import Tokenizer
from lookup_cli.spec.settings import Speculation
from tests.rig.families import CALLS, FAMILIES, TOOLS, described, pieces_of, record
from tests.rig.tiny_models import Shape, write_model

QUESTION = {"role": "user", "content": "Make a note."}
REASONING = 'I could write <tool_call>{"name": "note"}.\n\nSo be it.'
# These templates leave the reasoning out, or their family has none.
SILENT = ("Hermes-3", "Coder", "Llama-3.1", "Nemo", "Small-3.2", "R1-Distill", "V3.1", "llm-jp")
TURN_END = re.compile(
    r"<\|im_end\|>|<\|eot_id\|>|</s>|<\|tool_response>|<\|call\|>|<｜end▁of▁sentence｜>"
    r"|<\|observation\|>|\[e~\["
)
CONTROLS = re.findall(
    r"\S+",
    '[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK] <|tool_call> <tool_call|> <|"|> <|channel> '
    "<channel|> <|channel|> <|message|> <|end|> <|start|> <|constrain|> <|tool_call_start|> "
    "<|tool_call_end|> <｜tool▁calls▁begin｜> <｜tool▁sep｜> ｜DSML｜ <|python_tag|> "
    "<｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜>",
)


@pytest.fixture(scope="module")
def with_controls(tmp_path_factory):
    """In the families' own vocabularies, most marks are control tokens."""
    path = tmp_path_factory.mktemp("models") / "marks.gguf"
    controls = [mark for mark in CONTROLS if mark != "<|end|>"]  # It would end an answer here.
    return Tokenizer.open(write_model(path, "llama", controls=controls, tags=["<think>"]))


def written_by(template, request, calls):
    """Return the prompt, and the text that the template has for the answer."""
    answer = {"role": "assistant", "content": "", "reasoning_content": REASONING}
    answer["tool_calls"] = [Call(*call).as_json(n) for n, call in enumerate(calls)]
    results = [
        {"role": "tool", "content": "Done.", "tool_call_id": call["id"]}
        for call in answer["tool_calls"]
    ]
    prompt, whole = (
        template.render(messages, TOOLS, options=request.template_options)
        for messages in ([QUESTION], [QUESTION, answer, *results])
    )
    if not whole.startswith(prompt):  # It opens a reasoning, which it later leaves out.
        whole = whole.replace(prompt.removesuffix("<think>\n"), f"{prompt}</think>")
    assert whole.startswith(prompt)
    return prompt, TURN_END.split(whole[len(prompt) :])[0]


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("vocabulary", ["tokenizer", "with_controls"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_round_trip(request, real_template, name, vocabulary, choice):
    tokenizer = request.getfixturevalue(vocabulary)
    forms = StructuredOutputs(tokenizer, TemplateSource(real_template(name), name))
    asked = Request(structure=Tools.parse(TOOLS, choice, "tools"), reasoning="on")
    assert forms.template.syntax.family == FAMILIES[name]
    prompt, text = written_by(forms.template, asked, CALLS)
    form = forms.form(tokenizer.encode(prompt.encode()), asked)
    if "count.up" not in text:  # The template has room for one call in a message.
        second = written_by(forms.template, asked, CALLS[1:])[1]
        between = re.sub("[«»]", "", form.syntax.between)
        text += between + second[second.rindex(form.syntax.triggers(["count.up"])[0]) :]

    def is_accepted(text):
        tokens = [*tokenizer.encode(text.encode()).tolist(), tokenizer.eos]
        return forms.constraint(form, asked).num_allowed(tokens) == len(tokens)

    assert is_accepted(text), text
    for wrong in (("-20", "-2.5"), ("里", "km"), ("urgent", "other"), ("start", "unit")):
        assert not is_accepted(wrong[1].join(text.rsplit(wrong[0], 1))), wrong
    assert not is_accepted(text[: text.index("Tromsø")])

    parts = form.split(text, asked.tools.kinds)
    reasoning = "" if any(word in name for word in SILENT) else REASONING
    assert parts == (reasoning, "", CALLS, False)
    whole = pieces_of(form, [text])
    reader, calls = form.call_reader(asked.tools.kinds), []
    for place, character in enumerate(whole["call"]):
        for kind, said in reader.push(character):
            calls += [[said, ""]] if kind == "name" else []
            calls[-1][1] += said * (kind == "arguments")
        if whole["call"][: place + 1].endswith("Zweite"):  # A string is given out as it comes.
            assert calls[-1][1].endswith("Zweite")
    calls[-1][1] += "".join(said for _, said in reader.push("", is_last=True))
    assert [(name, json.loads(arguments)) for name, arguments in calls] == CALLS == reader.calls
    for seed in range(10):
        cuts = sorted(random.Random(seed).sample(range(len(text)), len(text) // (1 + seed**2)))
        parts = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert pieces_of(form, parts) == whole


WEATHER = record(
    city=described("string", maxLength=12),
    days=described("integer", minimum=1, maximum=9),
    unit=described("string", enum=["C", "F"]),
)


@pytest.fixture(scope="module")
def random_weights(model_path, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "a.gguf"
    return write_model(path, "llama", shape=Shape(32), vocabulary=model_path, context=2048)


@pytest.mark.parametrize(
    ("name", "weights"),
    [*((name, "random_weights") for name in FAMILIES), ("Qwen3.5-4B", "model_path")],
)
def test_a_required_call_parses_validates_and_equals_plain(request, real_template, name, weights):
    """Random weights read a template's long prompt quickly, and try more of the grammar."""
    path = request.getfixturevalue(weights)
    model = Model(path, engine=Engine(ctx_size=2048), chat_template=real_template(name))
    drafted, plain = (
        model.session(Speculation(spec_type=spec_type))
        .generate(
            [{"role": "user", "content": "The weather in Oslo for 3 days, in C."}],
            tools=[{"name": "weather", "description": "By city.", "parameters": WEATHER}],
            tool_choice="weather",
            reasoning_budget=6,
            sampling=Sampling(seed=1),
            max_tokens=300,
        )
        .result()
        for spec_type in ("auto", "none")
    )
    assert (drafted["tokens"], drafted["stop_reason"]) == (plain["tokens"], "eos")
    (call,) = drafted["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), WEATHER)
    assert drafted["valid"]
    assert drafted["sources"]["constraint"]["n_accept"] > 0


NOTATIONS = [syntax for syntax in SYNTAXES if syntax.notation]
ODD = {
    "$defs": {"node": record([], next={"$ref": "#/$defs/node"}, tag={"type": ["string", "null"]})},
    **record(
        [],
        tree={"$ref": "#/$defs/node"},
        maybe={"anyOf": [{"type": "integer"}, {"type": "null"}]},
        code={"type": "string", "pattern": r"^[A-Z]\d$"},
        day={"type": "string", "format": "date"},
        **{f"key{number}": {} for number in range(70)},
    ),
}


@pytest.mark.parametrize("syntax", NOTATIONS, ids=lambda syntax: syntax.family)
@pytest.mark.parametrize("schema", [ODD, {"type": "object"}, None], ids=["odd", "open", "none"])
def test_any_schema_compiles_in_each_notation(with_controls, caplog, syntax, schema):
    tools = Tools.parse([{"name": "f", "parameters": schema}], "required", "tools")
    constraint = SchemaCompiler(with_controls).constraint(tools, syntax)
    text = syntax.example.replace("its name", "f").replace("...", "")
    tokens = [*with_controls.encode(text.encode()).tolist(), with_controls.eos]
    assert constraint.num_allowed(tokens) == len(tokens)
    assert Form(syntax=syntax).split(text).calls == [("f", {})]
    assert ("cannot enforce format" in caplog.text) == (schema is ODD)


def test_a_text_argument_stays_text_and_a_broken_call_is_known():
    form, tools = Form(syntax=SYNTAXES[1]), Tools.parse(TOOLS, "auto", "tools")
    text = "Sure.\n<tool_call>\n<function=note>\n<parameter=text>\n[1]\n</parameter>\n</function>"
    assert form.split(text, tools.kinds) == ("", "Sure.", [], True)
    whole = form.split(text + "</tool_call> Done.", tools.kinds)
    assert whole == ("", "Sure.\nDone.", [("note", {"text": "[1]"})], False)


def test_llamas_plain_json_is_no_call():
    form = Form(syntax=SYNTAXES[3], tool_names=["note"])
    assert form.split('{"name": "Ann"}') == ("", '{"name": "Ann"}', [], False)


def test_an_unknown_syntax_gets_hermes_with_a_note(tokenizer, real_template, caplog):
    template = StructuredOutputs(
        tokenizer, TemplateSource(real_template("Apertus-8B-Instruct"), "")
    ).template
    assert template.syntax.family == "Hermes"
    assert "no syntax for tool calls" in caplog.text
    assert '<tool_call>\n{"name": "its name"' in template.render([QUESTION], TOOLS)
