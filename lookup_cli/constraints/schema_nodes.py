"""Walking a JSON schema, and closing its objects against keys that it never names."""

import copy
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Node = dict[str, Any]

_HOLD_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_VALUES = ("items", "prefixItems", "additionalItems", "additionalProperties")
COMBINERS = ("allOf", "anyOf", "oneOf")
_SHAPE_OBJECTS = {"properties", "required", "allOf", "$ref"}
_ALLOW_MORE = {
    "additionalProperties",
    "unevaluatedProperties",
    "patternProperties",
    "propertyNames",
}
_MAX_INLINED, _MAX_INLINED_DEPTH = 2000, 16


def nodes(root: Node) -> Iterator[Node]:
    """Yield every schema within, outermost first. The caller may change each as it comes."""
    waiting, seen = [root], set()
    while waiting:
        if id(node := waiting.pop()) not in seen:
            seen.add(id(node))
            yield node
            waiting += [*_values(node), *_branches(node), *filter(None, [resolved(root, node)])]


def resolved(root: Node, node: Node) -> Node | None:
    """Return what a local `$ref` points to."""
    reference = node.get("$ref")
    if not (isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(number): item for number, item in enumerate(target)}
        name = step.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else None


def close_objects(root: Node) -> None:
    """Where `properties` is given, `additionalProperties` defaults to false, as in llama.cpp.

    Parts that are combined into one object are closed together, from outside.
    """
    original, parts, num_inlined = copy.deepcopy(root), set(), 0
    trails: dict[int, tuple[str, ...]] = {}  # The references that were inlined on the way there.
    for node in nodes(root):
        if id(node) in parts or not _describes_one_object(node):
            continue
        group = [node]
        for member in group:
            # A definition is closed for its other users, so this one gets an open copy.
            target, trail = resolved(original, member), trails.get(id(member), ())
            has_room = num_inlined < _MAX_INLINED and len(trail) < _MAX_INLINED_DEPTH
            if target is not None and has_room and member["$ref"] not in trail:
                inlined, trail = copy.deepcopy(target), (*trail, member.pop("$ref"))
                trails |= dict.fromkeys(map(id, nodes(inlined)), trail)
                member["allOf"] = [inlined, *_listed(member.get("allOf"))]
                num_inlined += 1
            group += _branches(member)
        parts |= set(map(id, group))
        if not any("$ref" in member and resolved(original, member) for member in group):
            _close(node, group)


def _describes_one_object(node: Node) -> bool:
    """Not so a bare union or reference, whose members are closed one by one."""
    own = _SHAPE_OBJECTS & node.keys()
    is_alias = own == {"$ref"} or (own == {"allOf"} and len(_listed(node["allOf"])) == 1)
    return bool(own) and not (is_alias and not {"anyOf", "oneOf"} & node.keys())


def _close(node: Node, group: list[Node]) -> None:
    declared = [
        member["properties"] for member in group if isinstance(member.get("properties"), dict)
    ]
    if not declared:
        return
    if "properties" in node:
        node.setdefault("type", "object")
    required = (name for m in group for name in _listed(m.get("required")) if isinstance(name, str))
    names = dict.fromkeys([*(name for named in declared for name in named), *required], True)
    is_open = any(
        (_ALLOW_MORE - {"patternProperties"} if member is node else _ALLOW_MORE) & member.keys()
        or member.get("minProperties", 0) not in range(len(names) + 1)
        for member in group
    )
    if not is_open and isinstance(own := node.get("properties", {}), dict):
        node |= {"properties": names | own, "additionalProperties": False}


def _values(node: Node) -> Iterator[Node]:
    named = (node[key].values() for key in _HOLD_NAMED if isinstance(node.get(key), dict))
    for held in (*named, *(_listed(node.get(key)) for key in _HOLD_VALUES)):
        yield from (child for child in held if isinstance(child, dict))


def _branches(node: Node) -> list[Node]:
    return [part for key in COMBINERS for part in _listed(node.get(key)) if isinstance(part, dict)]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
