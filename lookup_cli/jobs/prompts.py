"""A record of a file as a request to run: its prompt's tokens, and the settings that it brings."""

import json
from dataclasses import dataclass, fields, replace
from typing import Any

from cache_formats.tables import Tokens
from lookup_base.errors import InputError
from lookup_cli.chat.messages import Message, parsed
from lookup_cli.chat.template import NO_OPTIONS, Options
from lookup_cli.chat.tools import Tool
from lookup_cli.constraints.structure import Grammar, Schema, Structure, Tools
from lookup_cli.corpus.log_shapes import Exchange
from lookup_cli.corpus.records import Content, Record
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import Request
from lookup_cli.jobs.arguments import of_kind, texts
from lookup_cli.llama.settings import Sampling, whole_number

_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict")
_SCHEMAS = ("json_schema", "schema", "response_format")


@dataclass(frozen=True)
class Framing:
    """What the command line puts around each prompt."""

    chat: bool = False
    system: str | None = None
    instruction: bytes | None = None

    @property
    def is_raw(self) -> bool:
        return not self.chat and self.system is None

    def encode(
        self,
        model: LoadedModel,
        prompt: Content | list[Message],
        tools: list[Tool] | None,
        *,
        options: Options = NO_OPTIONS,
        is_logged: bool = False,
    ) -> Tokens:
        if not isinstance(prompt, bytes | list):
            return prompt
        if isinstance(prompt, bytes):
            if self.is_raw and tools is None:
                return model.tokenizer.encode_whole(self.instructed(prompt))
            prompt = [{"role": "user", "content": prompt.decode(errors="replace")}]
        *earlier, last = prompt
        if self.instruction is not None:
            said = self.instructed(last["content"].encode(errors="replace"))
            last = {**last, "content": said.decode(errors="replace")}
        if self.system is not None and prompt[0]["role"] not in ("system", "developer"):
            earlier.insert(0, {"role": "system", "content": self.system})
        return model.template.encode([*earlier, last], tools, is_logged=is_logged, options=options)

    def instructed(self, text: bytes) -> bytes:
        return text if self.instruction is None else self.instruction + b"\n\n" + text


def request_of(exchange: Exchange, defaults: Request) -> Request:
    """The record's own settings replace the defaults ones."""
    record = exchange.record
    sampling = {
        field.name: _scalar(value)
        for field in fields(Sampling)
        if (value := _given(record, field.name)) is not None
    }
    limit, stop = _given(record, *_LIMITS), _given(record, "stop", "stop_sequences")
    return replace(
        defaults,
        max_tokens=defaults.max_tokens
        if limit is None
        else whole_number("max_tokens", _scalar(limit)),
        sampling=defaults.sampling.overridden(**sampling),
        stop=defaults.stop if stop is None else texts("stop", parsed(stop)),
        structure=_structure(exchange) or defaults.structure,
    )


def _structure(exchange: Exchange) -> Structure | None:
    record = exchange.record
    found: list[Structure] = []
    if (grammar := _given(record, "grammar")) is not None:
        found.append(Grammar(of_kind("grammar", grammar, str), "grammar"))
    if (schema := parsed(_given(record, *_SCHEMAS))) not in (None, {"type": "text"}):
        found.append(Schema.parse(schema, "its schema"))
    if exchange.tools:
        choice = parsed(_given(record, "tool_choice")) or "auto"
        if isinstance(choice, dict) and len(choice) == 1:  # Anthropic's.
            choice = "required" if choice.get("type") == "any" else choice.get("type")
        choice = choice if isinstance(choice, str) else json.dumps(choice, default=str)
        found.append(Tools.parse(exchange.tools, choice, "tools"))
    if len(found) > 1:
        raise InputError(
            f"{' and '.join(s.where for s in found)} each give the answer's form; give one"
        )
    return next(iter(found), None)


def _given(record: Record, *names: str) -> Any:
    """A table's empty cell gives nothing."""
    return next((value for value in map(record.get, names) if value not in (None, "")), None)


def _scalar(value: Any) -> Any:
    """A table's cell is text."""
    try:
        return json.loads(value.lower()) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
