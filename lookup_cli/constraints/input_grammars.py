"""A custom tool's grammar, in Lark or as a regex, turned into one pattern for its input.

A call holds that input as a string, which most tool syntaxes escape. A schema's `pattern` is
enforced through such escapes, and a grammar is not. Rules that nest are written out to a bounded
depth, so the pattern may allow less than the grammar, and never more.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from cache_formats.support.errors import FieldError
from lookup_cli.base.limits import check_time

_MAX_NESTING = 24  # Rules within rules, of those that reach themselves.
_MAX_LEVELS = 100  # Of rules and groups within each other.
_ENOUGH_CHARACTERS, _MAX_CHARACTERS = 20_000, 1 << 20
_STRING, _REGEX = r'"(?:[^"\\\n]|\\.)*+"i?', r"/(?:[^/\\\n]|\\.)++/[imslux]*"
# A quote that is never closed takes the rest of its line, or each would be tried again.
_TOKEN = re.compile(
    rf'[ \t\r]+|(?://|#).*|({_STRING}|{_REGEX}|\n|%?[A-Za-z_]\w*|\d+|\.\.|->|["/].*|.)'
)
_DECIMAL, _EXPONENT = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)", "[eE][+-]?[0-9]+"
_FLOAT = f"(?:[0-9]+{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"(?:{_FLOAT}|[0-9]+)",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "SQL_COMMENT": r"--[^\n]*",
}


class _Name(NamedTuple):
    name: str


class _Item(NamedTuple):
    atom: "str | _Name | _Choices"  # A string is a regex.
    repeat: str = ""


_Choices = list[list[_Item]]


def pattern_of(form: Mapping[str, Any], tool: str) -> str:
    syntax, text = form.get("syntax"), form.get("definition")
    try:
        if not isinstance(text, str) or syntax not in ("lark", "regex"):
            raise ValueError("it needs a definition, and the syntax lark or regex")
        inner = (
            _Grammar(text).pattern() if syntax == "lark" else re.sub(r"\A\^|(?<!\\)\$\Z", "", text)
        )
    except ValueError as error:
        raise FieldError("tools", f"the grammar of {tool[:128]!r} is not read: {error}") from None
    return f"^(?:{inner})$"


class _Grammar:
    def __init__(self, text: str) -> None:
        self._tokens: list[str] = []  # The next is the last.
        for token in filter(None, reversed(_TOKEN.findall(text + "\n"))):
            if token != "\n" or self._tokens[-1:] != ["|"]:  # A rule goes on at a line's first bar.
                self._tokens.append(token)
        self._rules: dict[str, _Choices] = {}
        self._ignored: _Choices = []
        while self._tokens:
            self._read_line()
        self._known: dict[tuple[str, int, bool], str | None] = {}
        self._open: list[str] = []
        self._recursive: set[str] = set()
        self._size, self._gap = 0, ""

    def pattern(self) -> str:
        if self._ignored:
            self._gap = f"{self._choices(self._ignored, 0, True, 0)}*"
        best = None
        for depth in range(_MAX_NESTING + 1):
            self._size, self._known = 0, {}
            try:
                found = self._rule("start", depth, False, 0)
            except ValueError:
                if best is None:
                    raise
                break
            if (
                best
                and found
                and ((found == best and not self._recursive) or len(found) > _ENOUGH_CHARACTERS)
            ):
                break
            best = found or best
        if best is None:
            raise ValueError("no text fits it")
        return best + self._gap

    def _rule(self, name: str, depth: int, is_terminal: bool, level: int) -> str | None:
        """Return None if the rule cannot end within `depth`."""
        if name not in self._rules:
            raise ValueError(f"{name[:60]} is not defined")
        if name in self._open:
            self._recursive.add(name)
            if (depth := depth - 1) < 0:
                return None
        if (key := (name, depth, is_terminal)) not in self._known:
            self._open.append(name)
            choices = _without_tail_calls(name, self._rules[name])
            found = self._choices(choices, depth, is_terminal, level)
            self._open.pop()
            if found is None:  # With other rules open, it may have more depth left.
                return None
            self._known[key] = found
        return self._known[key]

    def _choices(self, choices: _Choices, depth: int, is_terminal: bool, level: int) -> str | None:
        if level > _MAX_LEVELS:
            raise ValueError(f"it is past the limit of {_MAX_LEVELS} levels")
        ways = []
        for items in choices:
            parts = [self._item(item, depth, is_terminal, level + 1) for item in items]
            if None not in parts:
                ways.append("".join(filter(None, parts)))
        return f"(?:{'|'.join(ways)})" if ways else None

    def _item(self, item: _Item, depth: int, is_terminal: bool, level: int) -> str | None:
        check_time()
        atom, found, is_token = item.atom, None, True
        if isinstance(atom, str):
            found = atom
        elif isinstance(atom, _Name):
            is_token = atom.name.isupper()
            found = self._rule(atom.name, depth, is_terminal or is_token, level)
        else:
            found, is_token = self._choices(atom, depth, is_terminal, level), False
        self._size += 1 + len(found or "") * (not isinstance(atom, list))
        if self._size > _MAX_CHARACTERS:
            raise ValueError(f"written out, it is past the limit of {_MAX_CHARACTERS:,} characters")
        if found is None:
            return "" if item.repeat.startswith(("?", "*", "{0")) else None
        found = self._gap * (is_token and not is_terminal) + found
        return f"(?:{found}){item.repeat}" if item.repeat else found

    def _read_line(self) -> None:
        if self._takes("%import"):
            self._read_import()
        elif self._takes("%ignore"):
            self._ignored += self._read_choices(0)
        elif self._tokens[-1] != "\n":
            self._takes("?", "!")
            name = self._take(r"[A-Za-z_].*")
            if self._takes("."):  # A priority only chooses among parses.
                self._take(r"\d+")
            self._take(":")
            self._rules[name] = self._read_choices(0)
        self._take("\n")

    def _read_import(self) -> None:
        self._take("common")
        names = []
        if self._take(r"\.|\(") == ".":
            names.append(
                (name := self._take(".+"), self._take(".+") if self._takes("->") else name)
            )
        else:
            while not self._takes(")"):
                names.append((name := self._take(".+"), name))
                self._takes(",")
        for name, alias in names:
            if name not in _COMMON:
                raise ValueError(f"common.{name[:60]} is not known")
            self._rules[alias] = [[_Item(_COMMON[name])]]

    def _read_choices(self, level: int) -> _Choices:
        if level > _MAX_LEVELS:
            raise ValueError(f"it is past the limit of {_MAX_LEVELS} levels")
        choices: _Choices = [[]]
        while self._tokens[-1] not in ("\n", ")", "]"):
            if self._takes("|"):
                choices.append([])
            elif self._takes("->"):
                self._take(".+")
            else:
                choices[-1].append(_Item(self._read_atom(level), self._read_repeat()))
        return choices

    def _read_atom(self, level: int) -> "str | _Name | _Choices":
        token = self._take(rf"{_STRING}|{_REGEX}|[A-Za-z_].*|\(|\[")
        if token in "([":
            inner = self._read_choices(level + 1)
            self._take(r"\)" if token == "(" else r"\]")
            return inner if token == "(" else [*inner, []]
        if token[0] == "/":
            body, _, flags = token[1:].rpartition("/")
            return f"(?{''.join(flag for flag in 'is' if flag in flags)}:{body})"
        if token[0] != '"':
            return _Name(token)
        if self._takes(".."):
            return f"[{_literal(token)}-{_literal(self._take(_STRING))}]"
        return f"(?i:{_literal(token[:-1])})" if token[-1] == "i" else _literal(token)

    def _read_repeat(self) -> str:
        if self._takes("~"):
            least = self._take(r"\d+")
            most = self._take(r"\d+") if self._takes("..") else least
            return f"{{{least},{most}}}"
        if self._takes("{"):
            counts = "".join(iter(lambda: self._take(r"\d+|,|\}"), "}"))
            return f"{{{'0' * counts.startswith(',')}{counts}}}"
        return self._takes("?", "*", "+")

    def _takes(self, *wanted: str) -> str:
        return self._tokens.pop() if self._tokens[-1] in wanted else ""

    def _take(self, pattern: str) -> str:
        if not re.fullmatch(pattern, self._tokens[-1]):
            raise ValueError(f"{self._tokens[-1][:60]!r} is unexpected, or not supported")
        return self._tokens.pop()


def _without_tail_calls(name: str, choices: _Choices) -> _Choices:
    """`a: a x | y a | z` is `y* z x*`, which needs no depth."""
    itself = [_Item(_Name(name))]
    after = [items[1:] for items in choices if items[:1] == itself]
    before = [items[:-1] for items in choices if items[:1] != itself and items[-1:] == itself]
    rest = [items for items in choices if itself not in (items[:1], items[-1:])]
    return [[_Item(before, "*"), _Item(rest), _Item(after, "*")]] if after or before else choices


def _literal(quoted: str) -> str:
    text = json.loads(re.sub(r"\\\\|\\x", lambda m: m[0].replace("x", "u00"), quoted), strict=False)
    return "".join(c if c.isalnum() or c > "\x7f" else f"\\x{ord(c):02x}" for c in str(text))
