"""Responses and Messages, through the `openai` and `anthropic` packages and a real server."""

import json
import re

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from lookup_cli.protocol.responses import _CustomInput
from tests.rig.basics import from_llama_cpp
from tests.rig.bodies import FUNCTION, OFF, QUESTION, RAIN, SCHEMA, THINKS, TOOL
from tests.rig.servers import CHAT, PATIENCE, Server, user

ENDLESS = {"extra_body": {"ignore_eos": True}}  # Under this template SmolLM2 says little.


@pytest.fixture(scope="module")
def server(model_path):
    """This template opens the reasoning, so that even SmolLM2 reasons."""
    flags = ("--chat-template-file", from_llama_cpp("Qwen3.5-4B.jinja"), "--reasoning-budget", 6)
    with Server("-m", model_path, "-c", 2048, "--temp", 0, *flags, "--api-key", "k", key="k") as up:
        yield up


@pytest.fixture(scope="module")
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="k", max_retries=0, timeout=PATIENCE)


@pytest.fixture
def respond(server):
    def ask(items=QUESTION, **fields):
        """Ask whole and streamed, which must agree, and both fit OpenAI's types."""
        api, given = (
            server.client.responses,
            {"model": "any", "input": items, "max_output_tokens": 60} | fields,
        )
        whole = Response.model_validate_json(api.with_raw_response.create(**given).text)
        events = [event.to_dict() for event in api.create(**given, stream=True)]
        for event in events:
            pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        order = " ".join(event["type"].removeprefix("response.") for event in events)
        part = r"content_part.added (\w+.delta )*\w+.done content_part.done"
        item = rf"output_item.added ({part}|(\w+.delta )+\w+.done) output_item.done "
        assert re.fullmatch(f"created (in_progress )+({item})+{whole.status}", order), order
        streamed = Response.model_validate(events[-1]["response"])
        assert list(map(said_in, streamed.output)) == list(map(said_in, whole.output))
        for number, output in enumerate(whole.output):
            deltas = (e["delta"] for e in events if "delta" in e and e["output_index"] == number)
            assert "".join(deltas) == said_in(output)
        return whole

    return ask


def said_in(item):
    return (
        item.content[0].text
        if hasattr(item, "content")
        else getattr(item, "arguments", None) or item.input
    )


@pytest.fixture
def message(claude):
    def ask(messages=QUESTION, **fields):
        given = {"model": "any", "messages": messages, "max_tokens": 60} | fields
        raw = claude.messages.with_raw_response.create(**given)
        whole = anthropic.types.Message.model_validate(raw.http_response.json())
        with claude.messages.stream(**given) as stream:
            events = [event for event in stream if event.type.startswith(("message", "content"))]
            streamed = stream.get_final_message()
        block = "content_block_start (content_block_delta )*content_block_stop "
        order = " ".join(event.type for event in events)
        assert re.fullmatch(f"message_start ({block})+message_delta message_stop", order), order
        assert essence(streamed) == essence(whole)
        return whole

    return ask


def essence(answer):
    fields = ("type", "text", "thinking", "signature", "name", "input")
    blocks = [[getattr(block, name, None) for name in fields] for block in answer.content]
    usage = (
        answer.usage.input_tokens + answer.usage.cache_read_input_tokens,
        answer.usage.output_tokens,
    )
    return blocks, answer.stop_reason, answer.stop_sequence, usage


def test_reasoning_and_text_are_the_same_in_all_three_apis(server, respond, message):
    system = [{"role": "system", "content": "Be brief."}]
    chat = server.client.chat.completions.create(
        model="any", messages=system + QUESTION, max_tokens=24, **ENDLESS
    )
    said = [chat.choices[0].message.reasoning_content, chat.choices[0].message.content]
    response = respond(
        QUESTION[0]["content"], instructions="Be brief.", max_output_tokens=24, **ENDLESS
    )
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert list(map(said_in, response.output)) == said and all(said)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    answer = message(system="Be brief.", max_tokens=24, **ENDLESS, thinking=THINKS)
    assert [answer.content[0].thinking, answer.content[1].text] == said
    assert answer.stop_reason == "max_tokens"
    counts = chat.usage.prompt_tokens, 24
    assert (
        (response.usage.input_tokens, response.usage.output_tokens) == counts == essence(answer)[3]
    )
    assert (
        response.usage.input_tokens_details.cached_tokens
        == answer.usage.cache_read_input_tokens
        > 9
    )
    assert response.usage.output_tokens_details.reasoning_tokens > 6
    assert [item.type for item in respond(reasoning={"effort": "none"}).output] == ["message"]
    assert [block.type for block in message(thinking=OFF).content] == ["text"]


