"""Finding the prompt and the answer in a log's record, whichever service wrote the log.

Each known shape of record is an entry in one of the tables here.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from lookup_cli.chat.messages import (
    Message,
    MessageReader,
    is_message,
    is_surely_message,
    parsed,
    spoken,
)
from lookup_cli.chat.tools import Tool, as_tool, flattened_tools, function_of, listed_tools
from lookup_cli.corpus.logs.records import Content, Record
from lookup_cli.corpus.settings import Reading

# Fields that may wrap the request itself, beside the log's own fields.
ENVELOPES = ("request", "body", "params", "request_body", "kwargs")
_CHATS = ("messages", "conversations", "conversation", "contents", "input")
_SYSTEMS = ("system", "system_prompt", "instructions", "systemInstruction.parts")
# Each prompt field, and whether it holds a user message. A field in _PAIRS is a prompt only if one
# of its answer fields is present too.
_PROMPTS = {"prompt": False, "instruction": True, "turns.0": True}
_PAIRS = {"question": ("answer", "response"), "query": ("response", "answer"), "input": ("output",)}
_RESPONSES = ("completion", "response", "response_body", "choices", "result", "candidates")
_LISTS = ("choices", "candidates")  # These list a service's messages, or a quiz's options.
_ANSWERS = ("output", "answer")  # Beside a finished chat, these are labels and not answers.
_ALPACA = ("input", "context", "history")  # These go with an instruction.
# The keys that lead from a service's response down to its message.
_STEPS = ("body", "choices", "candidates", "message", "output", "response", "completion", "text")

NAMES = frozenset(
    name.split(".")[0].lower()
    for name in (*ENVELOPES, *_CHATS, *_PROMPTS, *_PAIRS, *_RESPONSES, *_ANSWERS, "text")
)
_ABSENT = object()


@dataclass
class Exchange:
    """A request and its answer. Either may be missing."""

    record: Record
    prompt: Content | list[Message] | None = None
    answer: Content | Message | None = None
    tools: list[Tool] = field(default_factory=list)
    later: list[Message] = field(default_factory=list)  # Messages after the answer.
    is_a_message: bool = False  # Whether a text prompt came from a field for user messages.
    is_document: bool = False  # Whether the answer is a standalone text with no prompt.
    why_unanswered: str | None = None  # None if the record has no place for an answer.
    read_from: list[str] = field(default_factory=list)  # The fields of a request's prompt.

    def chat(self) -> list[Message]:
        """Return the whole exchange as messages, or [] if its prompt is token ids or missing."""
        prompt = [_said(self.prompt.decode())] if isinstance(self.prompt, bytes) else self.prompt
        answer = (
            _said(self.answer.decode(), "assistant")
            if isinstance(self.answer, bytes)
            else self.answer
        )
        if not isinstance(prompt, list):
            return []
        return [*prompt, *([answer] if isinstance(answer, dict) else []), *self.later]


class ShapeReader:
    """Reads records. `unread` counts the skipped parts without text, such as images, by type."""

    def __init__(self, reading: Reading, vocabulary_size: int | None, unread: Counter[str]) -> None:
        self._field, self._prompt_field = reading.field, reading.prompt_field
        self._vocabulary_size, self.unread = vocabulary_size, unread
        self._is_live = False  # Whether the records are requests to run.

    @property
    def names_a_field(self) -> bool:
        return self._field is not None

    def read(self, record: Record) -> Exchange:
        request = opened(record)
        prompt = self._prompt(request, self._prompt_name(request))
        exchange = Exchange(record, prompt, tools=self._tools(request))
        chat = exchange.prompt if isinstance(exchange.prompt, list) else []
        has_ended = bool(chat) and chat[-1]["role"] == "assistant"
        names = [*_RESPONSES, *(() if has_ended else _ANSWERS)]
        names = [n for n in names if n not in _LISTS or _lists_answers(record.get(n) or [])]
        if exchange.prompt is None:
            names.insert(1, "text")
        names = [self._field] if self._field else names
        name = record.first_of(*names)
        is_the_chat = name in _CHATS and name == self._chat_field(request)
        if name and not is_the_chat:
            self._take_answer(exchange, name, record.get(name))
        elif self._field and (message := _message_around(record, self._field)):
            self._take_answer(exchange, self._field, message)
        elif not has_ended and _failed(record.fields):
            exchange.why_unanswered = "it failed"
        elif not (name or has_ended) and any(record.get(n, _ABSENT) is None for n in names):
            exchange.why_unanswered = "it has no answer"
        elif chat and (is_the_chat or not self._field):
            _split_off_answer(exchange, chat)
        if not (exchange.answer is not None or self._field) and isinstance(
            record.get("text"), str | list
        ):
            self._take_answer(exchange, "text", record.get("text"))
        return exchange

    def texts(self, record: Record) -> list[Content]:
        """Return the texts to count n-grams in: a document, an answer, or a chat's messages."""
        name = self._field or record.first_of("text", "completion") or "text"
        if (
            (value := record.get(name)) is not None
            and not isinstance(_unwrapped(value), dict)
            and not _is_chat(value)
        ):
            return [record.content(name, _unwrapped(value), self._vocabulary_size)]
        if self._field and _is_chat(value):
            said: list[Any] = self._messages(record, name).read(parsed(value))
        else:
            exchange = self.read(record)
            chat = exchange.prompt if isinstance(exchange.prompt, list) and not self._field else []
            said = [*chat, *[exchange.answer] * (exchange.answer is not None), *exchange.later]
            if not (said or exchange.why_unanswered):
                raise record.lacks(*([name] if self._field else ["text", "completion", "messages"]))
        return [record.utf8(spoken(part)) if isinstance(part, dict) else part for part in said]

    def request(self, record: Record) -> Exchange:
        """Return a record's request, to run it again. Here --field names the prompt's field."""
        request, self._is_live = opened(record), True
        name = self._prompt_name(request, self._field, is_alone=True)
        prompt = self._prompt(request, name, is_alone=True)
        if prompt is None or (isinstance(prompt, list) and not prompt):
            raise record.lacks(*([self._field] if self._field else ["prompt", "messages", "text"]))
        is_a_message = not (self._field or name in ("prompt", "text", "input"))
        names = [name, request.first_of(*_SYSTEMS), *_ALPACA * (name == "instruction")]
        read_from = [other.split(".")[0].lower() for other in names if other]
        tools = self._tools(request)
        return Exchange(
            request, prompt, tools=tools, is_a_message=is_a_message, read_from=read_from
        )

    def _chat_field(self, request: Record) -> str | None:
        names = [self._prompt_field] if self._prompt_field else ["prompt", *_CHATS]
        return next((name for name in names if _is_chat(request.get(name))), None)

    def _prompt_name(
        self, request: Record, name: str | None = None, *, is_alone: bool = False
    ) -> str | None:
        if self._prompt_field and request.get(self._prompt_field) is None:
            raise request.error(f"has no {self._prompt_field!r}, which --prompt-field names")
        is_responses = is_for_responses(request)
        paired = [
            name for name, answers in _PAIRS.items() if is_alone or request.first_of(*answers)
        ]
        return (
            name
            or self._prompt_field
            or self._chat_field(request)
            or request.first_of(
                *_PROMPTS, "messages", *["input"] * is_responses, *["text"] * is_alone, *paired
            )
        )

    def _prompt(
        self, request: Record, name: str | None, *, is_alone: bool = False
    ) -> Content | list[Message] | None:
        if name is None or (value := request.get(name)) is None:
            return None
        reader, is_responses = self._messages(request, name), is_for_responses(request)
        system = reader.text_of(request.get(request.first_of(*_SYSTEMS) or "system"))
        is_a_turn = not is_alone or (name == "instruction" and len(_alpaca(request)) > 1)
        if _is_chat(value) or name == "messages":
            messages = reader.read(parsed(value))
        elif isinstance(value, str) and (
            system or (is_responses and name == "input") or (_PROMPTS.get(name) and is_a_turn)
        ):
            messages = reader.read(_alpaca(request) if name == "instruction" else [_said(value)])
        else:
            if name == "instruction" and isinstance(value, str):
                value = _alpaca(request)[-1]["content"]
            return request.content(name, value, self._vocabulary_size)
        has_system = any(message["role"] == "system" for message in messages[:1])
        return ([_said(system, "system")] if system and not has_system else []) + messages

    def _tools(self, request: Record) -> list[Tool]:
        listed = listed_tools(parsed(request.get("tools") or request.get("functions"))) or []
        listed, hosted = flattened_tools(listed)
        functions = list(filter(None, map(function_of, listed)))
        self.unread.update(["built-in tool"] * (len(hosted) + len(listed) - len(functions)))
        return list(map(as_tool, functions))

    def _take_answer(self, exchange: Exchange, name: str, value: Any) -> None:
        record = exchange.record
        value = _unwrapped({name: parsed(value)} if name in _LISTS else value)
        if (
            value is None
            or (isinstance(value, dict) and not is_message(value) and _failed(value))
            or (value == "" and _failed(record.fields))
        ):
            exchange.why_unanswered = "it failed"
        elif is_message(value) or _is_chat(value):
            said = self._messages(record, name).read(
                [value] if is_message(value) else parsed(value)
            )
            if isinstance(exchange.prompt, list) or (exchange.prompt is None and len(said) > 1):
                _split_off_answer(exchange, [*(exchange.prompt or []), *said])
            else:
                exchange.answer = said[-1]
        else:
            exchange.answer = record.content(name, value, self._vocabulary_size)
            exchange.is_document, exchange.why_unanswered = name == "text", None
        _drop_echo(exchange)

    def _messages(self, record: Record, name: str) -> MessageReader:
        return MessageReader(f"{record.where}: {name!r}", self.unread, is_live=self._is_live)


