"""Schemas in the styles that pydantic, zod, OpenAPI and MCP servers produce."""

TEXT, WHOLE, FLAG, NULL = ({"type": kind} for kind in ("string", "integer", "boolean", "null"))
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


def thing(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required}


def strict(**properties):
    return thing(**properties) | {"additionalProperties": False} | DRAFT_7


def listed(items, **more):
    return {"type": "array", "items": items, **more}


def ref(name, place="$defs"):
    return {"$ref": f"#/{place}/{name}"}


def text(**more):
    return TEXT | more


def component(name):
    return ref(name, "components/schemas")


CAT, DOG = (
    thing(["kind"], kind={"const": kind, "default": kind}, **{f"{kind}_age": WHOLE})
    for kind in ("cat", "dog")
)
COMPONENTS = {"components": {"schemas": {"Base": thing(id=WHOLE), "Cat": CAT, "Dog": DOG}}}
SCHEMAS = {
    "pydantic optional": thing(["nick"], age=WHOLE | {"title": "Age"}, nick={"anyOf": [TEXT, NULL], "default": None}),
    "pydantic set": thing(tags=listed(WHOLE, uniqueItems=True, maxItems=3)),
    "pydantic uuid4 and path": thing(id=text(format="uuid4"), file=text(format="file-path")),
    "pydantic decimal": thing(price={"anyOf": [{"type": "number"}, text(pattern=r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$")]}),
    "pydantic tagged union": {"$defs": {"Cat": CAT, "Dog": DOG}, **thing(pet={"oneOf": [ref("Cat"), ref("Dog")], "discriminator": {"propertyName": "kind"}})},
    "pydantic recursive": {"$defs": {"Node": thing(["next"], value=WHOLE, next={"anyOf": [ref("Node"), NULL]})}, **ref("Node")},
    "pydantic enum keys": {"$defs": {"Day": text(enum=["mon", "tue"])}, "type": "object", "propertyNames": ref("Day"), "additionalProperties": WHOLE, "maxProperties": 2},
    "pydantic tuple": thing(point={"type": "array", "prefixItems": [WHOLE, WHOLE], "minItems": 2, "maxItems": 2}),
    "pydantic secret": thing(word=text(format="password", writeOnly=True, minLength=2, maxLength=6), raw=text(format="binary", maxLength=4)),
    "pydantic 1 reference": {"definitions": {"Size": thing(n=WHOLE)}, **thing(size={"title": "Size", "allOf": [ref("Size", "definitions")]})},
    "zod email": strict(to=text(format="email", pattern=r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$")),
    "zod record": {"type": "object", "propertyNames": TEXT, "additionalProperties": FLAG} | DRAFT_7,
    "zod optional": strict(note={"anyOf": [{"not": {}}, text(maxLength=8)]}),
    "zod tuple": {"type": "array", "items": [TEXT, WHOLE], "minItems": 2, "maxItems": 2} | DRAFT_7,
    "zod intersection": {"allOf": [thing(a=WHOLE), thing(b=FLAG)]} | DRAFT_7,
    "zod safe integer": strict(n=WHOLE | {"minimum": -9007199254740991, "maximum": 9007199254740991}),
    "zod shared part": strict(start=thing(x=WHOLE), end=ref("start", "properties")),
    "zod cuid and emoji": strict(id=text(format="cuid", pattern=r"^[cC][^\s-]{8,}$"), face=text(pattern=r"^(\p{Extended_Pictographic}|\p{Emoji_Component})+$")),
    "zod steps": strict(price={"type": "number", "multipleOf": 0.01, "exclusiveMinimum": 0, "maximum": 9}),
    "zod nullable": strict(name={"type": ["string", "null"], "maxLength": 9}, any={}),
    "openapi inheritance": {"allOf": [component("Base"), thing(name=text(maxLength=9))]} | COMPONENTS,
    "openapi one of": {"oneOf": [component("Cat"), component("Dog")]} | COMPONENTS,
    "openapi nullable": thing(id=WHOLE | {"format": "int64", "nullable": True, "example": 3, "x-internal": True}),
    "openapi old bounds": thing(n={"type": "number", "format": "double", "minimum": 0, "exclusiveMinimum": True, "maximum": 5}),
    "openapi bytes": thing(data=text(format="byte", maxLength=8), link=text(format="uri-reference", maxLength=12)),
    "openapi either": thing(["a", "b"], a=WHOLE, b=WHOLE) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
    "openapi extensions": thing(id=WHOLE) | {"patternProperties": {"^x-": TEXT}, "additionalProperties": False},
    "openapi remote part": thing(owner={"$ref": "common.yaml#/components/schemas/User"}),
    "openapi condition": thing(["zip"], land=text(enum=["us", "no"]), zip=WHOLE) | {"if": {"properties": {"land": {"const": "us"}}}, "then": {"required": ["zip"]}},
    "openapi some fields": thing(["a", "b", "c"], a=WHOLE, b=WHOLE, c=WHOLE) | {"minProperties": 2},
    "mcp no arguments": {"type": "object", "properties": {}},
    "mcp no type": {"properties": {"path": text(maxLength=9)}, "required": ["path"]},
    "mcp headers": thing(["headers"], url=text(format="url", maxLength=20), headers={"type": "object", "additionalProperties": TEXT}),
    "mcp dependencies": thing(["port"], host=text(format="hostname", maxLength=9), port=WHOLE) | {"dependencies": {"host": ["port"]}},
    "mcp contains": listed(WHOLE, contains={"const": 1}, maxItems=3),
    "mcp huge limits": thing(body=text(maxLength=2**31 - 1), rows=listed(WHOLE, maxItems=10**7)),
    "mcp undeclared need": {"type": "object", "properties": {"a": WHOLE}, "required": ["a", "b"]},
    "mcp old need": {"type": "object", "properties": {"a": WHOLE | {"required": True}}},
    "mcp back reference": thing(pair=text(pattern=r"^(\w)\1$", maxLength=2)),
    "mcp closed late": {"allOf": [thing(a=WHOLE)], "properties": {"b": FLAG}, "unevaluatedProperties": False},
}  # fmt: skip
