"""What a chat template supports, found by rendering test messages, and messages adapted to it."""

import itertools
import re
from collections.abc import Callable, Sequence
from functools import cached_property

from lookup_base.errors import InputError
from lookup_cli.chat import polyfills
from lookup_cli.chat.calls import Call, read_calls
from lookup_cli.chat.messages import Message
from lookup_cli.chat.polyfills import CallStyle
from lookup_cli.chat.syntaxes import SYNTAXES, Syntax
from lookup_cli.chat.thinking import Thinking
from lookup_cli.chat.tools import Tool, as_tool

Render = Callable[[Sequence[Message], Sequence[Tool] | None], str]

_QUESTION = {"role": "user", "content": "asked_text"}
_KEY = {"key": {"type": "string", "description": ""}}
_TOOL = as_tool(
    {
        "name": "offered_name",
        "description": "",
        "parameters": {"type": "object", "properties": _KEY},
    }
)


def _exchange(*values: str, **said: str) -> list[Message]:
    calls = [Call("called_name", {"key": value}).as_json(n) for n, value in enumerate(values)]
    results = (
        {"role": "tool", "content": "returned_value", "tool_call_id": call["id"]} for call in calls
    )
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls, **said}, *results]


class TemplateCapabilities:
    def __init__(self, render: Render, thinking: Thinking | None) -> None:
        self._render, self._thinking = render, thinking

    @cached_property
    def supports_tools(self) -> bool:
        return "offered_name" in self._try_render([_QUESTION], [_TOOL])

    @cached_property
    def syntax(self) -> Syntax | None:
        """The first known syntax that parses a tool call as the template renders it, or None."""
        if not self._call_style:
            return None
        shown = self._try_render(self.adapted(_exchange("given_value")), [_TOOL])
        for syntax in SYNTAXES:
            for found in re.finditer(re.escape(syntax.triggers(["called_name"])[0]), shown):
                run = read_calls(syntax, shown, found.start(), lambda _name, _key: ())
                if run.is_closed and run.calls == [Call("called_name", {"key": "given_value"})]:
                    return syntax
        return None

    def adapted(self, messages: Sequence[Message]) -> list[Message]:
        """Return the messages with a polyfill applied for each feature that the template lacks."""
        messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]
        if self._thinking:
            messages = [polyfills.with_reasoning_apart(m, self._thinking) for m in messages]
        if any("tool_calls" in m or m["role"] == "tool" for m in messages):
            if self._call_style:
                messages = polyfills.with_calls(messages, self._call_style)
                if self._needs_turns_ended:
                    messages = polyfills.with_turns_ended(messages)
            else:
                messages = polyfills.with_calls_as_text(
                    messages, keeps_role=self._supports_any_role
                )
        if any("reasoning_content" in message for message in messages):
            messages = list(map(self._with_reasoning, messages))
        if self._needs_reasoning:
            blank = {"reasoning_content": ""}
            messages = [blank | m if m["role"] == "assistant" else m for m in messages]
        places = [place for place, message in enumerate(messages) if message["role"] == "system"]
        if places and not self._supports_system(is_first=places == [0]):
            keeps_first = places[0] == 0 and self._supports_system(is_first=True)
            return messages[:keeps_first] + polyfills.without_system(messages[keeps_first:])
        return messages

    def _with_reasoning(self, message: Message) -> Message:
        if not (reasoning := message.get("reasoning_content")):
            return message
        if self._takes_reasoning_as_a_part:
            return polyfills.with_reasoning_as_a_part(message)
        # gpt-oss's template has one place for what was said before a call.
        if "tool_calls" in message and message["content"] and not self._takes_both_before_a_call:
            return {**message, "content": "", "thinking": f"{reasoning}\n\n{message['content']}"}
        return {**message, "thinking": reasoning}

    @cached_property
    def _call_style(self) -> CallStyle | None:
        for choices in itertools.product((True, False), (False, True), ("", None)):
            style = CallStyle(*choices, one_by_one=False)
            shown = self._try_render(polyfills.with_calls(_exchange("given_value"), style), [_TOOL])
            if "given_value" in shown and "returned_value" in shown:
                both = polyfills.with_calls(_exchange("given_value", "second_value"), style)
                return style._replace(
                    one_by_one="second_value" not in self._try_render(both, [_TOOL])
                )
        return None

    @cached_property
    def _needs_reasoning(self) -> bool:
        return not self._try_render(
            [_QUESTION, {"role": "assistant", "content": "a"}, _QUESTION], None
        )

    @cached_property
    def _needs_turns_ended(self) -> bool:
        assert self._call_style
        messages = polyfills.with_calls([*_exchange("given_value"), _QUESTION], self._call_style)
        return not self._try_render(messages, [_TOOL])

    @cached_property
    def _takes_both_before_a_call(self) -> bool:
        messages = _exchange("given_value", content="said_text", thinking="thought_text")
        style = self._call_style
        return not style or bool(self._try_render(polyfills.with_calls(messages, style), [_TOOL]))

    @cached_property
    def _takes_reasoning_as_a_part(self) -> bool:
        answer = {"role": "assistant", "content": "said_text", "reasoning_content": "thought_text"}
        shown = self._try_render([_QUESTION, polyfills.with_reasoning_as_a_part(answer)], None)
        is_ignored = "thought_text" not in self._try_render([_QUESTION, answer], None)
        return is_ignored and f"{self._thinking and self._thinking.start}thought_text" in shown

    @cached_property
    def _supports_any_role(self) -> bool:
        messages = polyfills.with_calls_as_text(_exchange("given_value"), keeps_role=True)
        return "returned_value" in self._try_render(messages, None)

    def _supports_system(self, *, is_first: bool) -> bool:
        return self._system_places[not is_first]

    @cached_property
    def _system_places(self) -> list[bool]:
        system, answer = {"role": "system", "content": "system_text"}, {"role": "assistant"}
        chats = [system, _QUESTION], [_QUESTION, answer | {"content": "a"}, system, _QUESTION]
        return ["system_text" in self._try_render(messages, None) for messages in chats]

    def _try_render(self, messages: Sequence[Message], tools: Sequence[Tool] | None) -> str:
        """Return the rendered text, or "" if the template fails on these messages."""
        try:
            return self._render(messages, tools)
        except InputError:
            return ""


def complete_tools(tools: Sequence[Tool]) -> list[Tool]:
    """Return the tools with a default description and parameters, which some templates need."""
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return [
        as_tool(function | {key: value for key, value in defaults.items() if not function.get(key)})
        for function in (tool["function"] for tool in tools)
    ]
