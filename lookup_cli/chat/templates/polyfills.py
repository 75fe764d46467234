"""Polyfills: rewriting messages for a template that would refuse them or drop some text.

Clients send two questions in a row, a greeting before the first, empty answers, and results of
calls that are gone. Each rewrite here keeps all of their text.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from lookup_cli.chat.messages import Message, call_text, parsed
from lookup_cli.chat.parsing.splitting import Form
from lookup_cli.chat.parsing.syntaxes import Thinking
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


Rewrite = Callable[[Sequence[Message]], list[Message]]

MARKER = re.compile(r"text\d+marker")
_SYSTEMS = ("system", "developer")


def is_plain(messages: Sequence[Message]) -> bool:
    """Whether this is at most one system message, and then questions and answers in turn."""
    turns = messages[1:] if messages and messages[0]["role"] in _SYSTEMS else messages
    return len(turns) % 2 == 1 and all(
        message["role"] == role and message["content"] and "tool_calls" not in message
        for message, role in zip(turns, itertools.cycle(("user", "assistant")))
    )


def with_markers(messages: Sequence[Message]) -> tuple[list[Message], list[str]]:
    """Return the history with a short marker for each text, which shows what a template drops."""
    markers: list[str] = []

    def marker() -> str:
        markers.append(f"text{len(markers)}marker")
        return markers[-1]

    def marked(message: Message) -> Message:
        own = {**message, "content": marker() if message["content"].strip() else message["content"]}
        own |= {"reasoning_content": "thought"} if message.get("reasoning_content") else {}
        calls = [
            {**call, "function": {**call["function"], "arguments": json.dumps({"key": marker()})}}
            for call in message.get("tool_calls", ())
        ]
        return own | ({"tool_calls": calls} if calls else {})

    return list(map(marked, messages)), markers


def merged(messages: Sequence[Message]) -> list[Message]:
    """Join neighbours of one role. Empty answers go, and a question is put before a greeting."""
    kept = (m for m in _answered(messages) if m["role"] != "assistant" or not _is_empty(m))
    joined: list[Message] = []
    for role, same in itertools.groupby(
        kept, lambda m: "system" if m["role"] in _SYSTEMS else m["role"]
    ):
        if role == "tool":
            joined += same
            continue
        members = list(same)
        calls = [call for member in members for call in member.get("tool_calls", ())]
        content = "\n\n".join(filter(None, (member["content"] for member in members)))
        joined.append({**members[-1], "role": role, "content": content})
        joined[-1] |= {"tool_calls": calls} if calls else {}
    first = int(bool(joined) and joined[0]["role"] == "system")
    if len(joined) == first or joined[first]["role"] != "user":
        joined.insert(first, {"role": "user", "content": ""})
    return [{**m, "content": m["content"] or " "} if m["role"] == "user" else m for m in joined]


def with_remarks_apart(messages: Sequence[Message]) -> list[Message]:
    """Give what was said before a call a message of its own."""
    rewritten: list[Message] = []
    for message in merged(_with_one_system(messages)):
        if "tool_calls" in message and message["content"]:
            rewritten.append({"role": "assistant", "content": message["content"]})
            message = {**message, "content": ""}
        rewritten.append(message)
    return rewritten


def with_remarks_in_results(messages: Sequence[Message]) -> list[Message]:
    """Put what was said before a call in front of its result, if a template has no other place."""
    rewritten = merged(_with_one_system(messages))
    for place, (message, following) in enumerate(itertools.pairwise(rewritten.copy())):
        if "tool_calls" in message and message["content"] and following["role"] == "tool":
            said = f"(Before the call: {message['content']})\n{following['content']}"
            rewritten[place : place + 2] = (
                {**message, "content": ""},
                {**following, "content": said},
            )
    return rewritten


def as_questions_and_answers(messages: Sequence[Message]) -> list[Message]:
    return merged(with_calls_as_text(merged(_with_one_system(messages)), keeps_role=False))


def without_any_system(messages: Sequence[Message]) -> list[Message]:
    return merged(without_system(as_questions_and_answers(messages)))


# From the least change to the most. The first that a template renders whole is used.
REWRITES: tuple[Rewrite, ...] = (
    list,
    merged,
    with_remarks_apart,
    with_remarks_in_results,
    as_questions_and_answers,
    without_any_system,
)


def _is_empty(message: Message) -> bool:
    return not (message["content"].strip() or "tool_calls" in message)


def _with_one_system(messages: Sequence[Message]) -> list[Message]:
    """Turn the system messages that come after the first turn into questions."""
    opening = list(itertools.takewhile(lambda message: message["role"] in _SYSTEMS, messages))
    rest = messages[len(opening) :]
    return [*opening, *({**m, "role": "user"} if m["role"] in _SYSTEMS else m for m in rest)]


def _answered(messages: Sequence[Message]) -> Iterator[Message]:
    """A result that answers no call, and a message of an unknown role, become questions."""
    waiting: set[str] = set()
    for message in messages:
        role = message["role"]
        if role == "tool" and (call_id := str(message.get("tool_call_id"))) in waiting:
            waiting.remove(call_id)
            yield message
        elif role in (*_SYSTEMS, "user", "assistant"):
            waiting = {call["id"] for call in message.get("tool_calls", ())}
            yield message
        else:
            waiting = set()
            heading = "A tool has returned:\n" * (role == "tool")
            yield {"role": "user", "content": heading + message["content"]}
