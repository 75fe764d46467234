"""A batch's record as the body of an API, so that it means what it would to the server.

A record that is no API's request, such as a row of a table, becomes a chat completion or a
completion.
"""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from lookup_cli.chat.messages import parsed
from lookup_cli.chat.tools import listed_tools
from lookup_cli.corpus.logs.records import Record
from lookup_cli.corpus.logs.shapes import ENVELOPES, NAMES, ShapeReader, is_for_responses, opened
from lookup_cli.engine.request import Prompt
from lookup_cli.protocol.apis import APIS, Api
from lookup_cli.protocol.bodies import Body
from lookup_cli.protocol.chats import Chat, Toolbox
from lookup_cli.protocol.completions import ChatBody, Completion, TextBody
from lookup_cli.protocol.host import Host
from lookup_cli.protocol.messages import MessagesBody
from lookup_cli.protocol.reply import Reply
from lookup_cli.protocol.responses import ResponsesBody

# Turns a text into a chat if the command line asks for that, or if it must be one.
AsPrompt = Callable[[Prompt, bool], Prompt]

_IDS, _ROUTING = ("id", "custom_id"), ("url", "method")
_SYNONYMS = {
    "temp": "temperature",
    "stop_sequences": "stop",
    "schema": "json_schema",
    "text.format": "response_format",
    "output_config.format": "response_format",
    "output_config.effort": "reasoning_effort",
    "functions": "tools",
}
_SETTINGS = (ChatBody.names() | TextBody.names()) - {"messages", "prompt"}
_FORMATS = ("text", "json_object", "json_schema")  # Any other `response_format` is a bare schema.
_OF_ANY_LOG = {"model", "tools"}
_TEXTS = ("model", "suffix", "grammar", "cache_salt", "reasoning_effort", "reasoning_format")
_ONLY_ANTHROPICS = re.compile(
    r'"input_schema"|"type": "(tool_use|tool_result|\w*thinking|document|search_result|\w+_\d{8})"'
)


