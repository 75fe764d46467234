"""The tools of one request, which its conversation may add to and take from."""

import json
from collections.abc import Mapping
from typing import Any

from lookup_base.errors import FieldError
from lookup_base.time_limits import check_time
from lookup_cli.chat.tools import declared_tools, flattened_tools, function_of, qualified_name
from lookup_cli.constraints.input_grammars import pattern_of
from lookup_cli.protocol.bodies import Fields, checked_size
from lookup_cli.protocol.client_tools import ITEM_FIELDS, as_function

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
