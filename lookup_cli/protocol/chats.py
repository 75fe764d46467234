"""A conversation, as any of the APIs gives it, and its mapping to the engine's request."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from lookup_base.errors import FieldError
from lookup_base.time_limits import time_limit
from lookup_cli.chat.jinja import DATE_VARIABLE
from lookup_cli.chat.messages import Message
from lookup_cli.engine.forms import Forms
from lookup_cli.engine.request import Request
from lookup_cli.protocol.bodies import Body
from lookup_cli.protocol.host import Host
from lookup_cli.protocol.request_fields import read_messages
from lookup_cli.protocol.toolbox import Toolbox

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

    def _read(self, chat: Chat, forms: Forms) -> list[Message]:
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
                options.setdefault("reasoning_effort", effort)
        # Clients ask every model to reason, so one that cannot is not worth a warning.
        unasked = {} if forms.can_reason else {"reasoning": None, "reasoning_budget": None}
        return {"template_kwargs": options, "reasoning": reasoning} | unasked


def check_role(where: str, number: int, message: dict[str, Any]) -> None:
    if message.get("role") not in _ROLES:
        raise FieldError(where, f"number {number} has no role among {', '.join(_ROLES)}")


def _reads(forms: Forms, key: str) -> bool:
    return any(spelled in forms.source.text for spelled in (f".{key}", f"'{key}'", f'"{key}"'))
