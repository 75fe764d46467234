"""A record of a file as a request to run: its prompt, and the settings that it brings."""

import json
from dataclasses import dataclass
from typing import Any

from lookup_cli.chat.messages import parsed
from lookup_cli.corpus.log_shapes import Exchange
from lookup_cli.corpus.records import Record
from lookup_cli.engine.request import Prompt, Request
from lookup_cli.engine.request_fields import SAMPLING_FIELDS, parse_request

_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict")
_SCHEMAS = ("json_schema", "schema", "response_format", "text.format", "output_config.format")


@dataclass(frozen=True)
class Framing:
    """What the command line puts around each prompt."""

    chat: bool = False
    system: str | None = None
    instruction: bytes | None = None

    @property
    def is_raw(self) -> bool:
        return not self.chat and self.system is None

    def around(self, prompt: Prompt, *, has_tools: bool) -> Prompt:
        """Return the prompt with the instruction, and as a chat unless it is to stay raw."""
        if not isinstance(prompt, bytes | list):
            return prompt
        if isinstance(prompt, bytes):
            if self.is_raw and not has_tools:
                return self._instructed(prompt)
            prompt = [{"role": "user", "content": prompt.decode(errors="replace")}]
        *earlier, last = prompt
        if self.instruction is not None:
            said = self._instructed(last["content"].encode(errors="replace"))
            last = {**last, "content": said.decode(errors="replace")}
        if self.system is not None and prompt[0]["role"] not in ("system", "developer"):
            earlier.insert(0, {"role": "system", "content": self.system})
        return [*earlier, last]

    def _instructed(self, text: bytes) -> bytes:
        return text if self.instruction is None else self.instruction + b"\n\n" + text


def request_of(exchange: Exchange, defaults: Request) -> Request:
    """Return `defaults` with the record's own settings. The caller adds the prompt."""
    record = exchange.record
    schema = parsed(_given(record, *_SCHEMAS))
    fields = {
        **{name: _scalar(_given(record, name)) for name in SAMPLING_FIELDS},
        "max_tokens": _scalar(_given(record, *_LIMITS)),
        "stop": parsed(_given(record, "stop", "stop_sequences")),
        "grammar": _given(record, "grammar"),
        "json_schema": None if schema == {"type": "text"} else schema,
    }
    if effort := _given(record, "reasoning_effort", "reasoning.effort"):
        fields["reasoning"] = "off" if effort == "none" else "on"
        fields["template_kwargs"] = {**defaults.template_kwargs, "reasoning_effort": effort}
    if exchange.tools:
        fields["tools"], fields["tool_choice"] = (
            exchange.tools,
            parsed(_given(record, "tool_choice")),
        )
        fields["parallel_tool_calls"] = _scalar(_given(record, "parallel_tool_calls"))
    return parse_request(fields, defaults, {"json_schema": "its schema"})


def _given(record: Record, *names: str) -> Any:
    """A table's empty cell gives nothing."""
    return next((value for value in map(record.get, names) if value not in (None, "")), None)


def _scalar(value: Any) -> Any:
    """Return the number or boolean that a table's cell spells, or else the value as it is."""
    try:
        return json.loads(value.lower()) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
