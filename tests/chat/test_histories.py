"""Any history that a client sends gets a prompt, and earlier turns look as the model wrote them."""

import json
import random

import pytest

from cache_formats.support.errors import InputError
from lookup_cli.chat.messages import MessageReader
from lookup_cli.chat.templates.jinja import TemplateSource
from lookup_cli.constraints.structure import Tools
from lookup_cli.engine.prompts import chat_text
from lookup_cli.engine.request import Request
from lookup_cli.engine.structured_outputs import StructuredOutputs
from lookup_cli.llama.tokenizer import Tokenizer
from tests.rig.basics import from_llama_cpp
from tests.rig.families import NOT_FOR_CHAT, TOOLS, record
from tests.rig.tiny_models import write_model

QUESTION = {"role": "user", "content": "Why?"}
THOUGHT = {"role": "assistant", "content": "So.", "reasoning_content": "Hm."}


@pytest.fixture(scope="module")
def forms_of(tmp_path_factory):
    tokenizer = Tokenizer.open(write_model(tmp_path_factory.mktemp("models") / "a.gguf", "llama"))
    return lambda name: StructuredOutputs(
        tokenizer, TemplateSource(from_llama_cpp(f"{name}.jinja").read_text(), name)
    )


def prompt_of(forms, messages, **fields):
    return chat_text(Request(prompt=MessageReader("messages").read(messages), **fields), forms)


def random_history(rng):
    """Return the messages, and the words that must reach the model."""
    messages, words, ids = [], [], []

    def word():
        words.append(f"word{len(words)}x")
        return words[-1]

    for number in range(rng.randrange(1, 8)):
        role = rng.choice(
            ["user", "user", "assistant", "assistant", "call", "tool", "system", "developer"]
        )
        message = {"role": role, "content": word() if rng.random() < 0.85 else ""}
        if role == "call":
            ids = [f"call_{number}_{n}" for n in range(rng.choice([1, 1, 2]))]
            ways = ['{{"text": "{}"}}', '{{"text": "{}', '"{}"']
            functions = (
                {"name": "note", "arguments": rng.choice(ways).format(word())} for _ in ids
            )
            calls = [
                {"id": i, "type": "function", "function": f}
                for i, f in zip(ids, functions, strict=True)
            ]
            message |= {"role": "assistant", "tool_calls": calls}
        message |= (
            {"reasoning_content": "Hm."}
            if message["role"] == "assistant" and rng.random() < 0.3
            else {}
        )
        messages.append(message)
        results = (i for i in ids if role == "call" and rng.random() < 0.8)
        messages += [{"role": "tool", "tool_call_id": i, "content": word()} for i in results]
    return messages, words


@pytest.mark.parametrize("part", range(4))
def test_random_histories_lose_no_text_under_any_template(forms_of, part):
    failed, tools = {}, Tools.parse(TOOLS, "auto", "tools")
    for path in sorted(from_llama_cpp("").glob("*.jinja"))[part::4]:
        forms = forms_of(path.stem)
        for seed in range(25 * (path.stem not in NOT_FOR_CHAT)):
            messages, words = random_history(rng := random.Random(f"{path.stem} {seed}"))
            ends_twice = [message["role"] for message in messages[-2:]] == ["assistant"] * 2
            fields = {
                "structure": rng.choice([tools, None]),
                "continues": False if ends_twice else None,
            }
            try:
                text = prompt_of(forms, messages, **fields).text
                if lost := [word for word in words if word not in text]:
                    failed[path.stem] = seed, lost, messages
            except InputError as error:
                failed[path.stem] = seed, str(error), messages
    assert not failed, "\n".join(map(str, failed.items()))


def test_smollm3_sees_its_own_reasoning_and_goes_on_reasoning(forms_of):
    forms = forms_of("HuggingFaceTB-SmolLM3-3B")
    first = prompt_of(forms, [QUESTION]).text
    second = prompt_of(forms, [QUESTION, THOUGHT, QUESTION]).text
    assert second.startswith(first + "<think>\nHm.\n</think>\nSo.<|im_end|>")
    bare = [QUESTION, {"role": "assistant", "content": "So."}, QUESTION]
    assert prompt_of(forms, bare).text.endswith("assistant\n<think>\n")
    assert "<think>\n\n</think>\nSo." in prompt_of(forms, bare, reasoning_budget=0).text
    assert "Hm." not in prompt_of(forms, [QUESTION, THOUGHT, QUESTION], reasoning="off").text


