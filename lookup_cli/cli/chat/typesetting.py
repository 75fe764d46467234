"""A chat's answer on a terminal: prose wraps between words, and code gets colours."""

import re
from collections.abc import Callable
from typing import Any

from prompt_toolkit.utils import get_cwidth
from pygments.lexers import TextLexer, get_lexer_by_name
from pygments.token import Comment, Keyword, Name, Number, String
from pygments.util import ClassNotFound

from lookup_cli.cli.chat.code_blocks import Fence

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


Run = tuple[str, str | None]  # Text, and its style.

_LIST_MARK = re.compile(r"[-*•]|\d{1,3}[.)]")


class Typesetter:
    """Buffers a word of prose or a line of code, and passes it to `emit` as (text, style) runs."""

    def __init__(
        self, emit: Callable[[str, str | None], None], width: Callable[[], int], *, highlights: bool
    ) -> None:
        self._emit, self._width, self._highlights = emit, width, highlights
        self._held: list[Run] = []
        self._gap, self._column, self._indent = "", 0, 0
        self._fence: Fence | None = None
        self._highlighter = Highlighter("")

    def write(self, text: str, style: str | None) -> None:
        for part in re.findall(r"\n|[ \t]+|[^ \t\n]+", text):
            if part == "\n":
                self.flush()
                self._emit("\n", None)
                self._gap, self._column, self._indent = "", 0, 0
            elif self._holds_a_line or not part.isspace():
                self._held.append((part, style))
                if not self._holds_a_line and get_cwidth(part[-1]) > 1:
                    self._flush_word()  # Chinese and Japanese have no spaces.
            else:
                self._flush_word()
                self._gap += part

    def flush(self) -> None:
        if not self._holds_a_line:
            self._flush_word()
            return
        line, fence = self._gap + self._held_text, self._fence
        runs, self._held, self._gap = [(self._gap, None), *self._held], [], ""
        if fence is None:
            self._fence = Fence.opened_by(line)
            self._highlighter = Highlighter(self._fence.language if self._fence else "")
        elif fence.is_closed_by(line):
            self._fence = None
        elif self._highlights:
            runs = self._highlighter.runs(line)
        for run in runs:
            self._emit(*run)

    @property
    def _held_text(self) -> str:
        return "".join(text for text, _ in self._held)

    @property
    def _holds_a_line(self) -> bool:
        return bool(self._fence) or (
            not self._column and self._held_text.startswith(("```", "~~~"))
        )

    def _flush_word(self) -> None:
        if not (word := self._held_text):
            return
        width, gap = self._width(), self._gap.expandtabs(4)
        if not self._column:
            hanging = len(word) + 1 if _LIST_MARK.fullmatch(word) else 0
            self._indent = min(len(gap) + hanging, width // 2)
        elif self._column + len(gap) + get_cwidth(word) > width:
            self._emit("\n", None)
            self._column, gap = 0, " " * self._indent
        for run in [(gap, None), *self._held]:
            self._emit(*run)
        self._column += len(gap) + get_cwidth(word)
        self._column = (self._column - 1) % width + 1  # The terminal breaks a very long word.
        self._held, self._gap = [], ""