def without_last_answers(chat: list[Message]) -> list[Message]:
    """Return a logged chat as it was before it was answered."""
    end = len(chat)
    while end > 1 and chat[end - 1]["role"] == "assistant":
        end -= 1
    return chat[:end]


def opened(record: Record) -> Record:
    """Return the record with the fields of any request that it wraps."""
    fields = record.fields
    for name in ENVELOPES:
        if isinstance(inner := parsed(Record(fields, "").get(name)), dict):
            fields = inner | fields if name != "request" else fields | inner
        elif name == "request" and inner and record.get("prompt") is None:
            fields = fields | {"prompt": inner}
    return Record(fields, record.where)


def is_for_responses(request: Record) -> bool:
    """In OpenAI's Responses API, `input` is the user's message, and `text` holds settings."""
    has_its_fields = request.first_of("instructions", "max_output_tokens") or isinstance(
        request.get("text"), dict
    )
    return bool(has_its_fields) or str(request.get("url")).endswith("/responses")


def _is_chat(value: Any) -> bool:
    entries, is_one = parsed(value), is_surely_message if isinstance(value, str) else is_message
    return isinstance(entries, list) and any(map(is_one, entries))


def _lists_answers(value: Any) -> bool:
    return isinstance(entries := parsed(value), list) and all(
        isinstance(entry, dict) and "label" not in entry for entry in entries
    )


