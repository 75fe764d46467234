"""OpenAI's fields, through the `openai` package and a real server."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from lookup_cli.llama.settings import Sampling
from lookup_cli.protocol.completions import num_found
from lookup_cli.spec.settings import Speculation
from tests.rig.bodies import TOOLS
from tests.rig.servers import Server, user
from tests.rig.tiny_models import write_model

QUESTION = user("Tell me about the sea.")


@pytest.fixture(scope="module")
def server(model_path):
    with Server("-m", model_path, "-c", 2048, "--alias", "org/small", "--temp", 0, "-n", 16) as up:
        yield up


def asker(server):
    def ask(messages=QUESTION, **fields):
        """Ask whole and streamed, which must agree, and both fit OpenAI's types."""
        chats, given = server.client.chat.completions, {"model": "any", "messages": messages}
        raw = chats.with_raw_response.create(**given, **fields)
        whole = ChatCompletion.model_validate_json(raw.text)
        with chats.stream(**given, **fields, stream_options={"include_usage": True}) as stream:
            chunks = [event.chunk for event in stream if event.type == "chunk"]
            streamed = stream.current_completion_snapshot
        for chunk in chunks:
            ChatCompletionChunk.model_validate(chunk.to_dict())
        assert list(map(essence, streamed.choices)) == list(map(essence, whole.choices))
        assert (chunks[-1].choices, {chunk.usage for chunk in chunks[:-1]}) == ([], {None})
        assert chunks[-1].usage.total_tokens == whole.usage.total_tokens
        return whole

    return ask


def essence(choice):
    message, calls = choice.message, choice.message.tool_calls or ()
    return (
        message.content or "",
        getattr(message, "reasoning_content", None),
        [(call.function.name, call.function.arguments) for call in calls],
        choice.logprobs and choice.logprobs.to_dict()["content"],
        choice.finish_reason,
    )


@pytest.fixture
def ask(server):
    return asker(server)


@pytest.fixture
def plain(api_model):
    session = api_model.session(Speculation(spec_type="none"))
    return lambda prompt=QUESTION, **sampling: session.generate(
        prompt, max_tokens=16, sampling=Sampling(**{"temperature": 0} | sampling)
    ).result()


def text(completion):
    return completion.choices[0].message.content


def test_an_answer_its_usage_and_its_timings(ask, plain):
    expected, answer = plain(), ask()
    assert (text(answer), answer.choices[0].finish_reason) == (expected["text"], "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
        expected["n_prompt"],
        16,
    )
    assert (answer.model, answer.timings["predicted_n"]) == ("org/small", 16)
    parts = [{"type": "text", "text": part} for part in ("Tell me about the sea.", "")]
    assert text(ask(user(parts), user="Ada", store=False)) == expected["text"]
    assert ask(max_tokens=9, max_completion_tokens=3).usage.completion_tokens == 3
    assert ask(max_tokens=2, extra_body={"colour": "red"}).ignored_fields == ["colour"]
    stop = expected["text"][20:24]
    stopped = ask(stop=stop).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (
        expected["text"].split(stop)[0],
        "stop",
    )


def test_sampling_is_that_of_generate(ask, plain):
    own = {"temperature": 1.3, "top_p": 0.9, "presence_penalty": 1.5, "frequency_penalty": 1.0}
    extra = {"top_k": 20, "min_p": 0.01, "repeat_penalty": 1.2}
    choices = ask(n=2, seed=7, **own, extra_body=extra).choices
    expected = [plain(seed=seed, **own, **extra)["text"] for seed in (7, 8)]
    assert [choice.message.content for choice in choices] == expected != expected[::-1]


def test_logprobs_and_logit_bias(ask, plain):
    first = ask(logprobs=True, top_logprobs=3).choices[0]
    entries = first.logprobs.content
    assert (
        bytes(byte for entry in entries for byte in entry.bytes).decode() == first.message.content
    )
    for entry in entries:
        top = [other.logprob for other in entry.top_logprobs]
        assert top == sorted(top, reverse=True) and (len(top), top[0]) == (3, entry.logprob)
        assert 0.05 < sum(map(math.exp, top)) < 1.0001
    biased = ask(logit_bias={str(plain()["tokens"][0]): -100}, max_tokens=1)
    assert text(biased) == entries[0].top_logprobs[1].token


def test_forms(server, ask):
    class Weather(pydantic.BaseModel):
        is_cold: bool

    asked = {"model": "any", "messages": user("Is ice cold? Use JSON."), "max_tokens": 40}
    parsed = server.client.chat.completions.parse(**asked, response_format=Weather)
    assert isinstance(parsed.choices[0].message.parsed, Weather)
    cut = ask(response_format={"type": "json_object"}, max_tokens=2)
    assert text(cut).startswith("{") and "cut short" in cut.choices[0].invalid
    assert text(ask(extra_body={"grammar": 'root ::= "né" | "nø"'})) in ("né", "nø")


