"""Parsing the tool calls in an answer, in any syntax that syntaxes.py lists."""

import contextlib
import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from lookup_cli.chat.syntaxes import (
    ARGUMENTS,
    IS_TEXT,
    KEY,
    NAME,
    VALUE,
    WORD,
    Notation,
    Syntax,
    is_optional,
    parts,
    python_string,
)

Kinds = Callable[[str, str], Collection[str]]  # The JSON types that a tool's argument may have.

_JSON = json.JSONDecoder(strict=False)
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_KINDS = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
    str: set(),
}


class Call(NamedTuple):
    name: str
    arguments: Any

    def as_json(self, number: int) -> dict[str, Any]:
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": f"call_{number}", "type": "function", "function": function}


class Run(NamedTuple):
    """Consecutive tool calls, between one opening and one closing."""

    calls: list[Call]
    end: int
    is_closed: bool
    spelled: list[tuple[str, str]]  # Each call's name and JSON arguments, even if unfinished.


def read_calls(syntax: Syntax, text: str, start: int, kinds: Kinds) -> Run:
    reader, calls = _Reader(syntax, text, start, kinds), []
    with reader.attempt():
        reader.match(syntax.opening)
        calls += reader.listed(reader.call, syntax.between)
        reader.match(syntax.closing)
        # An unfinished call after the closing belongs to the next run.
        return Run(calls, reader.at, bool(calls), reader.spelled[: len(calls) or None])
    return Run(calls, len(text), False, reader.spelled)


class _Reader:
    """A recursive-descent parser. Its methods raise ValueError where the text does not match."""

    def __init__(self, syntax: Syntax, text: str, start: int, kinds: Kinds) -> None:
        self._syntax, self._text, self._kinds = syntax, text, kinds
        self.at = start
        self._name = ""
        self.spelled: list[tuple[str, str]] = []

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        start = self.at
        try:
            yield
        except (ValueError, RecursionError):
            self.at = start

    def listed(self, read: Callable[[], Any], between: str) -> list[Any]:
        items: list[Any] = []
        while True:
            with self.attempt():
                self.match(between if items else "")
                items.append(read())
                continue
            return items

    def match(self, pattern: str) -> dict[str, Any]:
        """Consume the pattern, and return the value of each of its blanks."""
        found: dict[str, Any] = {}
        pieces = parts(pattern)
        for part, following in zip(pieces, [*pieces[1:], ""], strict=False):
            if is_optional(part):
                self._skip(part[1:-1])
            elif part == ARGUMENTS:
                found[part] = self._arguments()
            elif part == VALUE:
                found[part] = self._value_of(found, following)
            elif part == KEY:
                found[part] = self._take(rf"[^\n<{re.escape(following[0])}()\[\]{{}},]{{1,256}}")
            elif part.startswith("$"):
                found[part] = self._take(WORD)
                self._name = found.get(NAME, self._name)
            elif not self._skip(part):
                raise ValueError(part)
        return found

    def call(self) -> Call:
        found = self.match(self._syntax.call)
        if self._syntax.notation:
            self.spelled.append((found[NAME], json.dumps(found[ARGUMENTS], ensure_ascii=False)))
        return Call(found[NAME], found[ARGUMENTS])

    def _arguments(self) -> Any:
        if (notation := self._syntax.notation) is None:
            self._take(r"\s*")
            start = self.at
            self.spelled.append((self._name, self._text[start:]))
            arguments = self._json()
            self.spelled[-1] = self._name, self._text[start : self.at]
            return arguments
        pairs = self.listed(lambda: self.match(notation.pair), notation.between)
        return {pair[KEY]: pair[VALUE] for pair in pairs}

    def _value_of(self, found: dict[str, Any], closer: str) -> Any:
        notation = self._syntax.notation
        assert notation
        if notation.quotes:
            return self._value(notation)
        text = self._up_to(closer)
        with contextlib.suppress(ValueError, RecursionError):
            word = text.strip()
            value = _PYTHON_WORDS[word] if word in _PYTHON_WORDS else _JSON.decode(word)
            if IS_TEXT in found:
                return text if found[IS_TEXT] == "true" else value
            if _KINDS[type(value)].intersection(self._kinds(self._name, found[KEY])):
                return value
        return text

    def _value(self, notation: Notation) -> Any:
        for quote in notation.quotes:
            if len(quote) > 1 and self._skip(quote):
                text = self._up_to(quote)
                self._skip(quote)
                return text
            if self._text.startswith(quote, self.at):
                text = self._take(python_string(quote))[1:-1]
                return re.sub(r"""\\([\\'"nrt])""", lambda m: _ESCAPES.get(m[1], m[1]), text)
        if notation.nests and self._text.startswith("{", self.at):
            return self.match("{$arguments}")[ARGUMENTS]
        if notation.nests and self._skip("["):
            items = self.listed(lambda: self._value(notation), notation.between)
            self.match("]")
            return items
        word = next(filter(self._skip, _PYTHON_WORDS), None)
        return _PYTHON_WORDS[word] if word else self._json()

    def _json(self) -> Any:
        self._take(r"\s*")
        value, self.at = _JSON.raw_decode(self._text, self.at)
        return value

    def _skip(self, literal: str) -> bool:
        is_there = self._text.startswith(literal, self.at)
        self.at += len(literal) * is_there
        return is_there

    def _take(self, pattern: str) -> str:
        if not (found := re.compile(pattern).match(self._text, self.at)):
            raise ValueError(pattern)
        self.at = found.end()
        return found[0]

    def _up_to(self, literal: str) -> str:
        start, self.at = self.at, self._text.index(literal, self.at)
        return self._text[start : self.at]
