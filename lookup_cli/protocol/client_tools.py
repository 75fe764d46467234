"""Tools that an API defines and the client runs. A local model gets each as a function."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from cache_formats.support.errors import FieldError

_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_TEXTS = {"type": "array", "items": _TEXT, "minItems": 1}
_LINES = {"type": "array", "items": _NUMBER, "minItems": 2, "maxItems": 2}
_NEED_EYES = re.compile("computer|browser|video")


class ClientTool(NamedTuple):
    description: str
    required: dict[str, Any]
    optional: dict[str, Any]


def _one_of(*words: str) -> dict[str, Any]:
    return {"type": "string", "enum": list(words)}


_EDITS: dict[str, Any] = {
    "file_text": _TEXT,
    "old_str": _TEXT,
    "new_str": _TEXT,
    "insert_line": _NUMBER,
}
_EDITS |= {"insert_text": _TEXT, "view_range": _LINES}
_EDITING = (
    "view shows a file or lists a folder. create writes file_text. str_replace puts new_str in "
    "place of old_str, which must occur once. insert puts insert_text after the line insert_line."
)
# By the tool's type, without its date.
_TOOLS = {
    "local_shell": ClientTool(
        "Run a program, given with its arguments, and get its output.",
        {"command": _TEXTS},
        {"working_directory": _TEXT, "timeout_ms": _NUMBER},
    ),
    "shell": ClientTool(
        "Run shell commands in order, and get their output.",
        {"commands": _TEXTS},
        {"timeout_ms": _NUMBER, "max_output_length": _NUMBER},
    ),
    "apply_patch": ClientTool(
        "Create, change or delete one file. In the diff, a line starts with + if it is added, with "
        "- if it is removed, and with a space if it stays. @@ starts each change of an update.",
        {
            "type": _one_of("create_file", "update_file", "delete_file"),
            "path": _TEXT,
            "diff": _TEXT,
        },
        {},
    ),
    "tool_search": ClientTool("Find further tools.", {"query": _TEXT}, {}),
    "bash": ClientTool(
        "Run a command in a shell that keeps its state, or restart that shell.",
        {},
        {"command": _TEXT, "restart": {"type": "boolean"}},
    ),
    "text_editor": ClientTool(
        f"Read and edit files. {_EDITING}",
        {"command": _one_of("view", "create", "str_replace", "insert"), "path": _TEXT},
        _EDITS,
    ),
    "memory": ClientTool(
        f"Keep notes for later conversations, as files under /memories. {_EDITING} "
        "delete removes a path, and rename moves old_path to new_path.",
        {"command": _one_of("view", "create", "str_replace", "insert", "delete", "rename")},
        {"path": _TEXT, **_EDITS, "old_path": _TEXT, "new_path": _TEXT},
    ),
    "wait": ClientTool(
        "Wait until a tool that is still running has a result.", {}, {"timeout_seconds": _NUMBER}
    ),
}
# In Responses, a call is an item of the type NAME_call, with its arguments in this field.
ITEM_FIELDS = {
    "local_shell": "action",
    "shell": "action",
    "apply_patch": "operation",
    "tool_search": "arguments",
}


def as_function(tool: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return None for a tool that is not one of these, or that a service runs."""
    kind = re.sub(r"_\d{8}$", "", str(tool.get("type"))[:64])
    if _NEED_EYES.match(kind):
        raise FieldError("tools", f"{kind} needs a model that reads images; only text is read")
    is_hosted = tool.get("execution", "server" if kind == "tool_search" else None) == "server"
    if isinstance(environment := tool.get("environment"), Mapping):
        is_hosted = environment.get("type") != "local"
    if is_hosted or not (known := _TOOLS.get(kind)):
        return None
    schema = {
        "type": "object",
        "properties": known.required | known.optional,
        "required": list(known.required),
    }
    description = str(tool.get("description") or known.description)
    if isinstance(environment, Mapping) and (skills := environment.get("skills")):
        description += f" These skills are on that machine: {skills}"
    return {
        "type": "function",
        "name": tool.get("name") or kind,
        "description": description,
        "parameters": tool.get("parameters") or schema,
        "input_examples": tool.get("input_examples"),
    }


def item_fields(kind: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return what a call's item has, beside its ids and its status."""
    if kind == "local_shell":
        arguments = {"type": "exec", "command": [], "env": {}} | arguments
    if arguments.get("type") == "delete_file" and kind == "apply_patch":
        arguments.pop("diff", None)
    more = {"execution": "client"} if kind == "tool_search" else {}
    return {"type": f"{kind}_call", ITEM_FIELDS[kind]: arguments, **more}


def arguments_in(kind: str, item: Mapping[str, Any]) -> object:
    """Undo `item_fields`, so that the model reads its call as it wrote it."""
    if not isinstance(given := item.get(ITEM_FIELDS[kind]), Mapping):
        return given
    added = {"type": "exec", "env": {}} if kind == "local_shell" else {}
    return {key: value for key, value in given.items() if value not in (None, added.get(key))}


def output_in(kind: str, item: Mapping[str, Any]) -> object:
    output = item.get("output")
    if kind == "apply_patch":
        return "\n".join(str(part) for part in (item.get("status"), output) if part)
    if kind == "shell" and isinstance(output, list):
        return "\n".join(map(_shell_output, output))
    return output


def _shell_output(result: object) -> str:
    match result:
        case {"outcome": {"type": "timeout"}}:
            ending = "(timed out)"
        case {"outcome": {"exit_code": code}}:
            ending = f"(exit code {code})"
        case _:
            raise FieldError("input", "has a shell's output without its outcome")
    assert isinstance(result, Mapping)
    return "\n".join(
        [*(str(result[key]) for key in ("stdout", "stderr") if result.get(key)), ending]
    )
