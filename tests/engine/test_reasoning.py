"""Reasoning: split from the content, kept within a budget, and free of the answer's constraint."""

import json
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lookup_cli.api import Model
from lookup_cli.chat.parsing.splitting import Form
from lookup_cli.chat.parsing.syntaxes import HERMES, THINKINGS
from lookup_cli.chat.templates.jinja import TemplateSource
from lookup_cli.constraints.structure import Schema
from lookup_cli.engine.detokenizer import StopChecker
from lookup_cli.engine.prompts import tokenized
from lookup_cli.engine.request import Request
from lookup_cli.engine.structured_outputs import StructuredOutputs
from lookup_cli.llama.settings import Sampling
from tests.rig.families import pieces_of

THINK, HARMONY = THINKINGS[-1], THINKINGS[0]
AGE = {"type": "object", "properties": {"age": {"enum": [36]}}, "required": ["age"]}


@pytest.fixture
def ask(lookup, model_path, real_template):
    def run(name, *flags):
        Path("t.jinja").write_text(real_template(name))
        line = ("-m", model_path, "--chat-template-file", "t.jinja", "-c", 1024, "--temp", 0)
        return lookup(*line, "-p", "Ada is 36. How old is she?", "-n", 60, *flags)

    return run


@pytest.mark.parametrize(
    ("form", "text", "reasoning", "content"),
    [
        (Form(THINK), "\n<think>\nHm.\n</think>\n\nHi. ", "Hm.", "Hi. "),
        (Form(THINK, is_open=True), "Hm <b>.</think>Hi </think>", "Hm <b>.", "Hi </think>"),
        (Form(THINK, is_open=True), "Cut </thi", "Cut </thi", ""),
        (Form(THINK), " Say <think>.", "", " Say <think>."),
        (Form(), "<think>a</think>", "", "<think>a</think>"),
        (Form(HARMONY), f"{HARMONY.start}Hm.{HARMONY.end}{HARMONY.lead}Hi.", "Hm.", "Hi."),
        (Form(HARMONY), f"{HARMONY.lead}Hi.", "", "Hi."),
    ],
)
def test_splitting(form, text, reasoning, content):
    assert form.split(text) == (reasoning, content, [], False)


@given(
    st.sampled_from([THINK, HARMONY]),
    st.booleans(),
    st.lists(
        st.sampled_from([*THINK[:2], *HARMONY[:3], "<tool_call>", " ", "\n", "a", "<", "</th"]),
        max_size=9,
    ),
)
def test_how_a_stream_is_cut_changes_nothing(thinking, is_open, words):
    form, text = Form(thinking, is_open, HERMES, ["f"]), "".join(words)
    assert pieces_of(form, text) == pieces_of(form, words) == pieces_of(form, [text])


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "GLM-4.7-Flash"])
@pytest.mark.parametrize(
    "form", [("-j", json.dumps(AGE)), ("--grammar", 'root ::= "{\\"age\\":36}"')]
)
def test_a_constraint_starts_after_open_reasoning(ask, tokenizer, name, form):
    result = ask(name, *form, "--reasoning-budget", 5, "--check", "--json").json
    assert result["reasoning"] == tokenizer.decode(result["tokens"][:5]).strip()
    assert json.loads(result["content"]) == {"age": 36}
    assert (result["valid"], result["check"]) == (True, {"identical": True})
    assert ask(name, *form, "--reasoning-budget", 5).out == result["content"]


def test_a_schema_alone_gives_pure_json_unless_the_family_needs_a_header(ask):
    assert json.loads(ask("Qwen-Qwen3-0.6B", "-j", json.dumps(AGE), "--json").json["text"])
    result = ask("openai-gpt-oss-120b", "-j", json.dumps(AGE), "-rea", "off", "--json").json
    assert HARMONY.lead in result["text"]
    assert json.loads(result["content"]) == {"age": 36}


