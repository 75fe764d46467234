"""Tools as OpenAI, Anthropic, Gemini or an MCP server lists them, turned into OpenAI's form."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

Tool = dict[str, Any]

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema")
# These fields tell a client how to show or run a tool. The model does not need them.
_FOR_CLIENTS = (
    "type title annotations outputSchema output_schema _meta icons execution cache_control "
    "defer_loading input_examples"
)


def listed_tools(value: object) -> list[Any] | None:
    """Return the list of tools in a request, in an MCP response, or made from a single tool."""
    if isinstance(value, Mapping):
        inner = next((value[key] for key in ("result", "tools", "functions") if key in value), None)
        value = [value] if inner is None else listed_tools(inner)
    if not isinstance(value, list | tuple):
        return None
    groups = (isinstance(tool, Mapping) and tool.get("functionDeclarations") for tool in value)
    return [
        tool
        for entry, group in zip(value, groups, strict=True)
        for tool in (group if isinstance(group, list) else [entry])
    ]


def function_of(tool: object) -> dict[str, Any] | None:
    """Return a tool's name, description, parameters and unknown fields, or None without a name."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        return None
    return {
        "parameters" if key in _SCHEMA_KEYS else key: value
        for key, value in function.items()
        if key not in _FOR_CLIENTS.split()
    }


def as_tool(function: Mapping[str, Any]) -> Tool:
    return {"type": "function", "function": function}


def tool_instructions(tools: Sequence[Mapping[str, Any]], example: str) -> str:
    """Return a system prompt that lists the tools, for a template that does not support tools."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return f"You can call these tools:\n{listed}\n\nTo call one, write:\n{example}"
