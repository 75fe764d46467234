"""Checking a finished answer against the whole of its schema."""

import json
from typing import Any

import jsonschema
from referencing import Registry

from lookup_base.errors import one_line
from lookup_cli.chat.splitting import Parts
from lookup_cli.constraints.structure import Schema, Structure, Tools

_CUTS = {"length": "-n", "context": "a full context", "stop": "--stop", None: "an interrupt"}
_DRAFTS = (jsonschema.Draft202012Validator, jsonschema.Draft7Validator, jsonschema.Draft4Validator)


def why_invalid(structure: Structure, parts: Parts, stop_reason: str | None) -> str | None:
    cut = f"the answer was cut short by {_CUTS[stop_reason]}" if stop_reason in _CUTS else None
    if isinstance(structure, Tools):
        if parts.has_broken_call or len(parts.calls) < structure.must_call:
            return cut or "a tool call cannot be read"
        if structure.otherwise and not parts.calls:
            return why_invalid(structure.otherwise, parts, stop_reason)
        schemas = structure.schemas()
        known = (call for call in parts.calls if call.name in schemas)
        faults = (_fault(schemas[name], json.dumps(arguments)) for name, arguments in known)
        return next(filter(None, faults), None)
    if not isinstance(structure, Schema):
        return None if stop_reason == "stop" else cut
    fault = _fault(structure, text := parts.content)
    # A number may be valid, and yet have lost its last digits.
    is_whole = not fault and text.rstrip().endswith(("}", "]", '"', "e", "l"))
    return fault if is_whole else cut or fault


def _fault(schema: Schema, text: str) -> str | None:
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return "the answer is not valid JSON"
    try:
        error = jsonschema.exceptions.best_match(_validator(schema.schema).iter_errors(value))
    except Exception as failure:  # A schema may hold any pattern, reference or oddity.
        return f"the answer could not be checked against {schema.where}: {one_line(failure)}"
    if error is None:
        return None
    return f"the answer breaks {schema.where} at {error.json_path[:100]}: {error.message[:200]}"


def _validator(given: Any) -> Any:
    schema = json.loads(json.dumps(given if isinstance(given, bool) else dict(given)))
    kinds: list[Any] = [jsonschema.validators.validator_for(schema, _DRAFTS[0]), *_DRAFTS]
    kind = next((kind for kind in kinds if kind(kind.META_SCHEMA).is_valid(schema)), kinds[0])
    # An empty registry fetches nothing.
    return kind(schema, registry=Registry(), format_checker=kind.FORMAT_CHECKER)
