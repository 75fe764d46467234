"""The grammar of tool calls in llguidance's Lark, where a model's control tokens are not text."""

import copy
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from lookup_cli.chat.parsing.syntaxes import (
    ARGUMENTS,
    ID,
    IS_TEXT,
    KEY,
    NAME,
    VALUE,
    Notation,
    Syntax,
    is_optional,
    parts,
    python_string,
)
from lookup_cli.constraints.schema_nodes import (
    ANYTHING,
    Node,
    alternatives,
    kinds_of,
    members,
    nodes,
)
from lookup_cli.constraints.structure import Tools

ANY_TEXT = "/(?s:.*)/"
# White space is bounded, or a small model can go on with it for ever.
_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,32}", "lenient": False, "coerce_one_of": False}


def json_rule(schema: Any) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _OPTIONS})


def regex(pattern: str) -> str:
    return "/" + re.sub(r"(?s)\\.|[/\n]", lambda m: _IN_REGEX.get(m[0], m[0]), pattern) + "/"


_IN_REGEX = {"/": r"\/", "\n": r"\n"}


def one_of(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


class Lark:
    def __init__(self, controls: Mapping[str, int]) -> None:
        """`controls` are the control tokens that do not end an answer, by their spelling."""
        self._controls = controls
        spellings = map(re.escape, sorted(controls, key=len, reverse=True))
        self._pattern = re.compile(f"({'|'.join(spellings) or '(?!)'})")
        self._lines: list[str] = []
        self._named: dict[tuple[str, str], str] = {}
        self._num_rules = 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        self._num_rules += 1
        return f"rule_{self._num_rules}"

    def define(self, head: str, body: str) -> None:
        self._lines.append(f"{head}: {body}")

    def rule(self, body: str, option: str = "") -> str:
        if (body, option) not in self._named:
            self._named[body, option] = self.new_name()
            self.define(self._named[body, option] + option, body)
        return self._named[body, option]

    def literal(self, text: str) -> str:
        pieces = enumerate(self._pattern.split(text))
        spelled = (f"<[{self._controls[p]}]>" if n % 2 else _quoted(p) for n, p in pieces if p)
        return " ".join(spelled) or '""'

    def up_to(self, mark: str, text: str = ANY_TEXT) -> str:
        """Text, and then the first `mark`."""
        plain = self._pattern.split(mark)[0]
        if plain == mark:
            return self.rule(f"{text} {_quoted(mark)}", "[lazy]")
        if not plain:
            return f"{text} {self.literal(mark)}"
        name = self.new_name().upper()  # One lexeme, which the control token ends.
        self.define(name, f"{text} {_quoted(plain)}")
        return f"{name} {self.literal(mark[len(plain) :])}"

    def passages(self, marks: Collection[str]) -> str:
        """Return a rule for free text with any control tokens but those that start a mark."""
        reserved = {word for mark in marks for word in self._pattern.findall(mark)[:1]}
        ids = ",".join(str(token) for word, token in self._controls.items() if word not in reserved)
        return self.rule(f"({ANY_TEXT} <[{ids}]>)*") if ids else ""


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


_MAX_TRACKED = 64  # llguidance's limit. Further keys may come twice, or not at all.
_PYTHON_WORDS = {True: "True", False: "False", None: "None"}


def call_grammar(
    lark: Lark, syntax: Syntax, tools: Tools, schemas: Mapping[str, Node], otherwise: Node | None
) -> tuple[str, set[str]]:
    """Return the grammar, and the keywords that this syntax leaves unenforced."""
    unenforced: set[str] = set()
    blanks = {
        name: {
            ID: "/[A-Za-z0-9]{9}/",
            ARGUMENTS: _Arguments(lark, syntax.notation, schema, unenforced).pairs(schema)
            if syntax.notation
            else lark.rule(json_rule(schema)),
        }
        for name, schema in schemas.items()
    }

    def call(name: str, before: str = "", after_mark: str = "") -> str:
        pattern = (before + syntax.call).replace(NAME, name)
        return _spelled(lark, pattern[pattern.index(after_mark) + len(after_mark) :], blanks[name])

    more = f"({_spelled(lark, syntax.between, {})} {one_of(map(call, schemas))})*"
    rest = lark.rule(
        f"{'' if tools.only or tools.is_single else more} {_spelled(lark, syntax.closing, {})}"
    )
    if tools.must_call or otherwise is not None:
        ways = [f"{one_of(call(name, syntax.opening) for name in schemas)} {rest}"]
        if not tools.must_call:
            ways.append(f"{lark.literal(syntax.content_lead)} {lark.rule(json_rule(otherwise))}")
        return lark.text(one_of(ways)), unenforced
    marks = {name: syntax.triggers([name])[0] for name in schemas}
    first = one_of(f"{lark.up_to(m)} {call(name, syntax.opening, m)}" for name, m in marks.items())
    free = lark.passages(set(marks.values()))
    called, plain = f"{free} {first} {rest}", f"{free} {ANY_TEXT}"
    start = one_of([called, plain]) if tools.is_single else f"({called})* {plain}"
    return lark.text(start), unenforced


def _spelled(lark: Lark, pattern: str, blanks: Mapping[str, str]) -> str:
    return " ".join(
        f"({lark.literal(part[1:-1])})?"
        if is_optional(part)
        else blanks.get(part) or lark.literal(part)
        for part in parts(pattern)
    )


class _Arguments:
    """One tool's arguments in a notation. They may come in any order."""

    def __init__(self, lark: Lark, notation: Notation, root: Node, unenforced: set[str]) -> None:
        self._lark, self._notation, self._root = lark, notation, root
        self._unenforced = unenforced
        self._between = _spelled(lark, notation.between, {})
        self._rules: dict[int, str] = {}

    def pairs(self, node: Node) -> str:
        properties, required, others = members(self._root, node)
        pairs = [self._pair(self._lark.literal(key), value) for key, value in properties.items()]
        pairs += [] if others is None else [self._pair(r"/[\w.-]{1,128}/", others)]
        tracked = list(properties)[:_MAX_TRACKED]
        if not tracked:
            return self._lark.rule(
                f"({pairs[0]} ({self._between} {pairs[0]})*)?" if pairs else '""'
            )
        # The parameter has a bit for each key that has come.
        first, later, whole = self._lark.new_name(), self._lark.new_name(), "true"
        for bit, key in enumerate(tracked):
            whole = f"and({whole}, bit_set({bit}))" if key in required else whole
        choices = [
            f"{pair} {later}::set_bit({bit}) %if bit_clear({bit})"
            if bit < len(tracked)
            else f"{pair} {later}::_"
            for bit, pair in enumerate(pairs)
        ]
        for name, between in ((first, ""), (later, self._between)):
            listed = " | ".join(f"{between} {choice}" for choice in choices)
            self._lark.define(f"{name}::_", f'{listed} | "" %if {whole}')
        return self._lark.rule(f"{first}::0")

    def _pair(self, key: str, node: Node) -> str:
        lark, (before, after) = self._lark, self._notation.pair.split(VALUE)
        if self._notation.quotes:
            return lark.rule(f"{_spelled(lark, before, {KEY: key})} {self._value(node)}")
        closer, choices = parts(after)[0], []
        for branch in alternatives(self._root, node):
            if "string" in kinds_of(self._root, branch):
                opening = _spelled(lark, before, {KEY: key, IS_TEXT: '"true"'})
                choices.append(f"{opening} {self._text(branch, closer)}")
            if others := self._others(branch):
                opening = _spelled(lark, before, {KEY: key, IS_TEXT: '"false"'})
                choices.append(f"{opening} {one_of(others)} {lark.literal(closer)}")
        return lark.rule(f"{one_of(choices)} {_spelled(lark, after[len(closer) :], {})}")

    def _value(self, node: Node) -> str:
        if id(node) not in self._rules:
            name = self._rules[id(node)] = self._lark.new_name()
            choices = []
            for branch in alternatives(self._root, node):
                is_text = "string" in kinds_of(self._root, branch)
                choices += [self._quoted(branch, q) for q in self._notation.quotes if is_text]
                choices += self._others(branch)
            self._lark.define(name, one_of(choices))
        return self._rules[id(node)]

    def _quoted(self, node: Node, quote: str) -> str:
        if len(quote) > 1 or _listed(node):
            return f"{self._lark.literal(quote)} {self._text(node, quote)}"
        body = self._body(node, rf"[^{quote}\\]")
        return regex(f"{quote}(?:{body}){quote}" if body else python_string(quote))

    def _text(self, node: Node, closer: str) -> str:
        if listed := [value for value in _listed(node) if isinstance(value, str)]:
            return one_of(self._lark.literal(value + closer) for value in listed)
        return self._lark.up_to(closer, regex(self._body(node, "(?s:.)") or "(?s:.*)"))

    def _body(self, node: Node, character: str) -> str | None:
        limits = node.keys() & {"format", "pattern", "minLength", "maxLength"}
        if (inner := _between_anchors(node.get("pattern", ""))) is not None:
            self._unenforced |= limits - {"pattern"}
            return inner.replace(r"\d", "[0-9]")
        self._unenforced |= limits & {"format", "pattern"}
        if limits & {"minLength", "maxLength"}:
            return f"{character}{{{node.get('minLength', 0)},{node.get('maxLength', '')}}}"
        return None

    def _others(self, node: Node) -> list[str]:
        """The ways to write what is no string."""
        kinds, listed, choices = kinds_of(self._root, node) - {"string"}, _listed(node), []
        for value, word in _PYTHON_WORDS.items():
            if ("null" if value is None else "boolean") in kinds and value in (listed or [value]):
                choices.append(f'"{word}"')
        nested: dict[str, Callable[[Node], str]] = {"object": self._object, "array": self._array}
        if self._notation.nests:
            choices += [nested[kind](node) for kind in sorted(kinds & nested.keys())]
            kinds -= nested.keys()
        if kinds:
            choices.append(self._lark.rule(json_rule(self._standing_alone(node, kinds))))
        return choices

    def _object(self, node: Node) -> str:
        return f'"{{" {self.pairs(node)} "}}"'

    def _array(self, node: Node) -> str:
        self._unenforced |= node.keys() & {"prefixItems"}
        items = node.get("items") if "prefixItems" not in node else None
        item = self._value(items if isinstance(items, dict) else ANYTHING)
        least, most = node.get("minItems", 0), node.get("maxItems")
        count = f"{{{max(least - 1, 0)},{'' if most is None else max(most - 1, 1)}}}"
        more = "" if most == 1 else f"({self._between} {item}){count}"
        return '"[]"' if most == 0 else f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _standing_alone(self, node: Node, kinds: set[str]) -> Node:
        """A part of the schema, with all that it refers to."""
        whole = {"allOf": [node], "type": sorted(kinds)}
        if "$ref" not in json.dumps(node):
            return whole
        whole = copy.deepcopy(whole | {"$defs": {"root": self._root}})
        for inner in list(nodes(whole)):
            if re.match("#(/|$)", str(inner.get("$ref"))):
                inner["$ref"] = "#/$defs/root" + inner["$ref"][1:]
        return whole


def _between_anchors(pattern: str) -> str | None:
    """Return what is between ^ and $, if those hold for the whole pattern and it has no others."""
    depth, bare = 0, re.sub(r"(?s)\\.|\[\^?\]?(?:\\.|[^]\\])*+\]", "a", pattern)
    for character in bare[1:-1]:
        depth += (character == "(") - (character == ")")
        if character in "^$" or (character == "|" and not depth):
            return None
    return pattern[1:-1] if bare[:1] + bare[-1:] == "^$" else None


def _listed(node: Node) -> list[object]:
    return [node["const"]] if "const" in node else node.get("enum", [])
