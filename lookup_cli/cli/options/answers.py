"""Options that say what an answer must be like, and how it is shown."""

import os
import re
from dataclasses import dataclass, replace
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
class AnswerOptions(AnswerSettings):
    logit_bias: tuple[str, ...] = setting(
        "-l --logit-bias", "Add to a token's logit, as in 15043+1 or 15043-inf.", (), metavar="ID±X"
    )
    reasoning_effort: str | None = setting(
        "--reasoning-effort", "For the chat template: low, high and the like.", metavar="LEVEL"
    )
    reasoning_preserve: bool | None = setting(
        "--reasoning-preserve/--no-reasoning-preserve",
        "Whether earlier turns keep their reasoning.",
        usual="as the template has it",
    )
    chat_template: str | None = setting(
        "--chat-template",
        "A template in place of the model's own: Jinja, or a name of llama.cpp's such as chatml.",
        metavar="NAME|JINJA",
    )
    chat_template_file: Path | None = setting("--chat-template-file", "Likewise, from a file.")
    chat_template_kwargs: str | None = setting(
        "--chat-template-kwargs", "Variables for the template.", metavar="JSON"
    )
    chat_template_date: str | None = setting(
        "--chat-template-date",
        "The day that a template prints, so that prompts stay cached.",
        usual="today",
        metavar="YYYY-MM-DD",
    )
    stop: tuple[str, ...] = setting(
        "--stop -r --reverse-prompt", "End before this text.", (), metavar="TEXT"
    )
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

    def template(self, reading: Reading) -> "TemplateSource | None":
        path, text = self.chat_template_file, self.chat_template
        if path is None and text is None:
            return None
        if path and text:
            raise UsageError("--chat-template and --chat-template-file both give one; keep one")
        from lookup_cli.chat.templates.jinja import MAX_TEMPLATE_BYTES, Jinja, TemplateSource
        from lookup_cli.corpus.text import read_small_text

        if path:
            reading = Reading(encoding=reading.encoding)
            text = read_small_text(Input(path), MAX_TEMPLATE_BYTES, reading).decode()
        elif os.path.isfile(text or ""):
            raise UsageError("--chat-template: takes the text itself; use --chat-template-file")
        source = TemplateSource.given(text or "", str(path or "--chat-template"))
        Jinja(source)  # A bad one is refused before the model loads.
        return source

    def defaults(self, sampling: Sampling) -> "Request":
        from lookup_cli.engine.request_fields import parse_request

        given = {name: getattr(self, name) for name in AnswerSettings.settings()}
        variables = self._template_variables()
        # As a variable it would overrule a request's own choice.
        if isinstance(thinks := variables.get("enable_thinking"), bool):
            given["reasoning"] = "on" if variables.pop("enable_thinking") else "off"
            if self.reasoning not in ("auto", given["reasoning"]):
                raise UsageError(
                    f"--reasoning {self.reasoning} clashes with enable_thinking {thinks}"
                )
        given |= {"template_kwargs": variables, "logit_bias": dict(map(_bias, self.logit_bias))}
        return parse_request(given | {"sampling": sampling}, names=_FLAGS)

    def _template_variables(self) -> dict[str, object]:
        variables: dict[str, object] = {}
        if self.chat_template_kwargs is not None:
            from lookup_cli.base.json_text import parse_json

            variables = parse_json(self.chat_template_kwargs, "--chat-template-kwargs")
            if not isinstance(variables, dict):
                raise UsageError("--chat-template-kwargs: is not a JSON object")
        if self.reasoning_effort not in (None, "default"):
            variables["reasoning_effort"] = self.reasoning_effort
        if self.reasoning_preserve is not None:
            variables["preserve_reasoning"] = self.reasoning_preserve
        if self.chat_template_date is not None:
            from lookup_cli.chat.templates.jinja import DATE_VARIABLE, now_for

            variables[DATE_VARIABLE] = self.chat_template_date
            now_for(variables, "--chat-template-date")
        return variables

    def request(self, sampling: Sampling, reading: Reading) -> "Request":
        from lookup_cli.corpus.text import unescape
        from lookup_cli.engine.request_fields import parse_request

        def typed(texts: tuple[str, ...]) -> tuple[str, ...]:
            if reading.escape is False:
                return texts
            return tuple(unescape(os.fsencode(it)).decode(errors="replace") for it in texts)

        if sampling.dry_sequence_breakers:
            sampling = replace(
                sampling, dry_sequence_breakers=typed(sampling.dry_sequence_breakers)
            )
        fields: dict[str, object] = {"stop": typed(self.stop), "tool_choice": self.tool_choice}
        names = dict(_FLAGS)
        if structure := self._structure(Reading(encoding=reading.encoding)):
            field, fields[field], names[field] = structure
        return parse_request(fields, self.defaults(sampling), names)

    def _structure(self, reading: Reading) -> tuple[str, object, str] | None:
        """Return the request's field that gives the answer's form, its value, and its source."""
        from lookup_cli.base.json_text import parse_json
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


def _bias(text: str) -> tuple[int, float]:
    if not (found := re.fullmatch(r"(\d{1,9})([+-](?:\d{1,9}\.?\d*|\.\d+)|-inf)", text.lower())):
        raise UsageError(f"--logit-bias: {text!r:.60} is not an id and a bias, such as 15043-1.5")
    return int(found[1]), float(found[2])