def test_a_tool_loop_of_three_turns_is_the_same_in_all_three_apis(server, claude, respond, message):
    chat, items, turns, before = list(QUESTION), list(QUESTION), list(QUESTION), 0
    for number in range(3):
        must, result = number < 2, f"It rains {number} mm."
        choice = {"tool_choice": "required" if must else "auto", "parallel_tool_calls": False}
        completion = server.client.chat.completions.create(
            model="any",
            messages=chat,
            tools=[{"type": "function", "function": RAIN}],
            max_tokens=90,
            **choice,
        )
        response = respond(items, tools=[FUNCTION], max_output_tokens=90, **choice)
        asked = {
            "tools": [TOOL],
            "tool_choice": {"type": "any" if must else "auto", "disable_parallel_tool_use": True},
        }
        answer = message(turns, max_tokens=90, **asked)
        counts = completion.usage.prompt_tokens, completion.usage.completion_tokens
        assert (
            (response.usage.input_tokens, response.usage.output_tokens)
            == counts
            == essence(answer)[3]
        )
        assert (
            claude.messages.count_tokens(model="any", messages=turns, **asked).input_tokens
            == counts[0]
        )
        assert (
            server.client.responses.input_tokens.count(input=items, tools=[FUNCTION]).input_tokens
            == counts[0]
        )
        assert completion.usage.prompt_tokens_details.cached_tokens >= before - 2
        said, before = completion.choices[0].message, counts[0]
        assert said.reasoning_content == said_in(response.output[0]) == answer.content[0].thinking
        if must:
            (call,), item, use = said.tool_calls, response.output[-1], answer.content[-1]
            assert json.loads(call.function.arguments) == json.loads(item.arguments) == use.input
            assert (item.name, use.name, answer.stop_reason) == ("rain", "rain", "tool_use")
            chat += [said, {"role": "tool", "tool_call_id": call.id, "content": result}]
            items += [
                *response.output,
                {"type": "function_call_output", "call_id": item.call_id, "output": result},
            ]
            returned = {"type": "tool_result", "tool_use_id": use.id, "content": result}
            turns += [{"role": "assistant", "content": answer.content}, *user([returned])]


def test_a_schema_after_reasoning(respond, message):
    response = respond(text={"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}})
    config = {"format": {"type": "json_schema", "schema": SCHEMA}}
    answer = message(output_config=config)
    assert json.loads(response.output_text) == json.loads(answer.content[1].text)
    assert (response.status, answer.stop_reason) == ("completed", "end_turn")
    assert "cut short by max_tokens" in message(output_config=config, max_tokens=3).invalid
    cut = respond(text={"format": {"type": "json_object"}}, max_output_tokens=3)
    assert "cut short by max_output_tokens" in cut.invalid


def test_namespaced_custom_and_hosted_tools(server, respond, message):
    patch = {"type": "custom", "name": "patch", "format": {"type": "text"}}
    tools = [
        {"type": "namespace", "name": "sky", "description": "Weather.", "tools": [FUNCTION]},
        patch,
        {"type": "web_search"},
    ]
    named = {"type": "function", "name": "rain", "namespace": "sky"}
    first = respond(tools=tools, tool_choice=named, max_output_tokens=90)
    call = first.output[-1]
    assert (call.name, call.namespace, first.ignored_fields) == (
        "rain",
        "sky",
        ["tools: web_search"],
    )
    image = {"type": "input_image", "image_url": "data:,"}
    items = [
        *QUESTION,
        *first.output,
        {"type": "function_call_output", "call_id": call.call_id, "output": [image]},
    ]
    second = respond(items, tools=tools, tool_choice={"type": "custom", "name": "patch"})
    custom = second.output[-1]
    assert (custom.type, custom.name, bool(custom.input)) == ("custom_tool_call", "patch", True)
    items += [
        *second.output,
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Done."},
    ]
    assert (
        respond(items, tools=tools, max_output_tokens=2).usage.input_tokens
        > second.usage.input_tokens
    )
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    assert message(tools=[hosted], max_tokens=2).ignored_fields == ["tools: web_search_20250305"]
    assert "".join(server.lines).count("hosted tool web_search is left out") == 1


def test_a_custom_tools_input_is_unescaped_however_it_is_cut():
    text = 'a "b"\\n\n😀 é \ud83d.'
    for arguments in (json.dumps({"input": text}), json.dumps({"input": text}, ensure_ascii=False)):
        reader = _CustomInput()
        assert "".join(map(reader.push, arguments)) == reader.text == text


def test_reasoning_comes_back_in_opaque_fields(respond, message):
    asked = {
        "tools": [FUNCTION],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "max_output_tokens": 90,
    }
    thought, call = respond(include=["reasoning.encrypted_content"], **asked).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Yes."}
    opaque = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    counts = [
        respond([*QUESTION, *given, call, result], **asked).usage.input_tokens
        for given in ([thought], [opaque], [])
    ]
    assert counts[0] == counts[1] > counts[2]
    asked = {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "rain"}, "max_tokens": 90}
    hidden, use = message(thinking=THINKS | {"display": "omitted"}, **asked).content
    returned = user([{"type": "tool_result", "tool_use_id": use.id, "content": "Yes."}])
    assert hidden.thinking == ""
    assert (
        essence(
            message(
                [*QUESTION, {"role": "assistant", "content": [hidden, use]}, *returned], **asked
            )
        )[3][0]
        == counts[0]
    )


def test_stop_sequences_a_prefill_and_a_stamped_system_block(message):
    whole = message(thinking=OFF, **ENDLESS).content[0].text
    stopped = message(thinking=OFF, stop_sequences=[stop := whole[12:16]], **ENDLESS)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        whole.split(stop)[0],
        "stop_sequence",
        stop,
    )
    days = [
        *user("List the days of the week."),
        {"role": "assistant", "content": "Monday, Tuesday,"},
    ]
    assert message(days).content[0].text.startswith(" Wednesday")
    for stamp in ("a5145", "0b7c2"):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={stamp};"}
        ]
        system += [
            {"type": "text", "text": "Be kind. " * 30, "cache_control": {"type": "ephemeral"}}
        ]
        usage = message(system=system, max_tokens=1, thinking=OFF, **ENDLESS).usage
    assert usage.input_tokens == 1


