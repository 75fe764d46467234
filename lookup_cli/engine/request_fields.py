"""Making and checking a `Request`. Every front end maps its own fields to the ones read here."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from cache_formats.support.errors import FieldError, InputError
from lookup_cli.chat.messages import Message, MessageReader
from lookup_cli.constraints.structure import Grammar, Schema, Structure, Tools
from lookup_cli.engine.request import Request
from lookup_cli.llama.settings import Sampling

Kind = TypeVar("Kind")

_FORMATS = ("response_format", "json_schema", "grammar")
_STRUCTURE_FIELDS = (*_FORMATS, "tools", "tool_choice", "parallel_tool_calls")


def parse_request(
    given: Mapping[str, Any],
    defaults: Request | None = None,
    names: Mapping[str, str] | None = None,
) -> Request:
    """Return `defaults` with the given fields. None means that a field was left out.

    The fields are those of `Request` and of `Sampling`, and OpenAI's for the answer's structure.
    `names` has the front end's own name for a field, which errors then use.
    """
    defaults, names = defaults or Request(), names or {}
    given = {name: value for name, value in given.items() if value is not None}
    try:
        names_of_sampling = given.keys() & Sampling.settings()
        values = {n: given[n] for n in given.keys() - {*names_of_sampling, *_STRUCTURE_FIELDS}}
        for name in ("prompt", "suffix", "prediction"):
            if isinstance(text := given.get(name), str):  # Other prompts are checked as tokens.
                values[name] = text.encode(errors="replace")
        if "stop" in given:
            values["stop"] = [of_kind("stop", text, str) for text in listed(given["stop"])]
        sampling = of_kind("sampling", values.get("sampling", defaults.sampling), Sampling)
        values["sampling"] = replace(sampling, **{n: given[n] for n in names_of_sampling})
        values["structure"] = _structure(given, names) or defaults.structure
        return replace(defaults, **values)
    except FieldError as error:
        raise FieldError(names.get(error.field, error.field), error.cause) from None


def read_messages(field: str, given: object) -> tuple[list[Message], list[str]]:
    """Return the messages, and the names of what they hold and the model does not get."""
    reader = MessageReader("", is_live=True)
    try:
        messages = reader.read(given)
    except InputError as error:
        raise FieldError(field, str(error).strip()) from None
    _refuse_unread(field, reader.unread_in_question)
    parts = [f"{field}: {kind}" for kind in reader.unread]
    return messages, [*parts, *(f"{field}.{key}" for key in reader.unused_keys)]


def read_text(field: str, content: object) -> str:
    reader = MessageReader("")
    try:
        text = reader.text_of(content)
    except InputError as error:
        raise FieldError(field, str(error).strip()) from None
    _refuse_unread(field, reader.unread)
    return text


def _refuse_unread(field: str, kinds: Collection[str]) -> None:
    if kinds:
        raise FieldError(field, f"has a part of the type {min(kinds)}; only text is read")


def of_kind(name: str, value: object, kind: type[Kind]) -> Kind:
    if not isinstance(value, kind):
        raise FieldError(name, f"{value!r:.60} is not a {kind.__name__}")
    return value


def listed(given: object) -> Iterable[object]:
    """One thing counts as a list of it."""
    if isinstance(given, Iterable) and not isinstance(given, str | bytes):
        return given
    return [] if given is None else [given]


def _structure(given: Mapping[str, Any], names: Mapping[str, str]) -> Structure | None:
    """Tools can go with a schema, which then holds for an answer without calls."""
    found = (_format(f, given[f], names.get(f, f)) for f in _FORMATS if f in given)
    forms = [form for form in found if form]
    if len(forms) > 1:
        raise FieldError(forms[1].where, f"cannot go with {forms[0].where}; give one")
    form = forms[0] if forms else None
    if (tools := _tools(given, names.get("tools", "tools"))) is None:
        return form
    if isinstance(form, Grammar):
        raise FieldError("grammar", f"cannot go with {tools.where}; give one")
    return replace(tools, otherwise=form) if tools.may_call else form or tools


def _format(field: str, value: Any, where: str) -> Grammar | Schema | None:
    if field == "grammar":
        return Grammar(of_kind(field, value, str), where)
    if field == "json_schema":
        return Schema.parse(value, where)
    kind, named = of_kind(field, value, dict).get("type"), value.get("json_schema", value)
    schema = named.get("schema") if isinstance(named, dict) else None
    if kind == "json_object":
        return Schema({"type": "object"} if schema is None else schema, where)
    if kind == "json_schema" and schema is not None:
        return Schema(schema, where)
    if kind == "text":
        return None
    raise FieldError(field, "needs the type text, json_object, or json_schema with its schema")


def _tools(given: Mapping[str, Any], where: str) -> Tools | None:
    choice, allowed = _tool_choice(given.get("tool_choice", "auto"))
    if "tools" not in given:
        if choice not in ("auto", "none"):
            raise FieldError("tool_choice", "asks for a call, but there are no tools")
        return None
    try:
        tools = Tools.parse(given["tools"], choice, where)
    except FieldError:
        raise
    except InputError as error:
        raise FieldError("tools", str(error).removeprefix(f"{where}: ")) from None
    if allowed is not None:
        functions = tuple(function for function in tools.functions if function["name"] in allowed)
        if len(functions) < len(allowed) or (tools.must_call and not functions):
            raise FieldError("tool_choice", "allows a function that is not among the tools")
        tools = replace(tools, functions=functions, may_call=bool(functions))
    return replace(tools, is_single=not given.get("parallel_tool_calls", True))


def _tool_choice(given: object) -> tuple[str, set[str] | None]:
    """Return auto, none, required or a tool's name, and the names of the allowed tools, if any."""
    match given:
        case str(choice):
            return choice, None
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            return mode, {_tool_choice(tool)[0] for tool in allowed}
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name, None
        case {"type": "auto" | "none" | "required" | "any" as mode}:  # Anthropic's form.
            return "required" if mode == "any" else mode, None
    raise FieldError("tool_choice", "is not auto, none, required or a function")
