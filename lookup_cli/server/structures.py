"""The fields that give an answer's form, as one structure."""

import json
from dataclasses import replace
from typing import Any

from lookup_cli.constraints.structure import MAX_STRUCTURE_BYTES, Grammar, Schema, Structure, Tools
from lookup_cli.server.bodies import Body, ChatBody
from lookup_cli.server.errors import ApiError

_FIELDS = ("response_format", "json_schema", "grammar", "tools")


def structure_of(body: Body) -> Structure | None:
    for name in _FIELDS:
        if len(json.dumps(getattr(body, name, None))) > MAX_STRUCTURE_BYTES:
            raise ApiError(f"is past the limit of {MAX_STRUCTURE_BYTES:,} bytes", param=name)
    forms: list[Grammar | Schema] = [*filter(None, [_response_format(body.response_format)])]
    forms += [] if body.json_schema is None else [Schema.parse(body.json_schema, "json_schema")]
    forms += [Grammar(body.grammar, "grammar")] if body.grammar else []
    if len(forms) > 1:
        raise ApiError(f"cannot go with {forms[0].where}", param=forms[1].where)
    form = next(iter(forms), None)
    if not (isinstance(body, ChatBody) and (tools := _tools(body))):
        return form
    if isinstance(form, Grammar):
        raise ApiError("cannot go with tools", param="grammar")
    return replace(tools, is_single=not body.parallel_tool_calls, otherwise=form)


def _response_format(given: dict[str, Any]) -> Schema | None:
    if (kind := given.get("type")) == "text":
        return None
    named = given.get("json_schema", given)
    schema = named.get("schema") if isinstance(named, dict) else None
    if kind == "json_object":
        return Schema({"type": "object"} if schema is None else schema, "response_format")
    if kind != "json_schema" or schema is None:
        message = "needs the type text, json_object, or json_schema with json_schema.schema"
        raise ApiError(message, param="response_format")
    return Schema(schema, "response_format")


def _tools(body: ChatBody) -> Tools | None:
    tools = body.tools
    choice: str | dict[str, Any] = body.tool_choice
    if any(tool.get("type", "function") != "function" for tool in tools):
        raise ApiError("can only be of the type function", param="tools")
    names = [_name_of(tool) for tool in tools]
    match choice:
        case {"allowed_tools": {"mode": "auto" | "required" as choice, "tools": list(allowed)}}:
            wanted = list(map(_name_of, allowed))
            tools = [tool for tool in tools if _name_of(tool) in wanted]
        case dict():
            wanted = [choice := _name_of(choice)]
        case _:
            wanted = []
    if not set(wanted) <= set(names) - {""} or (choice == "required" and not tools):
        raise ApiError("asks for a function that is not among the tools", param="tool_choice")
    return Tools.parse(tools, str(choice), "tools") if tools and choice != "none" else None


def _name_of(tool: object) -> str:
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    return ""
