"""Running a chat template. It comes with a downloaded file, so it runs in Jinja's sandbox."""

import copy
import json
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import SandboxedEnvironment

from cache_formats.support.errors import FieldError, InputError, one_line
from lookup_cli.base.errors import TemplateError
from lookup_cli.base.limits import check_time
from lookup_cli.llama import builtin_templates
from lookup_cli.llama.tokenizer import Tokenizer

MAX_TEMPLATE_BYTES = 1 << 20
DATE_VARIABLE = "chat_template_date"  # It stands in for today, so that prompts stay the same.


class TemplateSource(NamedTuple):
    text: str
    where: str  # The file, for messages.

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "TemplateSource":
        model = tokenizer.model
        return cls(model.metadata("tokenizer.chat_template") or "", str(model.path))

    @classmethod
    def given(cls, text: str, where: str) -> "TemplateSource":
        """`text` is Jinja, or the name of a template that llama.cpp has built in."""
        if (name := text.strip()) in builtin_templates.names():
            return cls(
                f"{{{{ builtin_template({name!r}, messages, add_generation_prompt) }}}}", where
            )
        if "messages" not in text:
            known = (
                f"; llama.cpp's are {', '.join(builtin_templates.names())}"
                if name.isprintable() and " " not in name
                else ""
            )
            raise InputError(
                f"{where}: never reads `messages`, so it is not a chat template{known}"
            )
        return cls(text, where)


class Jinja:
    def __init__(self, source: TemplateSource) -> None:
        self._where = source.where
        if not source.text.strip():
            remedy = "give --chat-template-file, or -p or -f without --chat"
            raise TemplateError(self._where, f"has no chat template; {remedy}")
        environment = _TimedSandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_template_error
        environment.globals["builtin_template"] = builtin_templates.render
        try:
            self._template = environment.from_string(source.text)
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise TemplateError(
                self._where, f"its chat template is invalid: {one_line(error)}"
            ) from error

    def render(self, variables: Mapping[str, object]) -> str:
        clock = {"strftime_now": now_for(variables).strftime}
        try:
            # Some templates change their variables.
            return self._template.render({**copy.deepcopy(variables), **clock})
        except Exception as error:  # A template is a program, and can fail in any way.
            raise TemplateError(
                self._where, f"its chat template failed: {one_line(error)}"
            ) from error


def now_for(variables: Mapping[str, object], flag: str | None = None) -> datetime:
    if (pinned := variables.get(DATE_VARIABLE)) is None:
        return datetime.now()
    try:
        return datetime.fromisoformat(str(pinned))
    except ValueError:
        cause = f"{pinned!r:.40} is not a date such as 2026-01-31"
        raise FieldError(f"chat_template_kwargs.{DATE_VARIABLE}", cause, flag) from None


class _TimedSandbox(SandboxedEnvironment):
    """Some templates take quadratic time in the messages. Each such loop reads their fields."""

    def getitem(self, obj: Any, argument: Any) -> Any:
        check_time()
        return super().getitem(obj, argument)

    def getattr(self, obj: Any, attribute: str) -> Any:
        check_time()
        return super().getattr(obj, attribute)


class _GenerationTag(Extension):
    """Passes over {% generation %}, which marks an answer for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    listed = list(value) if isinstance(value, Iterator) else value
    return json.dumps(listed, **{"ensure_ascii": False, **options})


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
