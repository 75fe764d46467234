"""Showing one answer: its text as it comes, then one line of figures."""

from dataclasses import dataclass
from typing import Any

from cache_formats.tables import Tokens
from lookup_cli.commands.answer_display import AnswerDisplay
from lookup_cli.engine.checking import check_against_plain
from lookup_cli.engine.events import Progress, Token
from lookup_cli.engine.generation import Generation
from lookup_cli.engine.session import Session
from lookup_cli.report.answers import AnswerPrinter, check_line, differs, summary_of
from lookup_cli.report.progress import PrefillProgress
from lookup_cli.report.terminal import note, quiet_note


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
                    progress.show(event.num_done, event.num_prompt, event.seconds_left)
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