def test_what_codex_sends_is_taken(server):
    developer = {
        "type": "message",
        "role": "developer",
        "content": [{"type": "input_text", "text": "Be safe."}],
    }
    body = {
        "input": [developer, developer, *QUESTION, *QUESTION],
        "instructions": "Code.",
        "max_output_tokens": 1,
    }
    body |= {
        "store": False,
        "include": [],
        "reasoning": {"summary": "auto"},
        "prompt_cache_key": "a",
        "client_metadata": {"a": "b"},
    }
    answer = server.http.post("/responses", json=body).json()
    assert answer["ignored_fields"] == ["prompt_cache_key", "client_metadata", "reasoning.summary"]


@pytest.mark.parametrize("streams", [False, True])
def test_each_refusal_has_its_apis_form(server, claude, streams):
    image = {"type": "image", "source": {"type": "url", "url": "http://localhost/a.png"}}
    for fields, param in (
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input"),
        ({"input": user([{"type": "input_image", "image_url": "data:,"}])}, "input"),
        *[({"input": "one more " * 3000}, "input")] * (not streams),  # A stream has an event.
        ({"text": {"format": {"type": "yaml"}}}, "text.format"),
        ({"tool_choice": "required"}, "tool_choice"),
    ):
        with pytest.raises(openai.BadRequestError) as refused:
            server.client.responses.create(
                **{"model": "any", "input": "Hi"} | fields, stream=streams
            )
        assert refused.value.param == param
    for fields, words in (
        ({"messages": user([image])}, "messages: has a part of the type image"),
        ({"messages": user("one more " * 3000)}, "prompt is too long"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "sun"}}, "tool_choice"),
    ):
        with pytest.raises(anthropic.BadRequestError) as refused:
            claude.messages.create(
                **{"model": "any", "messages": QUESTION, "max_tokens": 1} | fields, stream=streams
            )
        error = anthropic.types.ErrorResponse.model_validate(refused.value.body).error
        assert error.type == "invalid_request_error" and words in error.message
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        claude.with_options(api_key="wrong").messages.create(
            model="a", messages=QUESTION, max_tokens=1
        )
    assert (
        claude.messages.count_tokens(model="any", messages=user("one more " * 3000)).input_tokens
        > 6000
    )
    assert [model.max_input_tokens for model in claude.models.list()] == [2048]


def test_reasoning_format_none_leaves_the_reasoning_in_the_content(server):
    def said(**fields):
        body = {"messages": QUESTION, "max_tokens": 20, "ignore_eos": True, **fields}
        return server.http.post(CHAT, json=body).json()["choices"][0]["message"]

    apart, raw = said(), said(reasoning_format="none")
    assert "reasoning_content" not in raw and "</think>" in raw["content"]
    assert apart["reasoning_content"] in raw["content"] and apart["content"] in raw["content"]
