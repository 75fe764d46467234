"""Showing one answer: its text as it comes, then one line of figures."""

import os
import sys
from dataclasses import dataclass
from typing import Any

from cache_formats.tables import Tokens
from lookup_cli.chat.parsing.splitting import Piece, Splitter
from lookup_cli.cli.report.answers import (
    DIM,
    AnswerPrinter,
    check_line,
    differs,
    style_of,
    summary_of,
    wants_colour,
)
from lookup_cli.cli.report.progress import PrefillProgress
from lookup_cli.cli.report.terminal import note, printable, quiet_note
from lookup_cli.constraints.structure import Tools
from lookup_cli.engine.answer import Answer
from lookup_cli.engine.events import Progress, Token
from lookup_cli.engine.generation import Generation
from lookup_cli.engine.session import Session, check_against_plain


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
            from lookup_cli.cli.chat.typesetting import Typesetter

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


@dataclass
class Presenter:
    session: Session
    colour: str
    as_json: bool
    check: bool
    in_chat: bool
    shows_prompts: bool = False
    has_failed: bool = False  # Whether an answer was invalid, or --check found a difference.
    _said_caveat: bool = False

    def show_prompt(self, tokens: Tokens) -> None:
        if self.shows_prompts and not self.as_json:
            AnswerPrinter(colour=False).write(self.session.model.tokenizer.decode(tokens))

    def show(self, generation: Generation) -> dict[str, Any]:
        """Stream the answer, and save what it taught, however it ends. Return its JSON."""
        display = AnswerDisplay(
            generation.answer, self.colour, in_chat=self.in_chat and not self.as_json
        )
        progress = PrefillProgress()
        try:
            for event in generation:
                if isinstance(event, Progress):
                    progress.show(str(event), is_last=event.num_done == event.num_prompt)
                elif isinstance(event, Token) and not self.as_json:
                    display.write(event)
        except KeyboardInterrupt:
            progress.clear()
            display.close()
            self._summarize(generation.answer.as_json())
            raise
        finally:
            progress.clear()
            generation.abort()
            self.session.save()
        display.close()
        result = generation.answer.as_json()
        self._summarize(result)
        if self.check:
            model, tokens = self.session.model, generation.answer.tokens
            result["check"] = check_against_plain(model, generation.request, tokens)
            note(check_line(result["check"]))
        self.has_failed |= bool(result.get("invalid")) or differs(result)
        return result

    def _summarize(self, result: dict[str, Any]) -> None:
        caveat = None if self._said_caveat else result["inexact"]
        self._said_caveat = self._said_caveat or bool(caveat)
        quiet_note(summary_of(result) + (f"; may differ from plain: {caveat}" if caveat else ""))
        if cause := result.get("invalid"):
            note(f"Warning: {cause}.")
