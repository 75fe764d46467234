"""Walking a JSON schema, and closing its objects against keys that it never names."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from lookup_cli.base.limits import check_time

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
ANYTHING: Node = {}
_KINDS = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    dict: "object",
    list: "array",
    type(None): "null",
}
_MAX_INLINED, _MAX_INLINED_DEPTH = 2000, 16


def nodes(root: Node) -> Iterator[Node]:
    """Yield every schema within, outermost first. The caller may change each as it comes."""
    waiting, seen = [root], set()
    while waiting:
        check_time()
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


def alternatives(root: Node, node: Node) -> list[Node]:
    """Return a schema's branches, without references or unions. They may allow more than it."""
    found, waiting, seen = [], [node], set()
    while waiting:
        if id(node := waiting.pop(0)) in seen:
            continue
        seen.add(id(node))
        inner = [*filter(None, [resolved(root, node)]), *_branches(node)]
        is_joined = len(_listed(node.get("allOf"))) > 1
        if inner and not is_joined and not node.keys() & {"properties", "enum", "const"}:
            waiting += inner
        else:
            found.append(node)
    return found or [ANYTHING]


def kinds_of(root: Node, node: Node) -> set[str]:
    """Return the JSON types that a schema may allow."""
    kinds: set[str] = set()
    for branch in alternatives(root, node):
        listed = [branch["const"]] if "const" in branch else _listed(branch.get("enum"))
        implied = ["object"] if "properties" in branch else list(_KINDS.values())
        named = [kind for kind in _listed(branch.get("type")) if isinstance(kind, str)]
        kinds.update([_KINDS.get(type(value), "array") for value in listed] or named or implied)
    return kinds


def members(root: Node, node: Node) -> tuple[dict[str, Node], set[str], Node | None]:
    """Return an object's properties, those that it needs, and what any other may be."""
    group = [(node, True)]  # Each part, and whether it surely applies.
    for part, applies in group:
        check_time()
        sure = [resolved(root, part), *_listed(part.get("allOf"))]
        for inner in (*filter(None, sure[:1]), *_branches(part)):
            if not any(inner is known for known, _ in group):
                group.append((inner, applies and any(inner is other for other in sure)))
    needed = (name for part, applies in group if applies for name in _listed(part.get("required")))
    required = {name for name in needed if isinstance(name, str)}
    properties: dict[str, Node] = {}
    for part, _ in group:
        named = part.get("properties")
        for name, value in named.items() if isinstance(named, Mapping) else ():
            if value is not False and not properties.get(name):
                properties[name] = value if isinstance(value, dict) else ANYTHING
    properties |= dict.fromkeys(sorted(required - properties.keys()), ANYTHING)
    stated = (part["additionalProperties"] for part, _ in group if "additionalProperties" in part)
    others = next(stated, True) or any("patternProperties" in part for part, _ in group)
    return (
        properties,
        required,
        others if isinstance(others, dict) else ANYTHING if others else None,
    )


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
    """False for a bare union or `$ref`, whose members are closed separately."""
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
