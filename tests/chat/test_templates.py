"""Every chat template in llama.cpp's source takes a chat, and loses none of its text."""

import functools
from pathlib import Path

import pytest

from cache_formats.support.errors import InputError
from lookup_cli.chat.parsing.calls import Call
from lookup_cli.chat.templates.jinja import TemplateSource
from lookup_cli.chat.templates.template import ChatTemplate
from lookup_cli.llama.tokenizer import Tokenizer
from tests.rig.basics import from_llama_cpp
from tests.rig.families import CALLS, FAMILIES, NOT_FOR_CHAT, TOOLS
from tests.rig.tiny_models import write_model

ROLES = ("user", "assistant", "user", "assistant", "user")
CHAT = [{"role": role, "content": f"Said number {n}."} for n, role in enumerate(ROLES)]


@pytest.fixture(scope="module")
def template_of(tmp_path_factory):
    tokenizer = Tokenizer.open(write_model(tmp_path_factory.mktemp("models") / "a.gguf", "llama"))
    return functools.cache(
        lambda path: ChatTemplate(tokenizer, TemplateSource(path.read_text(), path.stem))
    )


def test_every_template_renders_three_turns_and_a_system_message(template_of):
    paths, failed = sorted(from_llama_cpp("").glob("*.jinja")), {}
    for path in paths:
        for role in ("system", "developer"):
            messages = [{"role": role, "content": "Be brief."}, *CHAT]
            try:
                text = template_of(path).render(messages)
                if lost := [m for m in messages if m["content"] not in text]:
                    failed[path.stem] = lost
            except InputError as error:
                failed[path.stem] = str(error)
    assert len(paths) > 70
    assert set(failed) == NOT_FOR_CHAT, "\n".join(map(str, failed.items()))


@pytest.mark.parametrize("name", [*FAMILIES, "google-gemma-2-2b-it", "Kimi-K2-Instruct"])
@pytest.mark.parametrize("has_results", [True, False])
def test_calls_reasoning_and_a_late_system_message_come_back(template_of, name, has_results):
    calls = [Call(*call).as_json(number) for number, call in enumerate(CALLS)]
    answer = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": calls}
    results = [
        {"role": "tool", "content": f"Got {c['id']}", "tool_call_id": c["id"]} for c in calls
    ]
    late = {"role": "system", "content": "Be brief."}
    messages = [CHAT[0], answer, *[*results, CHAT[1]] * has_results, late, CHAT[2]]
    text = template_of(from_llama_cpp(f"{name}.jinja")).render(messages, TOOLS)
    for said in ("Tromsø", "count.up", *(message["content"] for message in messages)):
        assert said in text


def test_gpt_oss_takes_back_a_raw_answer(template_of):
    raw = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hi."
    template = template_of(from_llama_cpp("openai-gpt-oss-120b.jinja"))
    text = template.render([CHAT[0], {"role": "assistant", "content": raw}, CHAT[2]])
    assert "<|channel|>final<|message|>Hi.<|end|><|start|>user" in text


def test_a_template_file_replaces_the_models(lookup):
    flags = ("-m", write_model("a.gguf", "llama"), "-p", "abc", "-n", 0, "--chat-template-file")
    Path("t.jinja").write_bytes("\ufeff{{ messages[0].content }}\r\n!".encode())
    assert lookup(*flags, "t.jinja", "--json").json["n_prompt"] == len("<abc\n!")
    for text, cause in (("{% for m in messages", "invalid"), ("Hello", "not a chat template")):
        Path("t.jinja").write_text(text)
        lookup(*flags, "t.jinja").assert_refused("t.jinja", cause)
    lookup(*flags, "gone.jinja").assert_refused("gone.jinja", "No such file")
