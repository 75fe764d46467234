"""Tools as OpenAI, Anthropic, Gemini or an MCP server lists them, turned into OpenAI's form."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Tool = dict[str, Any]

CUSTOM_ARGUMENT = "input"
_OWN = (None, "function", "custom")  # The types of tool that a client runs itself.
_MAX_NAMED = 16
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema")
# These fields tell a client how to show or run a tool. The model does not need them.
_FOR_CLIENTS = (
    "type title annotations outputSchema output_schema _meta icons execution cache_control "
    "defer_loading input_examples allowed_callers async eager_input_streaming"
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


def declared_tools(listed: Sequence[Any]) -> dict[str, Tool]:
    """Return the tools that a client runs, those in namespaces too, by their qualified names."""
    return {qualified_name(tool): tool for tool in _members(listed) if _is_declared(tool)}


def flattened_tools(listed: Sequence[Any]) -> tuple[list[Any], list[str]]:
    """Return the tools as plain functions, and the types of the hosted ones, which are left out.

    A custom tool of OpenAI's takes free text, and becomes a function of one string.
    """
    functions, hosted = [], dict[str, None]()
    for tool in _members(listed):
        if not _is_declared(tool):
            is_hosted = isinstance(tool, Mapping) and tool.get("type") not in (*_OWN, "namespace")
            hosted |= {str(tool["type"])[:40]: None} if is_hosted else {}
            functions += [] if is_hosted else [tool]
            continue
        function = {key: value for key, value in tool.items() if key not in ("namespace", "format")}
        if tool.get("type") == "custom" and "input_schema" not in tool:
            form = tool.get("format")
            text = {"type": "string"}
            if isinstance(form, Mapping) and form.get("type") == "grammar":
                text["description"] = (
                    f"It follows this {form.get('syntax')} grammar:\n{form.get('definition')}"
                )
            schema = {"type": "object", "properties": {CUSTOM_ARGUMENT: text}}
            function["parameters"] = schema | {
                "required": [CUSTOM_ARGUMENT],
                "additionalProperties": False,
            }
        if examples := tool.get("input_examples"):
            shown = json.dumps(examples, ensure_ascii=False, default=str)
            function["description"] = f"{tool.get('description') or ''}\nExamples: {shown}".lstrip()
        functions.append(function | {"name": qualified_name(tool)})
    return functions, list(hosted)[:_MAX_NAMED]


def qualified_name(tool_or_call: Mapping[str, Any]) -> str:
    namespace, name = tool_or_call.get("namespace"), tool_or_call["name"]
    return f"{namespace}.{name}" if namespace else str(name)


def _members(listed: Sequence[Any]) -> Iterator[Any]:
    """A namespace's description goes before that of its first tool."""
    for tool in listed:
        match tool:
            case {"type": "namespace", "name": str(name), "tools": list(members)}:
                about = tool.get("description")
                for member in members:
                    if isinstance(member, Mapping):
                        both = (str(text) for text in (about, member.get("description")) if text)
                        member = {**member, "namespace": name, "description": "\n\n".join(both)}
                    yield member
                    about = None
            case _:
                yield tool


def _is_declared(tool: object) -> bool:
    is_own = isinstance(tool, Mapping) and tool.get("type") in _OWN
    return is_own and isinstance(tool, Mapping) and isinstance(tool.get("name"), str)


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
