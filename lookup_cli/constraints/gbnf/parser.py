"""Parsing llama.cpp's GBNF into plain rules over bytes and tokens."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from cache_formats.support.errors import InputError
from lookup_cli.base.limits import check_time
from lookup_cli.constraints.structure import Grammar
from lookup_cli.llama.tokenizer import Tokenizer

MAX_NESTING = 100
MAX_REPEATS = 2000  # As in llama.cpp, a larger upper bound means that there is none.
MAX_SYMBOLS = 500_000  # With all repetitions written out.

Ranges = list[tuple[int, int]]  # Both ends are included.

_SPACE = re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*+")
_SYMBOL = re.compile(
    rf"""(?P<head>[A-Za-z0-9-]++){_SPACE.pattern}::=
    | (?P<name>[A-Za-z0-9-]+)
    | "(?P<literal>(?:[^"\\]|\\.)*+)"
    | \[(?P<characters>(?:[^]\\]|\\.)*+)\]
    | (?P<token>!?<[^>]*>)
    | (?P<repeat>[*+?]|\{{[^}}]*\}})
    | (?P<mark>[()|.])
    | (?P<end>\Z)""".replace("#", r"\#"),
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_CHARACTERS = re.compile(_CHARACTER, re.DOTALL)
_RANGES = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n", **{mark: mark for mark in '\\"[]-'}}
# All characters but NUL and the surrogates, by their length in UTF-8.
_TEXT: Ranges = [(1, 0x7F), (0x80, 0x7FF), (0x800, 0xD7FF), (0xE000, 0xFFFF), (0x10000, 0x10FFFF)]


class TokenRule(NamedTuple):
    """`<think>`, `<[7,10-12]>`, or with `!` in front any token but those."""

    ids: tuple[tuple[int, int], ...]
    is_negated: bool

    def matches(self, token: int) -> bool:
        return any(first <= token <= last for first, last in self.ids) != self.is_negated


Terminal = frozenset[int] | TokenRule  # A set of bytes, or of tokens.
Symbols = list[int]  # A rule's number, or `~number` for a terminal.


class Rules(NamedTuple):
    alternatives: list[list[Symbols]]  # For each rule. The first rule is `root`.
    terminals: list[Terminal]


def parse_gbnf(grammar: Grammar, tokenizer: Tokenizer) -> Rules:
    return _Parser(grammar, tokenizer).parse()


class _Parser:
    """Recursive descent. Groups, repetitions and character classes become rules of their own."""

    def __init__(self, grammar: Grammar, tokenizer: Tokenizer) -> None:
        self._where, self._text, self._tokenizer = grammar.where, grammar.text, tokenizer
        self._rules: list[list[Symbols]] = []
        self._named: dict[str, int] = {}
        self._terminals: dict[Terminal, int] = {}
        self._classes: dict[str, int] = {}
        self._num_symbols = 0
        self._kind = self._value = ""
        self._start = self._end = 0

    def parse(self) -> Rules:
        self._rule_named("root")
        self._advance()
        while self._kind != "end":
            if self._kind != "head":
                raise self._error("expected a rule, such as `root ::= ...`")
            rule = self._rule_named(self._value)
            self._advance()
            self._rules[rule] = self._alternatives(0)
        for name, rule in self._named.items():
            if not self._rules[rule]:
                raise InputError(f"{self._where}: is not a valid grammar: has no rule {name!r:.60}")
        return Rules(self._rules, list(self._terminals))

    def _alternatives(self, depth: int) -> list[Symbols]:
        choices = [self._sequence(depth)]
        while (self._kind, self._value) == ("mark", "|"):
            self._advance()
            choices.append(self._sequence(depth))
        return choices

    def _sequence(self, depth: int) -> Symbols:
        symbols = []
        while (item := self._item(depth)) is not None:
            self._advance()
            while self._kind == "repeat":
                item = self._repeated(item)
                self._advance()
            symbols += item
        return symbols

    def _item(self, depth: int) -> Symbols | None:
        """Return None where the sequence ends."""
        match self._kind, self._value:
            case "name", name:
                return [self._rule_named(name)]
            case "literal", text:
                return [self._character(spelled) for spelled in _CHARACTERS.findall(text)]
            case "characters", text:
                return [self._character_class(text)] if text not in ("", "^") else []
            case "mark", ".":
                return [self._character_class(r"^\x00")]
            case "token", text:
                return [self._terminal(self._token_rule(text))]
            case "mark", "(":
                if depth >= MAX_NESTING:
                    limit = f"the limit of {MAX_NESTING} levels"
                    raise InputError(f"{self._where}: is nested deeper than {limit}")
                self._advance()
                group = self._new_rule(self._alternatives(depth + 1))
                if (self._kind, self._value) != ("mark", ")"):
                    raise self._error("expected `)`")
                return [group]
        return None

    def _repeated(self, item: Symbols) -> Symbols:
        """`x{1,3}` becomes `x a`, with `a ::= x b |` and `b ::= x |`."""
        text = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}.get(self._value, self._value)
        found = re.fullmatch(r"\{([0-9]{1,19})(,([0-9]{1,19})?)?\}", _SPACE.sub("", text))
        if not found:
            raise self._error("expected a repetition, such as {2,5}")
        least = int(found[1])
        most = int(found[3] or MAX_REPEATS + 1) if found[2] else least
        if least > min(most, MAX_REPEATS):
            raise self._error(f"the least count is above the most, or the limit of {MAX_REPEATS}")
        self._num_symbols += least + (2 if most > MAX_REPEATS else 2 * (most - least))
        if self._num_symbols > MAX_SYMBOLS:
            raise self._error(f"its repetitions are past the limit of {MAX_SYMBOLS:,} symbols")
        symbol = item[0] if len(item) == 1 else self._new_rule([item])
        optional: Symbols = []
        if most > MAX_REPEATS:
            optional = [self._new_rule([[symbol, len(self._rules)], []])]
        else:
            for _ in range(most - least):
                optional = [self._new_rule([[symbol, *optional], []])]
        return [symbol] * least + optional

    def _character(self, spelled: str) -> int:
        if (key := f'"{spelled}') not in self._classes:
            self._classes[key] = self._symbol_for([(self._code(spelled),) * 2])
        return self._classes[key]

    def _character_class(self, text: str) -> int:
        if (key := f"[{text}") not in self._classes:
            pairs = _RANGES.findall(text.removeprefix("^"))
            ranges = [(self._code(low), self._code(high or low)) for low, high in pairs]
            self._classes[key] = self._symbol_for(_complement(ranges) if text[0] == "^" else ranges)
        return self._classes[key]

    def _symbol_for(self, ranges: Ranges) -> int:
        """Return a symbol that matches the UTF-8 of these characters."""
        clipped = ((max(a, low), min(b, high)) for a, b in ranges for low, high in _TEXT)
        forms = [form for first, last in clipped for form in _utf8_forms(first, last)]
        ascii_bytes = frozenset(byte for form in forms if len(form) == 1 for byte in form[0])
        longer = [[self._terminal(frozenset(part)) for part in f] for f in forms if len(f) > 1]
        single = self._terminal(ascii_bytes)
        return self._new_rule([[single]] * bool(ascii_bytes) + longer) if longer else single

    def _code(self, spelled: str) -> int:
        if len(spelled) > 2:
            return int(spelled[2:], 16)
        if len(spelled) == 2 and spelled[1] not in _ESCAPES:
            raise self._error(f"unknown escape {spelled}")
        return ord(spelled if len(spelled) == 1 else _ESCAPES[spelled[1]])

    def _token_rule(self, text: str) -> TokenRule:
        spelled = text.removeprefix("!")
        if re.fullmatch(r"<\[[0-9]{1,10}(?:[-,][0-9]{1,10})*\]>", spelled):
            parts = ([*map(int, part.split("-"))] for part in spelled[2:-2].split(","))
            return TokenRule(tuple((ends[0], ends[-1]) for ends in parts), text != spelled)
        if len(tokens := self._tokenizer.encode(spelled[:256].encode(errors="replace"))) != 1:
            raise self._error("this is not one token of the model")
        return TokenRule(((int(tokens[0]), int(tokens[0])),), text != spelled)

    def _terminal(self, terminal: Terminal) -> int:
        return ~self._terminals.setdefault(terminal, len(self._terminals))

    def _rule_named(self, name: str) -> int:
        if name not in self._named:
            self._named[name] = self._new_rule([])
        return self._named[name]

    def _new_rule(self, alternatives: list[Symbols]) -> int:
        self._rules.append(alternatives)
        return len(self._rules) - 1

    def _advance(self) -> None:
        check_time()
        space = _SPACE.match(self._text, self._end)
        self._start = space.end() if space else self._end
        if not (symbol := _SYMBOL.match(self._text, self._start)):
            is_unclosed = self._text[self._start] in '"[<{'
            raise self._error(
                "the end of input comes before it is closed" if is_unclosed else "unexpected text"
            )
        self._kind, self._end = str(symbol.lastgroup), symbol.end()
        self._value = symbol[self._kind]

    def _error(self, cause: str) -> InputError:
        line = self._text.count("\n", 0, self._start) + 1
        found = self._text[self._start : self._start + 30].partition("\n")[0]
        place = f"line {line}, at {found!r}" if found else "at the end of input"
        return InputError(f"{self._where}: is not a valid grammar: {place}: {cause}")


def _complement(ranges: Ranges) -> Ranges:
    gaps, start = [], 0
    for first, last in sorted(pair for pair in ranges if pair[0] <= pair[1]):
        gaps.append((start, first - 1))
        start = max(start, last + 1)
    return [*gaps, (start, _TEXT[-1][1])]


def _utf8_forms(first: int, last: int) -> Iterator[list[range]]:
    """Split characters, which are of one length in UTF-8, into runs with a range for each byte.

    U+00E9 to U+0101 gives C3 A9-BF, and then C4 80-81.
    """
    if first > last:
        return
    for bits in range(6, 6 * len(chr(first).encode()), 6):
        low = (1 << bits) - 1
        if first >> bits != last >> bits and (first & low or ~last & low):
            cut = (first | low) + 1 if first & low else last & ~low
            yield from _utf8_forms(first, cut - 1)
            yield from _utf8_forms(cut, last)
            return
    yield [range(a, b + 1) for a, b in zip(chr(first).encode(), chr(last).encode(), strict=True)]
