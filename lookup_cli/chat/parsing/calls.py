"""Parsing the tool calls in an answer while it streams, in any syntax that syntaxes.py lists.

Whatever the syntax, arguments come out as JSON text, and each character is read about once.
"""

import contextlib
import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from lookup_cli.chat.parsing.scanning import Scanner, Waiting
from lookup_cli.chat.parsing.syntaxes import (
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
)

Kinds = Callable[[str, str], Collection[str]]  # The JSON types that a tool's argument may have.

_JSON = json.JSONDecoder(strict=False)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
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


class Said(NamedTuple):
    kind: str  # "name" starts a call, "arguments" goes on with it, and "remark" is text after it.
    text: str


class CallReader:
    """A recursive-descent parser. Its methods raise ValueError where the text does not match."""

    def __init__(self, syntax: Syntax, triggers: Sequence[str], kinds: Kinds) -> None:
        self._syntax, self._triggers, self._kinds = syntax, triggers, kinds
        self._scanner, self._said = Scanner(), list[Said]()
        self._name, self._arguments = "", list[str]()
        self.calls: list[Call] = []
        self.num_closed = 0  # The calls that their closing has followed.
        self.is_broken = False
        self._parsing = self._parse()

    def push(self, text: str, *, is_last: bool = False) -> list[Said]:
        """Take more of the text from the first call on, and return what it says."""
        if not self.is_broken:
            self._scanner.add(text, is_last=is_last)
            try:
                next(self._parsing, None)
            except (ValueError, RecursionError):
                self.is_broken = True
        said, self._said = self._said, []
        return said

    def _parse(self) -> Waiting[None]:
        """Read runs of calls, each between an opening and a closing, and what follows each."""
        scanner, syntax = self._scanner, self._syntax
        resumptions = [part for part in parts(syntax.between) if not is_optional(part)][:1]
        while not (yield from scanner.is_at_the_end()):
            yield from self._match(parts(syntax.opening))
            if not (yield from self._listed(syntax.call, ARGUMENTS, syntax.between, self._call)):
                raise ValueError(syntax.call)
            yield from self._match(parts(syntax.closing))
            self.num_closed, pieces = len(self.calls), list[str]()
            yield from scanner.up_to(self._triggers, pieces.append, may_end=True)
            remark = "".join(pieces).strip()
            if any(map(remark.startswith, resumptions)):
                raise ValueError(remark)
            self._said += [Said("remark", remark)] if remark else []

    def _listed(
        self,
        pattern: str,
        blank: str,
        between: str,
        read: Callable[[dict[str, str], list[str], int], Waiting[None]],
    ) -> Waiting[int]:
        """Read items of a pattern, and return their number. An item is certain from `blank` on."""
        pieces, count = parts(pattern), 0
        head, tail = pieces[: pieces.index(blank)], pieces[pieces.index(blank) + 1 :]
        while True:
            found: dict[str, str] | None = None
            with self._scanner.attempt():
                found = yield from self._match([*parts(between if count else ""), *head])
            if found is None:
                return count
            yield from read(found, tail, count)
            count += 1

    def _match(self, pieces: list[str]) -> Waiting[dict[str, str]]:
        """Consume a pattern's parts, and return the word in each of its blanks."""
        scanner, found = self._scanner, {}
        for part, following in zip(pieces, [*pieces[1:], ""], strict=False):
            if is_optional(part):
                yield from scanner.skip(part[1:-1])
            elif part == KEY:
                found[part] = yield from scanner.take(
                    rf"[^\n<{re.escape(following[0])}()\[\]{{}},]{{1,256}}"
                )
            elif part.startswith("$"):
                found[part] = yield from scanner.take(WORD)
            elif not (yield from scanner.skip(part)):
                raise ValueError(part)
        return found

    def _call(self, found: dict[str, str], tail: list[str], _number: int) -> Waiting[None]:
        self._name, self._arguments = found[NAME], []
        self._said.append(Said("name", self._name))
        yield from self._object() if self._syntax.notation else self._json()
        arguments = _JSON.decode("".join(self._arguments))
        yield from self._match(tail)
        self.calls.append(Call(self._name, arguments))

    def _object(self) -> Waiting[None]:
        self._write("{")
        yield from self._listed(self._notation.pair, VALUE, self._notation.between, self._pair)
        self._write("}")

    def _pair(self, found: dict[str, str], tail: list[str], number: int) -> Waiting[None]:
        self._write(f"{', ' * bool(number)}{json.dumps(found[KEY], ensure_ascii=False)}: ")
        yield from self._value() if self._notation.quotes else self._bare_value(found, tail[0])
        yield from self._match(tail)

    def _bare_value(self, found: dict[str, str], closer: str) -> Waiting[None]:
        """Only its schema, or a flag beside it, tells whether this is a string."""
        kinds = set(self._kinds(self._name, found[KEY]))
        if IS_TEXT in found:
            kinds = {"string"} if found[IS_TEXT] == "true" else set().union(*_KINDS.values())
        if kinds <= {"string"}:
            yield from self._string([closer])
        elif "string" not in kinds and (yield from self._scanner.is_at("[", "{")):
            yield from self._scanner.up_to([closer], self._write)
        else:
            pieces: list[str] = []
            yield from self._scanner.up_to([closer], pieces.append)
            self._write(_as_json("".join(pieces), kinds))

    def _value(self) -> Waiting[None]:
        scanner, notation = self._scanner, self._notation
        for quote in notation.quotes:
            if (yield from scanner.skip(quote)):
                yield from self._string([quote]) if len(quote) > 1 else self._python_string(quote)
                yield from scanner.skip(quote)
                return
        if notation.nests and (yield from scanner.skip("{")):
            yield from self._object()
            yield from self._match(["}"])
        elif notation.nests and (yield from scanner.skip("[")):
            self._write("[")
            is_first = True
            while not (yield from scanner.skip("]")):
                yield from self._match([] if is_first else parts(notation.between))
                self._write("" if is_first else ", ")
                is_first = False
                yield from self._value()
            self._write("]")
        else:
            yield from self._json()

    def _string(self, closers: list[str]) -> Waiting[None]:
        self._write('"')
        yield from self._scanner.up_to(closers, self._write_escaped)
        self._write('"')

    def _python_string(self, quote: str) -> Waiting[None]:
        """Templates escape nothing, so a quote ends a string only before a comma or a `)`."""

        def write(text: str) -> None:
            self._write_escaped(
                re.sub(r"""\\([\\'"nrt])""", lambda m: _ESCAPES.get(m[1], m[1]), text)
            )

        self._write('"')
        while True:
            yield from self._scanner.stream(rf"(?:[^{quote}\\]+|\\(?s:.))*", write, unsure="\\")
            if (yield from self._scanner.is_at(f"{quote},", f"{quote})")):
                return self._write('"')
            yield from self._match([quote])
            write(quote)

    def _json(self) -> Waiting[None]:
        """Pass one JSON value through. The whole of the arguments is checked afterwards."""
        scanner, depth = self._scanner, 0
        yield from scanner.stream(r"\s*", lambda _: None)
        if not (yield from scanner.is_at('"', "[", "{")):
            word = yield from scanner.take(r"[\w.+-]+")
            return self._write(_PYTHON_WORDS.get(word, word))
        while True:
            self._write(mark := (yield from scanner.one()))
            if mark == '"':
                yield from scanner.stream(r'(?:[^"\\]+|\\(?s:.))*', self._write, unsure="\\")
                self._write((yield from scanner.one()))
            depth += (mark in "[{") - (mark in "]}")
            if not depth:
                return None
            yield from scanner.stream(r'[^"\[\]{}]*', self._write)

    def _write(self, text: str) -> None:
        if text:
            self._arguments.append(text)
            self._said.append(Said("arguments", text))

    def _write_escaped(self, text: str) -> None:
        self._write(json.dumps(text, ensure_ascii=False)[1:-1])

    @property
    def _notation(self) -> Notation:
        assert self._syntax.notation
        return self._syntax.notation


def _as_json(text: str, kinds: set[str]) -> str:
    """Return a bare value as JSON: a string, unless it spells a value of one of `kinds`."""
    with contextlib.suppress(ValueError, RecursionError):
        word = _PYTHON_WORDS.get(text.strip(), text.strip())
        if _KINDS[type(_JSON.decode(word))] & kinds:
            return word
    return json.dumps(text, ensure_ascii=False)
