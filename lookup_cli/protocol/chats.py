"""A conversation and its tools, as any of the APIs gives them, mapped to the engine's request."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from cache_formats.support.errors import FieldError
from lookup_cli.base.limits import check_time, time_limit
from lookup_cli.chat.messages import Message
from lookup_cli.chat.templates.jinja import DATE_VARIABLE
from lookup_cli.chat.tools import declared_tools, flattened_tools, function_of, qualified_name
from lookup_cli.constraints.input_grammars import pattern_of
from lookup_cli.engine.request import Request
from lookup_cli.engine.request_fields import read_messages
from lookup_cli.engine.structured_outputs import StructuredOutputs
from lookup_cli.protocol.bodies import Body, Fields, checked_size
from lookup_cli.protocol.client_tools import ITEM_FIELDS, as_function
from lookup_cli.protocol.host import Host

_READ = (
    *("type", "name", "namespace", "description", "function", "format", "strict"),
    *("parameters", "input_schema", "inputSchema", "parametersJsonSchema"),
    *("execution", "environment"),
)


class Toolbox:
    def __init__(self, body: Fields, listed: list[dict[str, Any]]) -> None:
        self._body, self._size = body, 0
        self.functions: list[Any] = []
        self._removed: list[Any] = []
        # By the model's name for a tool: the client's declaration, and what its input must match.
        self.declared: dict[str, dict[str, Any]] = {}
        self.patterns: dict[str, str] = {}
        self.late: set[str] = set()  # The model reads of these within the conversation.
        self.add(listed)

    def add(self, listed: object, *, is_late: bool = False) -> str:
        """Return a text that shows the new tools. One with a known name replaces the old one."""
        if not isinstance(listed, list) or not all(isinstance(tool, dict) for tool in listed):
            raise FieldError("tools", "is not a list of objects")
        check_time()
        self._size = checked_size("tools", listed, self._size)
        own = [as_function(tool) or tool for tool in listed]
        functions, hosted = flattened_tools(own)
        declared = declared_tools(own)
        for tool, function in zip(listed, own, strict=True):
            declared |= {} if function is tool else {str(function["name"]): tool}
        for name, tool in declared.items():
            self.patterns.pop(name, None)
            if isinstance(form := tool.get("format"), Mapping) and form.get("type") != "text":
                self.patterns[name] = pattern_of(form, name)
        for tool in declared.values():
            self._body.ignore_keys("tools", tool, *_READ, "input_examples")
        for tool in (tool for tool in listed if "function" in tool):
            for level in (tool, tool["function"]):
                self._body.ignore_keys("tools", level, *_READ)
        self._body.ignore(*(f"tools: {kind}" for kind in hosted))
        names = set(map(_name_of, functions))
        self.late |= names - set(map(_name_of, self.functions)) if is_late else set()
        self.functions = [f for f in self.functions if _name_of(f) not in names] + functions
        self.declared |= declared
        shown = (json.dumps(function_of(function), ensure_ascii=False) for function in functions)
        return "\n".join(["You can now call these tools too:", *shown]) if functions else ""

    def switch(self, reference: object, *, is_on: bool) -> None:
        """Take away or give back a known tool, or all of a namespace."""
        if not isinstance(reference, Mapping):
            raise FieldError("tools", "has a reference that is no object")
        check_time()
        wanted = qualified_name({"name": reference.get("type"), **reference})

        def is_meant(function: Any) -> bool:
            return f"{_name_of(function)}.".startswith(f"{wanted}.")

        source, target = (self._removed, self.functions)[:: 1 if is_on else -1]
        is_hosted = str(reference.get("type")).startswith("mcp")
        if is_hosted or not any(map(is_meant, source + target)):
            self._body.ignore(f"tools: {reference.get('type')}")
            return
        active = set(map(_name_of, self.functions)) if is_on else set()
        target += [f for f in source if is_meant(f) and _name_of(f) not in active]
        source[:] = [function for function in source if not is_meant(function)]

    def remove_all(self) -> None:
        self._removed, self.functions = self._removed + self.functions, []

    def chosen(self, choice: Any) -> object:
        """Return a `tool_choice` with the model's names for the tools."""
        match choice:
            case {"type": "allowed_tools", "mode": mode, "tools": list(allowed)}:
                named = list(map(self.chosen, allowed))
                own = [tool for tool in named if not _is_hosted(tool)]
                self._body.ignore(*["tool_choice.tools"] * (len(own) < len(named)))
                return {"allowed_tools": {"mode": mode, "tools": own}}
            case {"type": "none"}:
                return "none"
            case {"type": "mcp"}:
                return {"type": "mcp"}
            case {"name": str()}:
                return {"name": qualified_name(choice)}
            case {"type": str(kind)} if kind in ITEM_FIELDS:
                return {"name": kind}
        return choice


