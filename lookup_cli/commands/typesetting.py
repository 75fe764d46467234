"""A chat's answer on a terminal: prose wraps between words, and code keeps its lines."""

import re
from collections.abc import Callable

from prompt_toolkit.utils import get_cwidth

from lookup_cli.chat.code_blocks import Fence
from lookup_cli.report.highlighting import Highlighter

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
