"""Options that say what an answer must be like, and how it is shown."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from cache_formats.support.errors import InputError, UsageError
from lookup_cli.constraints.structure import MAX_STRUCTURE_BYTES
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.llama.settings import Sampling

if TYPE_CHECKING:
    from lookup_cli.chat.templates.jinja import TemplateSource
    from lookup_cli.engine.request import Request

_answer = partial(Option, rich_help_panel="Answer")
_FLAGS = {
    name: "--" + name.replace("_", "-")
    for name in ("stop", "reasoning", "reasoning_budget", "tool_choice", "ignore_eos")
}
_FILE_FLAGS = {"-j": "-jf", "--grammar": "--grammar-file"}


@dataclass(frozen=True)
class TurnOptions:
    max_tokens: Annotated[
        int,
        _answer(
            "-n",
            "--predict",
            "--n-predict",
            metavar="N",
            help="Most tokens to generate. -1 is no limit.",
        ),
    ] = -1
    reasoning: Annotated[
        str,
        _answer(
            "-rea",
            "--reasoning",
            metavar="on|off|auto",
            help="Whether the model reasons first. auto leaves it to the chat template.",
        ),
    ] = "auto"
    reasoning_budget: Annotated[
        int,
        _answer(
            "--reasoning-budget", metavar="N", help="Most tokens of reasoning. -1 is no limit."
        ),
    ] = -1
    chat_template_file: Annotated[
        Path | None,
        _answer(
            "--chat-template-file",
            metavar="FILE",
            help="A Jinja template in place of the model's own.",
        ),
    ] = None
    chat_template_date: Annotated[
        str | None,
        _answer(
            "--chat-template-date",
            metavar="YYYY-MM-DD",
            help="The day that a template prints, so that prompts stay cached. [default: today]",
        ),
    ] = None

    def template(self, reading: Reading) -> "TemplateSource | None":
        if (path := self.chat_template_file) is None:
            return None
        from lookup_cli.chat.templates.jinja import MAX_TEMPLATE_BYTES, Jinja, TemplateSource
        from lookup_cli.corpus.text import read_small_text

        text = read_small_text(Input(path), MAX_TEMPLATE_BYTES, Reading(encoding=reading.encoding))
        if b"messages" not in text:
            raise InputError(f"{path}: never reads `messages`, so it is not a chat template")
        source = TemplateSource(text.decode(), str(path))
        Jinja(source)  # A bad one is refused before the model loads.
        return source

    def defaults(self, sampling: Sampling) -> "Request":
        from lookup_cli.engine.request_fields import parse_request

        given = {
            name: getattr(self, name) for name in ("max_tokens", "reasoning", "reasoning_budget")
        }
        if self.chat_template_date is not None:
            from lookup_cli.chat.templates.jinja import DATE_VARIABLE, now_for

            given["template_kwargs"] = {DATE_VARIABLE: self.chat_template_date}
            now_for(given["template_kwargs"], "--chat-template-date")
        return parse_request(given | {"sampling": sampling}, names=_FLAGS)


@dataclass(frozen=True)
class AnswerOptions(TurnOptions):
    stop: Annotated[
        list[str] | None,
        _answer("--stop", metavar="TEXT", help="End before this text. Repeatable."),
    ] = None
    grammar: Annotated[
        str | None, _answer("--grammar", metavar="GBNF", help="A grammar to follow.")
    ] = None
    grammar_file: Annotated[Path | None, _answer("--grammar-file", metavar="FILE")] = None
    json_schema: Annotated[
        str | None, _answer("-j", "--json-schema", metavar="JSON", help="A JSON schema to follow.")
    ] = None
    json_schema_file: Annotated[
        Path | None, _answer("-jf", "--json-schema-file", metavar="FILE")
    ] = None
    tools: Annotated[
        Path | None,
        _answer(
            "--tools",
            metavar="FILE",
            help="Tools that the model can call, in OpenAI's form. They are never run.",
        ),
    ] = None
    tool_choice: Annotated[
        str | None,
        _answer(
            "--tool-choice",
            metavar="CHOICE",
            help="auto, none, required or a tool's name. [default: auto]",
        ),
    ] = None

    def request(self, sampling: Sampling, stop: list[str], reading: Reading) -> "Request":
        from lookup_cli.engine.request_fields import parse_request

        fields: dict[str, object] = {"stop": stop, "tool_choice": self.tool_choice}
        names = dict(_FLAGS)
        if structure := self._structure(Reading(encoding=reading.encoding)):
            field, fields[field], names[field] = structure
        return parse_request(fields, self.defaults(sampling), names)

    def _structure(self, reading: Reading) -> tuple[str, object, str] | None:
        """Return the request's field that gives the answer's form, its value, and its source."""
        from lookup_cli.corpus.logs.json_records import parse_json
        from lookup_cli.corpus.text import read_small_text

        def text_of(path: Path) -> str:
            return read_small_text(Input(path), MAX_STRUCTURE_BYTES, reading).decode()

        flags = ("--grammar", "--grammar-file", "-j", "-jf", "--tools")
        values = (
            self.grammar,
            self.grammar_file,
            self.json_schema,
            self.json_schema_file,
            self.tools,
        )
        given: dict[str, Any] = {
            flag: value for flag, value in zip(flags, values, strict=True) if value is not None
        }
        if len(given) > 1:
            raise UsageError(f"{' and '.join(given)} each give the answer's form; give one")
        if self.tool_choice is not None and not self.tools:
            raise UsageError("--tool-choice chooses among tools, so it needs --tools")
        if not given:
            return None
        ((flag, value),) = given.items()
        if flag in _FILE_FLAGS and os.path.isfile(value):
            raise UsageError(f"{flag}: takes the text itself; for a file use {_FILE_FLAGS[flag]}")
        text, where = (text_of(value), str(value)) if isinstance(value, Path) else (value, flag)
        if flag.startswith("--grammar"):
            return "grammar", text, where
        if (value := parse_json(text, where)) is None:
            raise InputError(f"{where}: holds only null")
        return "tools" if self.tools else "json_schema", value, where