def test_on_and_off(ask):
    on, off = (
        ask("Qwen3.5-4B", "--reasoning", word, "-n", 8, "--json").json for word in ("on", "off")
    )
    assert (on["reasoning"], on["content"]) == (on["text"].strip(), "")
    assert (off["reasoning"], off["content"]) == ("", off["text"])
    # This template opens the reasoning whatever it is told.
    closed = ask("StepFun3.5-Flash", "--reasoning", "off", "-n", 12, "--json").json
    assert closed["text"].lstrip().startswith("</think>")
    assert "marks no reasoning" in ask("Qwen3-Coder", "--reasoning-budget", 3, "-n", 1).err
    ask("Qwen3-Coder", "--reasoning", "maybe").assert_refused("--reasoning", status=2)
    ask("Qwen3-Coder", "--reasoning-budget", -5).assert_refused("--reasoning-budget", status=2)


def test_a_terminal_gets_it_dimmed_and_the_chat_keeps_it_apart(piped, real_template, monkeypatch):
    Path("t.jinja").write_text(real_template("Qwen3.5-4B"))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr("lookup_cli.cli.chat.presenter._width", lambda: 80)
    flags = ("--chat-template-file", "t.jinja", "--reasoning-budget", 3, "-co", "on")
    shown = piped(["Hello", "Again", "/save a.json"], *flags).out
    answer = json.loads(Path("a.json").read_text())["messages"][1]
    assert shown.startswith("\x1b[2m")
    assert answer["reasoning_content"]
    assert "</think>" not in shown + answer["content"]


def test_the_api_streams_pieces(model_path, real_template):
    session = Model(model_path, chat_template=real_template("Qwen3.5-4B")).session()
    generation = session.generate(
        [{"role": "user", "content": "Hello"}],
        sampling=Sampling(temperature=0),
        reasoning_budget=4,
        json_schema=AGE,
    )
    pieces, result = list(generation.pieces()), generation.result()
    for kind in ("reasoning", "content"):
        assert "".join(text for name, text in pieces if name == kind) == result[kind] != ""


def test_a_budget_closes_reasoning_as_the_template_does(model_path, real_template, tokenizer):
    session = Model(model_path, chat_template=real_template("HuggingFaceTB-SmolLM3-3B")).session()
    question = {"role": "user", "content": "Why?"}
    chat = [question, {"role": "assistant", "content": "So."}, question]  # So it is opened for it.
    for budget in (0, 4):
        asked = {"sampling": Sampling(temperature=0), "reasoning_budget": budget, "max_tokens": 14}
        result = session.generate(chat, **asked).result()
        reasoning = tokenizer.decode(result["tokens"][:budget]).removesuffix("\n")
        assert result["text"].startswith(f"{reasoning}\n</think>\n")


@pytest.mark.parametrize(("reasoning", "may_reason"), [("auto", True), ("off", False)])
def test_a_model_that_reasons_by_default_may_do_so_under_a_schema(
    tokenizer, real_template, reasoning, may_reason
):
    forms = StructuredOutputs(
        tokenizer, TemplateSource(real_template("HuggingFaceTB-SmolLM3-3B"), "")
    )
    given = Request(
        prompt=[{"role": "user", "content": "Age?"}], structure=Schema(AGE, ""), reasoning=reasoning
    )
    request = tokenized(given, tokenizer, forms, 4096)
    tokens = tokenizer.encode(b'<think>\nHm.\n</think>\n{"age": 36}').tolist()
    constraint = forms.constraint(forms.form(request.prompt, request), request)
    assert constraint.num_allowed(tokens) == len(tokens) * may_reason


@pytest.mark.parametrize(
    ("text", "stop", "kept"),
    [
        ("<think>a END b</think>\n\nc END d", "END", "<think>a END b</think>\n\nc "),
        ("<think>a\n</think>\n\nc\nd", "\n", "<think>a\n</think>\n\nc"),
        ('a\n<tool_call>{"name": "f", "arguments": {"a": "END"}}</tool_call>', "END", None),
        ('a\n<tool_call>\n{"name": "f"', "\n", None),
        ("a <b", "<", "a "),
        ("a\n", "\n", "a"),
        ("<think>a</think>b", "</think>", "<think>a"),
    ],
)
def test_stop_strings_apply_to_content(tokenizer, text, stop, kept):
    request = Request(stop=[stop], messages=[])
    checker = StopChecker(tokenizer, request, Form(THINK, False, HERMES, ["f"]), 999)
    any(map(checker.is_last, [*tokenizer.encode(text.encode()).tolist(), tokenizer.eos]))
    assert ("".join(checker.take_texts()), checker.reason) == (
        kept or text,
        "stop" if kept else "eos",
    )