def _name_of(function: object) -> str:
    return str((function_of(function) or {}).get("name"))


def _is_hosted(choice: object) -> bool:
    return isinstance(choice, dict) and not choice.keys() & {"name", "function"}


_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_OWN_KEYS = ("role", "content", "reasoning_content", "tool_calls", "tool_call_id")
# One client stamps each request's system prompt anew, which would leave no prefix to reuse.
_STAMP = re.compile(r"x-anthropic-billing-header:(?: ?[\w-]{1,64}=[^;\s]{0,256};?){0,32}\s*")


@dataclass
class Chat:
    tools: Toolbox
    entries: list[dict[str, Any]] = field(default_factory=list)  # For a `MessageReader`.
    # The engine's own fields, beside those that the body passes on as they are.
    fields: dict[str, Any] = field(default_factory=dict)
    effort: str | None = None

    def add_note(self, text: str) -> None:
        self.entries.append({"role": "system", "content": text})


class ConversationBody(Body):
    chat_template_kwargs: dict[str, Any] = {}
    think: bool | str | None = None  # Ollama's: a switch, or an effort.
    enable_thinking: bool | None = None

    def chat(self, host: Host) -> Chat:
        raise NotImplementedError

    def requests(self, host: Host) -> list[Request]:
        with time_limit("tools: reading them"):
            chat, forms = self.chat(host), host.model.forms
        fields = {**chat.fields, **self._reasoning(chat, host), "prompt": self._read(chat, forms)}
        if choice := fields.get("tool_choice"):
            fields["tool_choice"] = choice = chat.tools.chosen(choice)
        fields["tools"] = (
            chat.tools.functions if chat.tools.functions and choice != "none" else None
        )
        request = self.request(host, fields)
        if fields["tools"] and (tools := request.tools):
            tools = replace(tools, late=frozenset(chat.tools.late), patterns=chat.tools.patterns)
            request = replace(request, structure=tools)
        return [request]

    def _read(self, chat: Chat, forms: StructuredOutputs) -> list[Message]:
        where = self.NAMES.get("messages", "messages")
        messages, left_out = read_messages(where, chat.entries)
        self.ignore(*left_out)
        if not messages:
            raise FieldError(where, "has no message")
        if messages[0]["role"] == "system" and (stamp := _STAMP.match(messages[0]["content"])):
            rest = messages[0]["content"][stamp.end() :]
            messages[:1] = [{**messages[0], "content": rest}] * bool(rest or len(messages) == 1)
        # The template gets a message's other keys. A result's name only repeats that of its call.
        others = {
            key
            for message in messages
            for key, value in message.items()
            if value and key not in _OWN_KEYS and (key, message["role"]) != ("name", "tool")
        }
        shows_names = "name" in others and forms.template.capabilities.shows_names
        self.ignore(
            *(
                f"{where}.{key}"
                for key in sorted(others)
                if not (shows_names if key == "name" else _reads(forms, key))
            )
        )
        return messages

    def _reasoning(self, chat: Chat, host: Host) -> dict[str, Any]:
        forms, given = host.model.forms, self.chat_template_kwargs
        self.ignore_keys(
            "chat_template_kwargs",
            {name: True for name in given if name not in forms.source.text},
            "enable_thinking",
            "preserve_reasoning",
            DATE_VARIABLE,
        )
        options, reasoning = (
            {**host.defaults.template_kwargs, **given},
            chat.fields.get("reasoning"),
        )
        effort = chat.effort or (self.think if isinstance(self.think, str) else None)
        for thinks in (self.think, self.enable_thinking, given.get("enable_thinking")):
            if isinstance(thinks, bool):
                reasoning = "on" if thinks else "off"
        if effort and reasoning != "off":
            reasoning = "off" if effort == "none" else "on"
            if reasoning == "on" and "reasoning_effort" in forms.source.text:
                options["reasoning_effort"] = given.get("reasoning_effort", effort)
        # Clients ask every model to reason, so one that cannot is not worth a warning.
        unasked = {} if forms.can_reason else {"reasoning": None, "reasoning_budget": None}
        return {"template_kwargs": options, "reasoning": reasoning} | unasked


def check_role(where: str, number: int, message: dict[str, Any]) -> None:
    if message.get("role") not in _ROLES:
        raise FieldError(where, f"number {number} has no role among {', '.join(_ROLES)}")


def _reads(forms: StructuredOutputs, key: str) -> bool:
    return any(spelled in forms.source.text for spelled in (f".{key}", f"'{key}'", f'"{key}"'))
