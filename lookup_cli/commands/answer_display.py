"""What of an answer is shown where, and in which style."""

import os
import sys

from lookup_cli.chat.splitting import Piece, Splitter
from lookup_cli.constraints.structure import Tools
from lookup_cli.engine.answer import Answer
from lookup_cli.engine.events import Token
from lookup_cli.report.answers import DIM, AnswerPrinter, style_of, wants_colour
from lookup_cli.report.terminal import printable


class AnswerDisplay:
    """A terminal gets the reasoning dimmed, without its marks. A pipe gets the raw text.

    Under a schema or a grammar a pipe gets the content alone, which a program can parse.
    """

    def __init__(self, answer: Answer, colour: str, *, in_chat: bool) -> None:
        self._has_colour, self._is_terminal = wants_colour(colour), sys.stdout.isatty()
        self._printer, self._in_chat = AnswerPrinter(self._has_colour), in_chat
        is_structured = answer.structure and not isinstance(answer.structure, Tools)
        splits = self._is_terminal or is_structured
        self._splitter = Splitter(answer.form) if splits else None
        self._kind: str | None = None
        self._typesetter = None
        if in_chat and self._is_terminal:
            from lookup_cli.commands.typesetting import Typesetter

            # `-co on` asks for the colours of drafting everywhere.
            self._typesetter = Typesetter(self._printer.write, _width, highlights=colour == "auto")

    def write(self, token: Token) -> None:
        pieces = (
            self._splitter.push(token.text) if self._splitter else [Piece("content", token.text)]
        )
        for piece in pieces:
            self._show(piece, style_of(token.source))

    def close(self) -> None:
        for piece in self._splitter.finish() if self._splitter else ():
            self._show(piece, None)
        if self._typesetter:
            self._typesetter.flush()
        self._printer.end_line(even_in_a_pipe=self._in_chat)

    def _show(self, piece: Piece, style: str | None) -> None:
        kind, text = piece
        if kind == "reasoning" and not self._is_terminal:
            return
        is_marked = self._has_colour  # Without dim text, words set the reasoning apart.
        if kind != self._kind:
            heading = "Reasoning: " if kind == "reasoning" and not is_marked else ""
            heading = "Answer: " if self._kind == "reasoning" and not is_marked else heading
            self._write("\n\n" * bool(self._kind) + heading, None)
            self._kind = kind
        self._write(text, DIM if kind == "reasoning" else style)

    def _write(self, text: str, style: str | None) -> None:
        if self._typesetter:
            self._typesetter.write(printable(text, keep="\n\t"), style)
        else:
            self._printer.write(text, style)


def _width() -> int:
    return os.get_terminal_size(sys.stdout.fileno()).columns or 80
