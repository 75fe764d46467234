"""From a user's schema to the nearest one that llguidance enforces, and the names of the rest."""

import copy
import json
import re
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from cache_formats.support.errors import InputError
from lookup_cli.constraints.schema_nodes import COMBINERS, Node, close_objects, nodes, resolved
from lookup_cli.constraints.structure import Schema

_ENFORCED = frozenset(
    """$ref $schema $id $anchor $defs definitions type enum const anyOf oneOf allOf properties
    required additionalProperties patternProperties minProperties maxProperties items prefixItems
    additionalItems minItems maxItems pattern format minLength maxLength minimum maximum
    exclusiveMinimum exclusiveMaximum multipleOf""".split()  # noqa: SIM905
)
_NEVER_ENFORCED = frozenset(
    """not if then else uniqueItems contains minContains maxContains propertyNames dependencies
    dependentRequired dependentSchemas unevaluatedProperties unevaluatedItems $dynamicRef
    $recursiveRef divisibleBy disallow extends""".split()  # noqa: SIM905
)
# What llguidance enforces only in some schemas, from the least missed to the most.
_LAST_RESORTS = (
    "oneOf minProperties maxProperties maxLength maxItems multipleOf format patternProperties "
    "pattern minLength minItems exclusiveMinimum exclusiveMaximum minimum maximum allOf"
)
_FORMATS = {"url": "uri", **{f"uuid{version}": "uuid" for version in range(1, 9)}}
_NO_PARENTHESES = r"(?:\\.|\[(?:\\.|[^]\\])*\]|[^()\\[])"
_LOOK_AROUND = re.compile(rf"\(\?<?[=!](?:{_NO_PARENTHESES}|\({_NO_PARENTHESES}*+\))*+\)")


class Enforcer(Protocol):
    def fault(self, schema: object) -> str | None:
        """Return why it cannot enforce all of this schema, if it cannot."""

    def allows(self, schema: object, start: bytes) -> bool: ...


class Loosened(NamedTuple):
    schema: Node
    unenforced: set[str]


def loosen(schema: Schema, enforcer: Enforcer) -> Loosened:
    root = _checked(schema)
    unenforced: set[str] = set()
    for node in nodes(root):
        _restate(node, root)
        unenforced.update(_remove_unenforced(node, enforcer))
    closed = copy.deepcopy(root)
    close_objects(closed)
    for candidate in (closed, root):
        for node in nodes(candidate):
            _drop_spent_patterns(node, enforcer)
        if not (fault := enforcer.fault(candidate)):
            return Loosened(candidate, unenforced)
        # Then no answer could be valid, or the schema itself is broken.
        if fault.startswith("Unsatisfiable") or "does not exist" in fault:
            continue
        if (found := _without_culprits(candidate, enforcer)) is not None:
            return Loosened(found.schema, unenforced | found.unenforced)
    raise InputError(f"{schema.where}: cannot be enforced: {fault}")


def _checked(schema: Schema) -> Node:
    value = {} if schema.schema is True else schema.schema
    if not isinstance(value, Mapping):
        raise InputError(f"{schema.where}: is not a JSON schema, which is an object")
    if value.keys() - {"title", "description"} and not (_ENFORCED | _NEVER_ENFORCED) & value.keys():
        raise InputError(
            f"{schema.where}: has no JSON Schema keyword, so it would allow anything; "
            'write {"type": "object", "properties": {...}}'
        )
    try:
        root: Node = json.loads(json.dumps(dict(value), allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{schema.where}: is not valid JSON: {error}") from None
    return root


def _restate(node: Node, root: Node) -> None:
    """Say the same in words that llguidance knows."""
    if node.get("not") == {}:  # zod's "undefined".
        node |= {"allOf": [False]}
        del node["not"]
    for word in ("uniqueItems", "unevaluatedProperties", "required"):
        if node.get(word) is False:  # Closing its object does what the second asks.
            del node[word]
    if node.get("type") in ("integer", "number"):  # OpenAPI's int64 and the like are only notes.
        node.pop("format", None)
    if not isinstance(names := node.get("propertyNames"), dict):
        return
    names = {
        k: v for k, v in (resolved(root, names) or names).items() if k not in ("type", "title")
    }
    values, is_map = (
        node.get("additionalProperties", True),
        not {"properties", "patternProperties"} & node.keys(),
    )
    if is_map and list(names) == ["enum"] and isinstance(names["enum"], list):
        node |= {
            "properties": dict.fromkeys(map(str, names["enum"]), values),
            "additionalProperties": False,
        }
    elif names:
        return
    del node["propertyNames"]


def _remove_unenforced(node: Node, enforcer: Enforcer) -> list[str]:
    """Return the names of what was removed, or loosened."""
    lost = list(_NEVER_ENFORCED & node.keys()) + ["required"] * (node.get("required") is True)
    for word in {*lost, "$schema", "x-guidance"} & node.keys():
        del node[word]
    if isinstance(reference := node.get("$ref"), str) and not reference.startswith("#"):
        lost.append(f"$ref {node.pop('$ref')[:80]} (nothing is fetched)")
    for word in ("format", "pattern"):
        if word in node and enforcer.fault({"type": "string", word: node[word]}):
            given = str(node.pop(word))
            lost.append(f"{word} {given[:60]!r}")
            nearest = (
                _FORMATS.get(given) if word == "format" else _LOOK_AROUND.sub("", given[:2000])
            )
            if nearest and not enforcer.fault({"type": "string", word: nearest}):
                node[word] = nearest
    return lost


def _drop_spent_patterns(node: Node, enforcer: Enforcer) -> None:
    """If a pattern matches only named keys, a comma after the last of them is a dead end."""
    named, patterns = node.get("properties"), node.get("patternProperties")
    if not (isinstance(named, dict) and isinstance(patterns, dict)):
        return
    for pattern in list(patterns):
        only = {
            "type": "object",
            "patternProperties": {pattern: True},
            "additionalProperties": False,
        }
        rest = only | {"properties": dict.fromkeys(named, False)}
        if not enforcer.fault(rest) and not enforcer.allows(rest, b'{"'):
            demand = patterns.pop(pattern)
            for name in named:
                if enforcer.allows(only, f"{{{json.dumps(name, ensure_ascii=False)}".encode()):
                    named[name] = {"allOf": [named[name], demand]}


def _without_culprits(root: Node, enforcer: Enforcer) -> Loosened | None:
    """Give up keywords until it compiles, and then take back those that were not at fault."""
    present = {word for node in nodes(root) for word in node}
    dropped: list[str] = []
    for word in filter(present.__contains__, _LAST_RESORTS.split()):
        dropped.append(word)
        if not enforcer.fault(_without(root, dropped)):
            for earlier in dropped[-2::-1]:
                fewer = [other for other in dropped if other != earlier]
                dropped = dropped if enforcer.fault(_without(root, fewer)) else fewer
            return Loosened(_without(root, dropped), set(dropped))
    return None


def _without(root: Node, words: list[str]) -> Node:
    root = copy.deepcopy(root)
    for node in nodes(root):
        for word in node.keys() & words:
            value = node.pop(word)
            if word == "oneOf" and "anyOf" not in node:
                node["anyOf"] = value
            elif word == "patternProperties" and "properties" not in node:
                node.pop("additionalProperties", None)
            elif word in COMBINERS and node.get("additionalProperties") is False:
                del node["additionalProperties"]
    return root
