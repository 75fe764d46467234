"""What a chat template supports, found by rendering test messages, and messages adapted to it."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from cache_formats.support.errors import InputError
from lookup_cli.chat.messages import Message
from lookup_cli.chat.parsing.calls import Call, CallReader
from lookup_cli.chat.parsing.syntaxes import SYNTAXES, Syntax, Thinking
from lookup_cli.chat.templates import polyfills
from lookup_cli.chat.templates.polyfills import CallStyle
from lookup_cli.chat.tools import Tool, as_tool

Render = Callable[[Sequence[Message], Sequence[Tool] | None, Mapping[str, object]], str]

_QUESTION = {"role": "user", "content": "asked_text"}
_ANSWER = {
    "role": "assistant",
    "content": "said_text",
    "reasoning_content": "thought_text",
    "thinking": "thought_text",
}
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
    def shows_names(self) -> bool:
        return "speakers_name" in self._try_render([{**_QUESTION, "name": "speakers_name"}], None)

    @cached_property
    def syntax(self) -> Syntax | None:
        """The first known syntax that parses a tool call as the template renders it, or None."""
        if not self._call_style:
            return None
        shown = self._try_render(self.adapted(_exchange("given_value")), [_TOOL])
        for syntax in SYNTAXES:
            for found in re.finditer(re.escape(syntax.triggers(["called_name"])[0]), shown):
                reader = CallReader(syntax, [], lambda _name, _key: ())
                reader.push(shown[found.start() :], is_last=True)
                if reader.calls[: reader.num_closed] == [
                    Call("called_name", {"key": "given_value"})
                ]:
                    return syntax
        return None

    @cached_property
    def thinking(self) -> Thinking | None:
        """The marks of reasoning, with the white space that the template puts around them."""
        if not self._thinking or self._thinking.lead:
            return self._thinking
        start, end = map(re.escape, self._thinking[:2])
        shown = self._try_render([_QUESTION, _ANSWER], None, True) + self._try_render(
            [_QUESTION], None, reasons=False
        )
        if found := re.search(rf"{start}(\s*)thought_text(\s*){end}(\s*)said_text", shown):
            return self._thinking._replace(spacing=(found[1], found[2], found[3]))
        if found := re.search(rf"(?:{start}(\s?)\s*?(\s?))?{end}(\s*)$", shown):
            return self._thinking._replace(spacing=(found[1] or "", found[2] or "", found[3]))
        return self._thinking

    @cached_property
    def reasons_by_default(self) -> bool:
        """Whether the prompt is the same unasked as when reasoning is asked for."""
        unasked, asked = (self._try_render([_QUESTION], None, reasons) for reasons in (None, True))
        return bool(self._thinking and unasked == asked)

    @cached_property
    def closes_reasoning(self) -> bool:
        """Whether the template turns reasoning off by writing an empty one."""
        shown = self._try_render([_QUESTION], None, reasons=False).rstrip()
        return bool(self._thinking and shown.endswith(self._thinking.end))

    @cached_property
    def prints_content_alone(self) -> bool:
        """Whether the template neither shows reasoning, nor takes it out of an earlier answer."""
        if not self._thinking or self._thinking.lead or self._takes_reasoning_as_a_part:
            return False
        apart = _exchange("given_value", reasoning_content="thought_text", thinking="thought_text")
        chats = [
            [_QUESTION, _ANSWER],
            *([polyfills.with_calls(apart, s)] if (s := self._call_style) else []),
        ]
        inline = {
            "role": "assistant",
            "content": self._thinking.around("thought_text") + "said_text",
        }
        is_shown = any("thought_text" in self._try_render(chat, None, True) for chat in chats)
        return not is_shown and "thought_text" in self._try_render(
            [_QUESTION, inline, _QUESTION], None
        )

    def as_json(self) -> dict[str, bool]:
        """Under llama-server's names. What a polyfill makes up for counts as supported."""
        always = (
            "string_content",
            "typed_content",
            "tools",
            "tool_calls",
            "parallel_tool_calls",
            "system_role",
        )
        return {f"supports_{name}": True for name in always} | {
            "supports_preserve_reasoning": bool(self._thinking),
            "supports_object_arguments": bool(self._call_style and self._call_style.as_objects),
        }

    def adapted(self, messages: Sequence[Message], *, reasons: bool = True) -> list[Message]:
        """Return the messages with a polyfill applied for each feature that the template lacks."""
        messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]
        if any(m["role"] == "system" for m in messages[1:]) and not self._system_places[1]:
            messages = polyfills.with_notes_attached(messages)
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
        if any("reasoning_content" in m for m in messages) and (
            reasons or not self.prints_content_alone
        ):
            messages = list(map(self._with_reasoning, messages))
        if self._needs_reasoning:
            blank = {"reasoning_content": ""}
            messages = [blank | m if m["role"] == "assistant" else m for m in messages]
        if (
            len(messages) > 1
            and messages[1]["role"] == "system"
            and not self._supports_system(is_first=False)
        ):
            messages = polyfills.with_one_opening(messages)
        places = [place for place, message in enumerate(messages) if message["role"] == "system"]
        if places and not self._supports_system(is_first=places == [0]):
            keeps_first = places[0] == 0 and self._supports_system(is_first=True)
            return messages[:keeps_first] + polyfills.without_system(messages[keeps_first:])
        return messages

    def _with_reasoning(self, message: Message) -> Message:
        reasoning = message.get("reasoning_content")
        if reasoning is not None and self.thinking and self.prints_content_alone:
            return polyfills.with_reasoning_inline(message, self.thinking)
        if not reasoning:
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
        """Whether a first system message is shown, and whether a later one stays in place."""
        system = {"role": "system", "content": "system_text"}
        answer = {"role": "assistant", "content": "said_text"}
        first = self._try_render([system, _QUESTION], None)
        later = self._try_render([_QUESTION, answer, system, _QUESTION], None)
        is_in_place = re.search("(?s)said_text.*system_text.*asked_text", later)
        return ["system_text" in first, bool(is_in_place)]

    def _try_render(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None, reasons: bool | None = None
    ) -> str:
        """Return the rendered text, or "" if the template fails on these messages."""
        try:
            return self._render(messages, tools, reasoning_options(reasons))
        except InputError:
            return ""


def reasoning_options(reasons: bool | None) -> dict[str, object]:
    """Return the variables by which templates are asked for reasoning. None leaves it to them."""
    return {} if reasons is None else dict.fromkeys(("enable_thinking", "thinking"), reasons)


def preserving_options(preserves: object) -> dict[str, object]:
    """Return the templates' own variables for llama-server's `preserve_reasoning`."""
    if not isinstance(preserves, bool):
        return {}
    dropping = ("clear_thinking", "truncate_history_thinking", "drop_thinking")
    return {"preserve_thinking": preserves, **dict.fromkeys(dropping, not preserves)}


def complete_tools(tools: Sequence[Tool]) -> list[Tool]:
    """Return the tools alike from every API, with the fields that some templates need."""
    defaults = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}
    return [
        as_tool({key: tool["function"].get(key) or value for key, value in defaults.items()})
        for tool in tools
    ]
