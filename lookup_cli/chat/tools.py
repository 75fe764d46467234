"""Tools as OpenAI, Anthropic, Gemini or an MCP server lists them, turned into OpenAI's form."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

Tool = dict[str, Any]

CALL_START, CALL_END = "<tool_call>", "</tool_call>"
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema")
# These tell a client how to show or run a tool, and are nothing to the model.
_FOR_CLIENTS = (
    "type title annotations outputSchema output_schema _meta icons execution cache_control "
    "defer_loading input_examples"
)


def listed_tools(value: object) -> list[Any] | None:
    """Find the list in a request, in MCP's answer, or around one tool."""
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
    """Return its name, description and parameters, with any field that is unknown."""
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