def _squashed(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


_SPELLINGS = {
    _squashed(name): name
    for name in sorted(
        (*_SETTINGS, *_SYNONYMS, *_IDS, *_ROUTING, "system_prompt", "instructions", "system"),
        key=str.islower,
    )
}


class _RowBody(ChatBody):
    """Its messages and tools may be in any service's form."""

    def checked_chat(self) -> Chat:
        return Chat(Toolbox(self, self.tools), self.messages)


class Asked(NamedTuple):
    reply: Reply
    is_log: bool  # Whether an answer at the chat's end is to be made anew, and not continued.
    wants_response: bool  # Whether it asks for more than the keys of `generate` hold.


def with_usual_names(record: Record) -> Record:
    """A table's header may say "Max Tokens" or "top-p"."""
    fields = record.fields
    names = {name: _SPELLINGS.get(_squashed(name), name) for name in fields}
    renamed = {(name if names[name] in fields else names[name]): fields[name] for name in fields}
    return Record(renamed, record.where)


def read_record(record: Record, shapes: ShapeReader, host: Host, as_prompt: AsPrompt) -> Asked:
    request = with_usual_names(opened(record))
    path = re.sub(r"^\w+://[^/]*", "", str(request.get("url")))
    labels = _IDS + _ROUTING * (path in APIS)
    fields = {
        name: _from_cell(name, value) if name in _SETTINGS else value
        for name, value in request.fields.items()
        if value not in (None, "") and name not in labels and not _is_envelope(name, value)
    }
    api = None if shapes.names_a_field else APIS.get(path) or _api_of(request, fields)
    is_log = not (path in APIS or (fields.keys() & _SETTINGS) - _OF_ANY_LOG)
    if api and issubclass(api[0], ChatBody | TextBody) and "system" in fields:
        api = None
    if api:
        known, left_out = api[0].names(), list[str]()
    else:
        api, known, left_out = _as_row(request, fields, shapes, host, as_prompt)
    # A log's answers are no settings, and nothing is streamed to a file.
    left_out += [name for name in fields if name.lower() in NAMES and name not in known]
    left_out += ["stream"] * bool(fields.get("stream"))
    body: Body = api[0].read({name: fields[name] for name in fields if name not in left_out})
    body.ignore(*left_out)
    has_more = body.num_choices > 1 or fields.keys() & {"logprobs", "n_probs", "echo"}
    return Asked(api[1](host, body), is_log, bool(path in APIS or has_more))


def _is_envelope(name: str, value: object) -> bool:
    return name.lower() in ENVELOPES and isinstance(parsed(value), dict)


def _api_of(request: Record, fields: dict[str, Any]) -> Api | None:
    """Tell a request by its shape, if a row could not stand for it."""
    names, rival_names = fields.keys(), _SETTINGS | {"schema", "instruction", "prompt"}
    if "input" in names and not names & (rival_names | {"messages"}) - ResponsesBody.names():
        given = fields["input"]
        has_items = isinstance(given, list) and all(isinstance(item, dict) for item in given)
        is_sent = "model" in names and "output" not in names and isinstance(given, str)
        is_row = isinstance(given, str) and isinstance(fields.get("text"), str)
        if (has_items or is_sent or is_for_responses(request)) and not is_row:
            return APIS["/v1/responses"]
    if isinstance(fields.get("messages"), list) and not names & rival_names - MessagesBody.names():
        shown = json.dumps([fields["messages"], fields.get("tools")], default=str)
        has_own = names & {"system", "stop_sequences", "output_config", "thread", "compaction"}
        roles = {isinstance(m, dict) and str(m.get("role")) for m in fields["messages"]}
        is_whole = "max_tokens" in names and roles <= {"user", "assistant", "system"}
        if is_whole and (has_own or _ONLY_ANTHROPICS.search(shown)):
            return APIS["/v1/messages"]
    if names >= {"input_prefix", "input_suffix"}:
        return APIS["/infill"]
    if names & {"n_probs", "n_cmpl"}:
        return APIS["/completion"]
    prompts = fields.get("prompt")
    has_several = isinstance(prompts, list) and any(isinstance(it, str | list) for it in prompts)
    return APIS["/v1/completions"] if has_several else None


def _as_row(
    request: Record, fields: dict[str, Any], shapes: ShapeReader, host: Host, as_prompt: AsPrompt
) -> tuple[Api, set[str], list[str]]:
    """Rewrite `fields` in OpenAI's form. Return that API, its names, and what is left out."""
    exchange = shapes.request(request)
    assert exchange.prompt is not None, "`request` has found one"
    given = fields.get("messages") if exchange.read_from == ["messages"] else None
    for name in [name for name in fields if name.lower() in exchange.read_from]:
        del fields[name]
    for synonym, name in _SYNONYMS.items():
        if name not in fields and (value := request.get(synonym)) not in (None, ""):
            fields[name] = _from_cell(name, value)
            fields.pop(synonym.split(".")[0], None)
    # In a data set, these columns hold an earlier answer's reasoning.
    left_out = [name for name in ("reasoning", "thinking") if isinstance(fields.get(name), str)]
    left_out += [name for name in ("messages", "prompt") if name in fields]
    if isinstance(form := fields.get("response_format"), dict) and form.get("type") not in _FORMATS:
        fields["json_schema"] = fields.pop("response_format")
    if "tools" in fields:
        fields["tools"] = listed_tools(fields["tools"]) or fields["tools"]
    needs_chat = exchange.is_a_message or bool(fields.get("tools") or host.defaults.tools)
    prompt = as_prompt(exchange.prompt, needs_chat)
    for name in left_out:
        del fields[name]
    if isinstance(prompt, list):
        fields["messages"] = given if isinstance(given, list) else prompt
        return (_RowBody, Completion), ChatBody.names(), left_out
    fields["prompt"] = (
        prompt.decode(errors="replace") if isinstance(prompt, bytes) else prompt.tolist()
    )
    return (TextBody, Completion), TextBody.names(), left_out


def _from_cell(name: str, value: Any) -> Any:
    """Return the number, the switch or the object that a table's cell spells."""
    if name in _TEXTS or (name == "prediction" and not isinstance(parsed(value), dict)):
        return {"content": value} if name == "prediction" else value
    if name == "stop" or not isinstance(value, str | float):
        return parsed(value)
    text = str(value).strip()
    # A comma before three digits may set off thousands.
    if re.fullmatch(r"-?(0,\d+|\d+,(\d{1,2}|\d{4,}))", text):
        text = text.replace(",", ".")
    try:
        found = json.loads(text if text.startswith(("{", "[")) else text.lower())
    except (ValueError, RecursionError):
        return value
    return int(found) if isinstance(found, float) and found.is_integer() else found
