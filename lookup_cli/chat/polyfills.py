"""Polyfills: rewriting messages for a template that would refuse them or drop some text."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from lookup_cli.chat.messages import Message, call_text, parsed
from lookup_cli.chat.splitting import Form
from lookup_cli.chat.thinking import Thinking
from lookup_cli.chat.tools import as_tool


class CallStyle(NamedTuple):
    as_objects: bool  # Whether arguments are objects, rather than JSON text.
    short_ids: bool  # Whether ids must be nine letters and digits, as for Mistral.
    no_content: str | None  # The `content` of a message that has only tool calls.
    one_by_one: bool  # Whether a message can have only one call.


def with_calls(messages: Sequence[Message], style: CallStyle) -> list[Message]:
    def id_of(given: object) -> str:
        text = str(given)
        fits = not style.short_ids or (len(text) == 9 and text.isalnum())
        return text if fits else hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]

    names, adapted = {}, []
    for message in map(dict, _one_by_one(messages) if style.one_by_one else messages):
        calls = []
        for call in message.get("tool_calls", ()):
            function = dict(call["function"])
            names[call["id"]] = function["name"]
            if style.as_objects:
                given = function["arguments"]
                is_sound = isinstance(arguments := parsed(given), dict)
                # A client sends a call back even if the model broke it off.
                function["arguments"] = arguments if is_sound else {"arguments": given}
            calls.append({"id": id_of(call["id"]), **as_tool(function)})
        if calls:
            message |= {"tool_calls": calls, "content": message["content"] or style.no_content}
        if message["role"] == "tool":
            if name := names.get(call_id := str(message.get("tool_call_id"))):
                message.setdefault("name", name)
            message["tool_call_id"] = id_of(call_id)
        adapted.append(message)
    return adapted


def _one_by_one(messages: Sequence[Message]) -> Iterator[Message]:
    """Yield the messages with each tool call in a message of its own, followed by its result."""
    waiting = list(messages[::-1])
    while waiting:
        message, results = waiting.pop(), []
        while "tool_calls" in message and waiting and waiting[-1]["role"] == "tool":
            results.append(waiting.pop())
        for call in message.get("tool_calls", ()):
            yield {**message, "tool_calls": [call]}
            message = {"role": "assistant", "content": "", "tool_calls": []}
            yield from (result for result in results if result.get("tool_call_id") == call["id"])
            results = [result for result in results if result.get("tool_call_id") != call["id"]]
        yield from results if "tool_calls" in message else [message]


def with_turns_ended(messages: Sequence[Message]) -> list[Message]:
    """Insert a blank answer where a user or system message follows a tool call or its result.

    Mistral's templates refuse the messages otherwise.
    """
    adapted: list[Message] = []
    for message in messages:
        is_open = adapted and ("tool_calls" in adapted[-1] or adapted[-1]["role"] == "tool")
        if is_open and message["role"] in ("user", "system"):
            adapted.append({"role": "assistant", "content": " "})
        adapted.append(message)
    return adapted


def with_calls_as_text(messages: Sequence[Message], *, keeps_role: bool) -> list[Message]:
    adapted: list[Message] = []
    for message in messages:
        calls = (
            f"<tool_call>\n{call_text(c)}\n</tool_call>" for c in message.get("tool_calls", ())
        )
        role, text = message["role"], "\n".join(filter(None, [message["content"], *calls]))
        if role == "tool" and not keeps_role:
            role, text = "user", f"<tool_response>\n{text}\n</tool_response>"
        if not keeps_role and adapted and adapted[-1]["role"] == role == "user":
            text = f"{adapted.pop()['content']}\n{text}"
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        adapted.append(rest | {"role": role, "content": text})
    return adapted


def with_reasoning_apart(message: Message, thinking: Thinking) -> Message:
    """Move reasoning from `content` to `reasoning_content`.

    A client or a saved chat may send an answer back as unparsed text.
    """
    text = message["content"]
    marks = (thinking.end, *thinking.framing)
    if message["role"] != "assistant" or "reasoning_content" in message:
        return message
    if not (text.lstrip().startswith(thinking.start) or any(mark in text for mark in marks)):
        return message
    is_open = not thinking.lead and thinking.end in text and thinking.start not in text
    parts = Form(thinking, is_open).split(text)
    return {**message, "content": parts.content, "reasoning_content": parts.reasoning}


def with_reasoning_inline(message: Message, thinking: Thinking) -> Message:
    """Put reasoning back before the content, for a template that prints `content` alone."""
    content = thinking.around(message["reasoning_content"]) + (message["content"] or "")
    return {**message, "content": content}


def with_reasoning_as_a_part(message: Message) -> Message:
    thought = {"type": "thinking", "thinking": message["reasoning_content"]}
    return {**message, "content": [thought, {"type": "text", "text": message["content"] or ""}]}


def with_one_opening(messages: Sequence[Message]) -> list[Message]:
    """Join the system messages that a chat opens with."""
    count = next(
        (n for n, message in enumerate(messages) if message["role"] != "system"), len(messages)
    )
    content = "\n\n".join(message["content"] for message in messages[:count])
    return [{**messages[0], "content": content}, *messages[count:]] if count else list(messages)


def with_defaults_as_text(value: Any) -> Any:
    """Spell each `default` in tools' schemas. gpt-oss's template can only add up strings."""
    if isinstance(value, list | tuple):
        return list(map(with_defaults_as_text, value))
    if not isinstance(value, Mapping):
        return value
    return {
        key: json.dumps(item)
        if key == "default" and not isinstance(item, str | Mapping)
        else with_defaults_as_text(item)
        for key, item in value.items()
    }


def with_notes_attached(messages: Sequence[Message]) -> list[Message]:
    """Add each later system message to the question or the result before it.

    So it stays where it was sent, and begins no new turn, at which templates drop old reasoning.
    """
    groups: list[list[Message]] = []
    for message in messages:
        if message["role"] == "system" and groups and groups[-1][0]["role"] in ("user", "tool"):
            groups[-1].append(message)
        else:
            groups.append([message])
    return [{**it[0], "content": "\n\n".join(m["content"] for m in it)} for it in groups]


def without_system(messages: Sequence[Message]) -> list[Message]:
    """Return the messages with each system message's text put before the next user message's."""
    adapted, waiting = [], []
    for message in messages:
        if message["role"] == "system":
            waiting.append(message["content"])
        elif message["role"] == "user" and waiting:
            adapted.append({**message, "content": "\n\n".join([*waiting, message["content"]])})
            waiting = []
        else:
            adapted.append(message)
    if waiting and adapted and adapted[-1]["role"] == "user":
        waiting.insert(0, adapted.pop()["content"])
    return adapted + [{"role": "user", "content": "\n\n".join(waiting)}] * bool(waiting)
