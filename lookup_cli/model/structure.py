"""What an answer must look like: a grammar, a JSON schema, or tool calls."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cache_formats.errors import InputError, UsageError

MAX_STRUCTURE_BYTES = 1 << 20
CALL_START, CALL_END = "<tool_call>", "</tool_call>"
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


@dataclass(frozen=True)
class Tools:
    """Functions in OpenAI's form, and which of them the model may or must call."""

    functions: tuple[Mapping[str, Any], ...]
    may_call: bool
    must_call: bool
    only: str | None
    where: str

    @classmethod
    def parse(cls, listed: object, choice: str, where: str) -> "Tools":
        listed = listed.get("tools", [listed]) if isinstance(listed, Mapping) else listed
        if not isinstance(listed, list | tuple) or not listed:
            raise InputError(f"{where}: is not a list of tools in OpenAI's form")
        functions = {}
        for number, tool in enumerate(listed, 1):
            function = tool.get("function", tool) if isinstance(tool, Mapping) else None
            name = function.get("name") if isinstance(function, Mapping) else None
            if (
                function is None
                or not isinstance(name, str)
                or not re.fullmatch(r"[\w.-]{1,128}", name)
            ):
                raise InputError(
                    f"{where}: tool {number} has no 'name' of letters, digits, '_', '.' and '-'"
                )
            if name in functions:
                raise InputError(f"{where}: two tools are named {name!r}")
            if unknown := set(function) - {"type", "name", "description", "parameters", "strict"}:
                raise InputError(
                    f"{where}: tool {name!r} has the unknown field {min(unknown)!r}; "
                    "its schema goes in 'parameters'"
                )
            functions[name] = {key: value for key, value in function.items() if key != "type"}
        if named := re.search(r'"name"\s*:\s*"([^"]*)"', choice):  # OpenAI's long form.
            choice = named[1]
        is_mode = choice in ("auto", "none", "required")
        if not is_mode and choice not in functions:
            raise UsageError(
                f"--tool-choice: {choice!r} is not auto, none, required "
                f"or one of {', '.join(functions)}"
            )
        return cls(
            tuple(functions.values()),
            choice != "none",
            choice not in ("auto", "none"),
            None if is_mode else choice,
            where,
        )

    def offered(self) -> list[dict[str, Any]]:
        """Return the tools to show to the model."""
        chosen = (f for f in self.functions if self.may_call and self.only in (None, f["name"]))
        return [{"type": "function", "function": function} for function in chosen]

    def schemas(self) -> dict[str, Schema]:
        functions = (tool["function"] for tool in self.offered())
        return {
            f["name"]: Schema(
                f.get("parameters") or _NO_PARAMETERS, f"{self.where}: tool {f['name']!r}"
            )
            for f in functions
        }


Structure = Grammar | Schema | Tools


def tool_instructions(tools: Sequence[Mapping[str, Any]]) -> str:
    """For a model whose own template does not teach it to call tools this way."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return (
        f"You can call these tools:\n{listed}\n\nTo call one, write:\n"
        f'{CALL_START}\n{{"name": "its name", "arguments": {{...}}}}\n{CALL_END}'
    )


def find_tool_calls(text: str) -> list[dict[str, Any]]:
    """Return the complete calls in an answer, in OpenAI's form."""
    calls: list[dict[str, Any]] = []
    position, opening = 0, re.compile(re.escape(CALL_START) + r"\s*")
    while found := opening.search(text, position):
        try:
            call, position = json.JSONDecoder().raw_decode(text, found.end())
            function = {
                "name": call["name"],
                "arguments": json.dumps(call["arguments"], ensure_ascii=False),
            }
        except (ValueError, KeyError, TypeError, RecursionError):
            break
        calls.append({"id": f"call_{len(calls) + 1}", "type": "function", "function": function})
    return calls
