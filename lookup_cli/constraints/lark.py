"""Writing a grammar in llguidance's Lark, where a model's control tokens are not text."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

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
