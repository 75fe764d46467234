"""What an answer must look like: a grammar, a JSON schema, or tool calls."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cache_formats.support.errors import FieldError, InputError
from lookup_cli.chat.tools import CUSTOM_ARGUMENT, Tool, as_tool, function_of, listed_tools
from lookup_cli.constraints.schema_nodes import ANYTHING, kinds_of, members

MAX_STRUCTURE_BYTES = 1 << 20
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Grammar:
    """In llama.cpp's GBNF."""

    text: str
    where: str  # The option or file that gave it, for messages.


@dataclass(frozen=True)
class Schema:
    schema: object
    where: str

    @classmethod
    def parse(cls, given: object, where: str) -> "Schema":
        """Take a schema out of a request's `response_format`, if that is what was given."""
        while isinstance(given, Mapping):
            if given.get("type") == "json_object":
                return cls(given.get("schema") or {"type": "object"}, where)
            is_named = isinstance(given.get("schema"), Mapping) and given.get("type") in (
                None,
                "json_schema",
            )
            keys = (
                "response_format",
                "json_schema",
                *["schema"] * (is_named and "properties" not in given),
            )
            inner = next((given[key] for key in keys if isinstance(given.get(key), Mapping)), None)
            if inner is None:
                break
            given = inner
        return cls(given, where)


@dataclass(frozen=True)
class Tools:
    """Functions in OpenAI's form, and which of them the model may or must call."""

    functions: tuple[Mapping[str, Any], ...]
    may_call: bool
    must_call: bool
    only: str | None
    where: str
    is_single: bool = False  # Whether an answer has one call at most.
    otherwise: Schema | None = None  # What an answer without calls must follow.
    late: frozenset[str] = frozenset()  # Tools that the conversation itself shows.
    patterns: Mapping[str, str] = field(default_factory=dict)  # For custom tools' inputs.

    @classmethod
    def parse(cls, listed: object, choice: str, where: str) -> "Tools":
        if not (tools := listed_tools(listed)):
            raise InputError(f"{where}: is not a list of tools in OpenAI's form")
        functions = {}
        for number, function in enumerate(map(function_of, tools), 1):
            if function is None or not re.fullmatch(r"[\w./:-]{1,128}", name := function["name"]):
                raise InputError(
                    f"{where}: tool {number} has no 'name' of letters, digits, '_', '.' and '-'"
                )
            if name in functions:
                raise InputError(f"{where}: two tools are named {name!r}")
            if unknown := set(function) - {"name", "description", "parameters", "strict"}:
                raise InputError(
                    f"{where}: tool {name!r} has the unknown field {min(unknown)!r}; "
                    "its schema goes in 'parameters'"
                )
            functions[name] = function
        if named := re.search(r'"name"\s*:\s*"([^"]*)"', choice):  # OpenAI's long form.
            choice = named[1]
        is_mode = choice in ("auto", "none", "required")
        if not is_mode and choice not in functions:
            cause = f"{choice!r:.140} is not auto, none, required or one of {', '.join(functions)}"
            raise FieldError("tool_choice", cause)
        return cls(
            tuple(functions.values()),
            choice != "none",
            choice not in ("auto", "none"),
            None if is_mode else choice,
            where,
        )

    def offered(self) -> list[Tool]:
        """Return the tools for the template to show. It must have one, to teach the syntax."""
        chosen = self._callable()
        return list(map(as_tool, [f for f in chosen if f["name"] not in self.late] or chosen))

    def schemas(self) -> dict[str, Schema]:
        return {
            f["name"]: Schema(self._parameters(f), f"{self.where}: tool {f['name']!r}")
            for f in self._callable()
        }

    def _callable(self) -> list[Mapping[str, Any]]:
        return [f for f in self.functions if self.may_call and self.only in (None, f["name"])]

    def _parameters(self, function: Mapping[str, Any]) -> object:
        if (pattern := self.patterns.get(function["name"])) is None:
            return function.get("parameters") or _NO_PARAMETERS
        own = {CUSTOM_ARGUMENT: {"type": "string", "pattern": pattern}}
        return {**_NO_PARAMETERS, "properties": own, "required": [CUSTOM_ARGUMENT]}

    def kinds(self, name: str, key: str) -> set[str]:
        """Return the JSON types that a tool's argument may have."""
        root = next((f.get("parameters") for f in self.functions if f["name"] == name), None)
        root = dict(root) if isinstance(root, Mapping) else ANYTHING
        properties, _, others = members(root, root)
        return kinds_of(root, properties.get(key, others or ANYTHING))


Structure = Grammar | Schema | Tools
