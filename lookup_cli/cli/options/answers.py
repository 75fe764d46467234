"""Options that say what an answer must be like, and how it is shown."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cache_formats.support.errors import InputError, UsageError
from lookup_cli.base.settings import setting
from lookup_cli.constraints.structure import MAX_STRUCTURE_BYTES
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.engine.settings import AnswerSettings
from lookup_cli.llama.settings import Sampling

if TYPE_CHECKING:
    from lookup_cli.chat.templates.jinja import TemplateSource
    from lookup_cli.engine.request import Request

_FLAGS = {"stop": "--stop", "tool_choice": "--tool-choice", "ignore_eos": "--ignore-eos"}
_FILE_FLAGS = {"-j": "-jf", "--grammar": "--grammar-file"}


@dataclass(frozen=True, kw_only=True)
class TurnOptions(AnswerSettings):
    chat_template_file: Path | None = setting(
        "--chat-template-file", "A Jinja template in place of the model's own."
    )
    chat_template_date: str | None = setting(
        "--chat-template-date",
        "The day that a template prints, so that prompts stay cached.",
        usual="today",
        metavar="YYYY-MM-DD",
    )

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

        given = {name: getattr(self, name) for name in AnswerSettings.settings()}
        if self.chat_template_date is not None:
            from lookup_cli.chat.templates.jinja import DATE_VARIABLE, now_for

            given["template_kwargs"] = {DATE_VARIABLE: self.chat_template_date}
            now_for(given["template_kwargs"], "--chat-template-date")
        return parse_request(given | {"sampling": sampling}, names=_FLAGS)


@dataclass(frozen=True, kw_only=True)
class AnswerOptions(TurnOptions):
    stop: tuple[str, ...] = setting("--stop", "End before this text.", (), metavar="TEXT")
    grammar: str | None = setting("--grammar", "A grammar to follow.", metavar="GBNF")
    grammar_file: Path | None = setting("--grammar-file")
    json_schema: str | None = setting(
        "-j --json-schema", "A JSON schema to follow.", metavar="JSON"
    )
    json_schema_file: Path | None = setting("-jf --json-schema-file")
    tools: Path | None = setting(
        "--tools", "Tools that the model can call, in OpenAI's form. They are never run."
    )
    tool_choice: str | None = setting(
        "--tool-choice", "auto, none, required or a tool's name.", usual="auto", metavar="CHOICE"
    )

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

        forms = ("grammar", "grammar_file", "json_schema", "json_schema_file", "tools")
        given = {
            self.settings()[name].flag: self.given[name] for name in forms if name in self.given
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
