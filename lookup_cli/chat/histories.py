"""Histories that templates refuse or render only in part, made ever plainer.

Clients send two questions in a row, a greeting before the first, empty answers, and results of
calls that are gone. Each rewrite here keeps all of their text.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence

from lookup_cli.chat import polyfills
from lookup_cli.chat.messages import Message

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
    return merged(
        polyfills.with_calls_as_text(merged(_with_one_system(messages)), keeps_role=False)
    )


def without_any_system(messages: Sequence[Message]) -> list[Message]:
    return merged(polyfills.without_system(as_questions_and_answers(messages)))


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