def test_a_template_that_drops_reasoning_still_does(forms_of):
    assert "Hm." not in prompt_of(forms_of("Qwen-Qwen3-0.6B"), [QUESTION, THOUGHT, QUESTION]).text


@pytest.mark.parametrize(
    ("name", "last", "ending", "begun"),
    [
        ("Qwen3.5-4B", THOUGHT, "assistant\n<think>\nHm.\n</think>\n\nSo.", "content"),
        ("Qwen3.5-4B", THOUGHT | {"content": ""}, "assistant\n<think>\nHm.", "reasoning"),
        (
            "Qwen-Qwen3-0.6B",
            {"role": "assistant", "content": "<think>\nHm"},
            "assistant\n<think>\nHm",
            "reasoning",
        ),
        (
            "openai-gpt-oss-120b",
            {"role": "assistant", "content": "So"},
            "assistant<|channel|>final<|message|>So",
            "content",
        ),
    ],
)
def test_an_answer_is_continued_in_its_reasoning_or_its_content(
    forms_of, name, last, ending, begun
):
    found = prompt_of(forms_of(name), [QUESTION, last])
    assert (found.text[-len(ending) :], found.begun) == (ending, begun)


def test_gpt_oss_takes_a_default_that_is_no_string(forms_of):
    tool = {"function": {"name": "f", "parameters": record(n={"enum": [1, 2], "default": 1})}}
    assert "default: 1" in forms_of("openai-gpt-oss-120b").template.render([QUESTION], [tool])


def test_agents_logs_are_replayed_and_answered(lookup, model_path, tmp_path):
    file = "".join(f'    print("line {n}:", total[{n * 7}])\n' for n in range(60))
    numbered = "".join(f"{n + 1:6}\t{line}\n" for n, line in enumerate(file.splitlines()))
    schema, read = (
        record(text={"type": "string"}),
        {"name": "read", "call_id": "a", "arguments": "{}"},
    )
    responses = {
        "request": {
            "instructions": "Copy.",
            "input": [
                QUESTION,
                {"type": "function_call", **read},
                {"type": "function_call_output", "call_id": "a", "output": numbered},
            ],
            "tools": [{"type": "custom", "name": "write"}, {"type": "web_search"}],
            "text": {"verbosity": "low"},
        },
        "response": {"output": [{"type": "custom_tool_call", "name": "write", "input": file}]},
    }
    messages = {
        "request": {
            "system": [{"type": "text", "text": "Copy."}],
            "messages": [
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "tool_use_id": "a", "content": numbered}],
                }
            ],
            "tools": [{"name": "write", "input_schema": schema}],
        },
        "response": {
            "role": "assistant",
            "content": [{"type": "tool_use", "name": "write", "input": {"text": file}}],
        },
    }
    plain = {
        "messages": [
            {"role": "user", "content": [{"type": "text", "value": file}]},
            {"role": "assistant", "content": [{"type": "text", "value": file}]},
        ]
    }

    def tokens_a_step(entry):
        (log := tmp_path / "log.jsonl").write_text(json.dumps(entry))
        flags = ("--spec-type", "auto", "--verify-cost", 0.1, "--draft", 15, "--json")
        result = lookup("stats", "-m", model_path, "-f", log, *flags).json
        return result["n_predict"] / result["n_steps"]

    assert min(map(tokens_a_step, (responses, messages))) > 0.8 * tokens_a_step(plain) > 10
    body = {
        "instructions": "Describe it.",
        "input": '{"parcel": 7}',
        "text": {"verbosity": "low"},
        "reasoning": {"effort": "low"},
        "max_output_tokens": 4,
    }
    (log := tmp_path / "log.jsonl").write_text(json.dumps({"url": "/v1/responses", "body": body}))
    assert (
        lookup("generate", "-m", model_path, "--batch", log, "--ignore-eos").json["n_predict"] == 4
    )
    log.write_text(
        json.dumps({"question_id": 1, "choices": [{"index": 0, "turns": ["An answer."]}]})
    )
    lookup("stats", "-m", model_path, "-f", log).assert_refused("--field", "choices.0.turns.0")
