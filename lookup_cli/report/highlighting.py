"""Colours for code that comes line by line."""

from typing import Any

from pygments.lexers import TextLexer, get_lexer_by_name
from pygments.token import Comment, Keyword, Name, Number, String
from pygments.util import ClassNotFound

_COLOURS = {
    Comment: "90",
    Keyword: "34",
    String: "33",
    Number: "35",
    Name.Function: "32",
    Name.Class: "32",
    Name.Tag: "34",
    Name.Builtin: "36",
}
_MAX_OPEN = 4000  # The most characters of an unfinished string to lex again for each line.


class Highlighter:
    def __init__(self, language: str) -> None:
        try:
            self._lexer = get_lexer_by_name(language or "text")
        except ClassNotFound:
            self._lexer = TextLexer()
        self._open = ""  # The earlier lines of a string or comment that goes on.

    def runs(self, line: str) -> list[tuple[str, str | None]]:
        """Return the line's parts, each with its terminal colour."""
        text, start = f"{self._open}{line}\n", len(self._open)
        tokens = [(kind, value) for _, kind, value in self._lexer.get_tokens_unprocessed(text)]
        if "".join(value for _, value in tokens) != text:
            return [(line, None)]
        last: Any = tokens[-1][0]
        goes_on = last in String or last in Comment.Multiline
        self._open = text if goes_on and len(text) < _MAX_OPEN else ""
        runs, at = [], 0
        for kind, value in tokens:
            runs.append((value[max(0, start - at) :].removesuffix("\n"), _colour_of(kind)))
            at += len(value)
        return runs


def _colour_of(kind: Any) -> str | None:
    return next((colour for family, colour in _COLOURS.items() if kind in family), None)
