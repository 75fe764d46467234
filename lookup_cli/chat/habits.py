"""What a chat template can show, found by trying it, and messages put the way that it wants."""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from lookup_base.errors import InputError
from lookup_cli.chat.messages import Message, call_text, parsed
from lookup_cli.chat.tools import CALL_END, CALL_START, Tool, as_tool

Render = Callable[[Sequence[Message], Sequence[Tool] | None], str]

_QUESTION = {"role": "user", "content": "?"}
_TOOL = as_tool(
    {"name": "offered_name", "description": "", "parameters": {"type": "object", "properties": {}}}
)
_CALL = {"name": "called_name", "arguments": '{"key": "given_value"}'}
_EXCHANGE: list[Message] = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [{"id": "call_1", **as_tool(_CALL)}]},
    {"role": "tool", "content": "returned_value", "tool_call_id": "call_1"},
]


class _Calls(NamedTuple):
    as_objects: bool  # The arguments, which are otherwise JSON text.
    short_ids: bool  # Mistral's must be nine letters and digits.


class Habits:
    def __init__(self, render: Render) -> None:
        self._render = render

    @cached_property
    def shows_tools(self) -> bool:
        return "offered_name" in self._trial([_QUESTION], [_TOOL])

    def adapted(self, messages: Sequence[Message]) -> list[Message]:
        messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]
        if not any("tool_calls" in m or m["role"] == "tool" for m in messages):
            return messages
        if self._calls:
            return _with_calls(messages, self._calls)
        return _as_text(messages, keeps_role=self._shows_any_role)

    @cached_property
    def _calls(self) -> _Calls | None:
        for way in itertools.starmap(_Calls, itertools.product((True, False), (False, True))):
            shown = self._trial(_with_calls(_EXCHANGE, way), [_TOOL])
            if "given_value" in shown and "returned_value" in shown:
                return way
        return None

    @cached_property
    def _shows_any_role(self) -> bool:
        return "returned_value" in self._trial(_as_text(_EXCHANGE, keeps_role=True), None)

    def _trial(self, messages: Sequence[Message], tools: Sequence[Tool] | None) -> str:
        try:
            return self._render(messages, tools)
        except InputError:
            return ""


def complete_tools(tools: Sequence[Tool]) -> list[Tool]:
    """Some templates fail on a tool that lacks a description or parameters."""
    usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return [
        as_tool(function | {key: value for key, value in usual.items() if not function.get(key)})
        for function in (tool["function"] for tool in tools)
    ]


def _with_calls(messages: Sequence[Message], way: _Calls) -> list[Message]:
    def id_of(given: object) -> str:
        text = str(given)
        fits = not way.short_ids or (len(text) == 9 and text.isalnum())
        return text if fits else hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]

    names, adapted = {}, []
    for message in map(dict, messages):
        calls = []
        for call in message.get("tool_calls", ()):
            function = dict(call["function"])
            names[call["id"]] = function["name"]
            if way.as_objects:
                function["arguments"] = parsed(function["arguments"])
            calls.append({"id": id_of(call["id"]), **as_tool(function)})
        if calls:
            message["tool_calls"] = calls
        if message["role"] == "tool":
            if name := names.get(given := str(message.get("tool_call_id"))):
                message.setdefault("name", name)
            message["tool_call_id"] = id_of(given)
        adapted.append(message)
    return adapted


def _as_text(messages: Sequence[Message], *, keeps_role: bool) -> list[Message]:
    """For a template that would drop calls, or refuse a tool's message."""
    adapted: list[Message] = []
    for message in messages:
        calls = (f"{CALL_START}\n{call_text(c)}\n{CALL_END}" for c in message.get("tool_calls", ()))
        role, text = message["role"], "\n".join(filter(None, [message["content"], *calls]))
        if role == "tool" and not keeps_role:
            role, text = "user", f"<tool_response>\n{text}\n</tool_response>"
        if not keeps_role and adapted and adapted[-1]["role"] == role == "user":
            text = f"{adapted.pop()['content']}\n{text}"
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        adapted.append(rest | {"role": role, "content": text})
    return adapted