def test_a_tool_loop_of_three_turns_reuses_its_prefix(ask):
    messages, num_prompt = user("Will it rain in Oslo?"), 0
    for _ in range(2):
        answer = ask(
            messages, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, max_tokens=99
        )
        (call,) = answer.choices[0].message.tool_calls
        assert (answer.choices[0].finish_reason, text(answer)) == ("tool_calls", None)
        assert json.loads(call.function.arguments)["city"] in ("Oslo", "Tromsø")
        assert answer.usage.prompt_tokens_details.cached_tokens >= num_prompt
        num_prompt = answer.usage.prompt_tokens
        result = {"role": "tool", "tool_call_id": call.id, "content": "It rains."}
        messages = [*messages, answer.choices[0].message, result]
    sun = {"type": "function", "function": {"name": "sun"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [sun]}}
    for choice in (sun, allowed):
        answer = ask(messages[:1], tools=TOOLS, tool_choice=choice, max_tokens=30)
        assert answer.choices[0].message.tool_calls[0].function.name == "sun"
    last = ask(messages, tools=TOOLS)
    assert last.usage.prompt_tokens > num_prompt and (
        text(last) or last.choices[0].message.tool_calls
    )
    assert ask(messages, tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None


def test_tools_beside_a_response_format(ask, tokenizer):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [["dry"]]}}}
    both = partial(ask, tools=TOOLS, response_format=form, max_tokens=99, parallel_tool_calls=False)
    bias = {mark: {str(tokenizer.encode(mark.encode())[0]): 30} for mark in "<["}
    assert json.loads(text(both(logit_bias=bias["["]))) == ["dry"]
    assert both(logit_bias=bias["<"]).choices[0].finish_reason == "tool_calls"


def test_a_prediction_saves_steps_and_is_counted(server, plain):
    def run(question, prediction):
        given = {"prediction": {"type": "content", "content": prediction}, "presence_penalty": 0.5}
        answer = server.client.chat.completions.create(
            model="any", messages=user(question), **given
        )
        return answer, answer.usage.completion_tokens_details

    expected = plain(user("Describe a zebra's day."), presence_penalty=0.5)["text"]
    answer, details = run("Describe a zebra's day.", expected + "\nQuartz jugs vex.")
    assert (text(answer), details.accepted_prediction_tokens) == (expected, 16)
    assert details.rejected_prediction_tokens > 3 and answer.timings["draft_n_accepted"] >= 10
    assert run("Name a fruit.", "Quartz jugs vex.")[1].accepted_prediction_tokens == 0
    assert num_found([1, 2, 3, 9, 4, 5, 6, 4, 5, 6], [1, 2, 3, 4, 5, 6, 7, 8]) == 6


def test_clients_who_take_turns_each_find_their_prefix(ask):
    chats = [user(f"{word} " * 80) for word in ("red", "green", "blue")]
    cached = [
        ask(chat, max_tokens=1).usage.prompt_tokens_details.cached_tokens for chat in chats * 2
    ]
    assert max(cached[:3]) < 40 and min(cached[3:]) > 100


def test_the_same_answers_under_load(server, plain):
    def answer(seed):
        given = {"messages": user(f"Count from {seed}."), "temperature": 0.8, "seed": seed}
        return text(server.client.chat.completions.create(model="any", **given))

    expected = [plain(user(f"Count from {n}."), temperature=0.8, seed=n)["text"] for n in range(12)]
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(answer, range(12))) == expected


def test_completions(server, plain, api_model):
    create = partial(server.client.completions.create, model="any")
    prompts = ["One, two,", "The sea is"]
    expected = [plain(prompt)["text"] for prompt in prompts]
    whole = Completion.model_validate(create(prompt=prompts, n=2, logprobs=2).to_dict())
    assert [choice.text for choice in whole.choices] == [t for t in expected for _ in range(2)]
    scores = whole.choices[0].logprobs
    assert "".join(scores.tokens) == expected[0]
    assert scores.text_offset[2] == len(scores.tokens[0] + scores.tokens[1])
    assert scores.top_logprobs[0][scores.tokens[0]] == scores.token_logprobs[0]
    chunks = list(create(prompt=api_model.tokenize(prompts[1]), echo=True, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == prompts[1] + expected[1]
    assert chunks[-1].choices[0].finish_reason == "length"


def test_models_health_and_metrics(server, ask):
    assert [(m.id, m.max_model_len) for m in server.client.models.list()] == [("org/small", 2048)]
    assert server.client.models.retrieve("org/small").id == "org/small"
    assert server.http.get("/health").json() == {"status": "ok"}
    before = server.metric("lookup_generated_tokens_total")
    ask(max_tokens=5)
    server.wait_for("lookup_generated_tokens_total", before + 10)


def test_reasoning_and_the_templates_own_variables(real_template):
    Path("t.jinja").write_text(real_template("Qwen3.5-4B"))
    model = write_model(
        "tiny.gguf", "llama", controls=[f"<|fim_{n}|>" for n in ("prefix", "suffix", "middle")]
    )
    with Server(model, "--chat-template-file", "t.jinja", "--temp", 0, "-n", 30) as server:
        ask = asker(server)
        answer = ask(extra_body={"reasoning_budget": 5})
        assert len(answer.choices[0].message.reasoning_content) == 5 and text(answer)
        assert answer.usage.completion_tokens_details.reasoning_tokens == 5 + len("\n</think>")
        for off in (
            {"chat_template_kwargs": {"enable_thinking": False}},
            {"reasoning_effort": "none"},
        ):
            assert len(text(ask(extra_body=off))) == 30
        filled = server.client.completions.create(model="any", prompt="ab", suffix="c")
        assert filled.usage.prompt_tokens == 1 + 3 + 3