def _is_response(value: Any) -> bool:
    choices = value.get("choices") if isinstance(value, dict) else None
    first = choices[0] if choices and isinstance(choices, list) else None
    return isinstance(first, dict) and bool({"message", "finish_reason", "index"} & first.keys())


def _said(text: Any, role: str = "user") -> Message:
    return {"role": role, "content": text}


def _alpaca(request: Record) -> list[Message]:
    history = parsed(request.get("history"))
    pairs = (
        [pair for pair in history if isinstance(pair, list)] if isinstance(history, list) else []
    )
    earlier = [
        _said(*turn) for pair in pairs for turn in zip(pair, ("user", "assistant"), strict=False)
    ]
    parts = (request.get(name) for name in ("instruction", "input", "context"))
    return [*earlier, _said("\n\n".join(part for part in parts if part and isinstance(part, str)))]


def _unwrapped(value: Any) -> Any:
    """Return the message or text inside a service's response."""
    if is_surely_message(inner := parsed(value)) or _is_response(inner):
        value = inner  # A CSV cell holds a response as text. Any other JSON is the answer itself.
    while isinstance(value, dict) and not is_message(value):
        if "content" in value or "tool_calls" in value or "parts" in value:
            inner = value.get("content")
            return {**(inner if isinstance(inner, dict) else value), "role": "assistant"}
        step = next((step for step in _STEPS if step in value), None)
        if step is None or _failed(value):
            return value
        value = value[step]
        if step in _LISTS and isinstance(value, list):
            value = value[0] if value else None
    return value


def _message_around(record: Record, name: str) -> Any:
    """Return the message whose content `--field` names, if the message has only tool calls."""
    around = record.get(name.removesuffix(".content")) if name.endswith(".content") else None
    return around if isinstance(around, dict) and around.get("tool_calls") else None


def _failed(fields: dict[str, Any]) -> bool:
    status = str(fields.get("status_code", fields.get("status")))
    has_failed = fields.get("type") in ("error", "errored", "expired", "canceled")
    inner = fields.get("response")
    return (
        bool(fields.get("error"))
        or has_failed
        or (len(status) == 3 and status[0] in "45")
        or (isinstance(inner, dict) and _failed(inner))
    )


def _split_off_answer(exchange: Exchange, chat: list[Message]) -> None:
    places = [place for place, message in enumerate(chat) if message["role"] == "assistant"]
    if places:
        exchange.prompt, exchange.answer = chat[: places[-1]], chat[places[-1]]
        exchange.later = chat[places[-1] + 1 :]
    else:
        exchange.prompt, exchange.why_unanswered = chat, "it has no assistant message to predict"


def _drop_echo(exchange: Exchange) -> None:
    """Remove the answer from the prompt's end, where some logs repeat it.

    A drafter would copy the answer from there, which would inflate the acceptance rate.
    """
    chat, answer = exchange.prompt, exchange.answer
    if isinstance(chat, list) and chat and chat[-1]["role"] == "assistant":
        text = (
            answer.decode()
            if isinstance(answer, bytes)
            else isinstance(answer, dict) and spoken(answer)
        )
        if text == spoken(chat[-1]):
            chat.pop()
