"""Chat messages as any service writes them, turned into OpenAI's form.

Afterwards `content` is always text. An assistant message may have `reasoning_content` and
`tool_calls`, whose arguments are JSON text. A tool message has `tool_call_id`.
"""

import base64
import json
import re
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from cache_formats.support.errors import InputError
from lookup_cli.chat.tools import CUSTOM_ARGUMENT, qualified_name

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "ai", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
_BODIES = ("content", "value", "parts", "text")
_TEXTS = ("text", "refusal", "value")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_BOOKKEEPING = ("type", "id", "call_id", "tool_use_id", "status", "phase", "index", "signature")
_FOR_CLIENTS = ("id", "status", "phase", "cache_control", "refusal")
_TEXT_FILE = re.compile(r"data:(?:text/[\w.+-]+|application/json)(?:;[\w=-]+)*;base64,")
_READ = {"role", "from", "type", "tool_calls", "function_call", *_BODIES, *_REASONING}


@dataclass
class _Parts:
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


class MessageReader:
    """Converts messages. `unread` counts skipped parts without text, such as images, by type."""

    def __init__(
        self, subject: str, unread: Counter[str] | None = None, *, is_live: bool = False
    ) -> None:
        """In a request that `is_live`, text parts go on lines of their own, as in llama.cpp.

        A note stands there for each skipped part, since a client cannot take back its history.
        """
        self._subject, self._is_live = subject, is_live
        self._separator = "\n" * is_live
        self.unread = Counter() if unread is None else unread
        self.unread_in_question: list[str] = []  # Those that the user has just sent.
        self.unused_keys: dict[str, None] = {}  # Of parts and calls.
        self._skipped: list[str] = []

    def read(self, listed: object) -> list[Message]:
        if not isinstance(listed, list | tuple) or not all(map(is_message, listed)):
            raise self._error("is not a list of objects with a 'role'")
        messages: list[Message] = []
        for entry in listed:
            self._skipped = []
            for message in self._messages(entry):
                if message["role"] not in ("system", "developer"):
                    # Clients pass on a tool's attachments in a user message after its result.
                    is_own = message["role"] == "user" and _role_of(messages[-1:]) != "tool"
                    self.unread_in_question = self._skipped if is_own else []
                # Some logs give a turn's reasoning and each of its calls an entry of its own.
                if messages and _continues(messages[-1], message, entry):
                    message = _joined(messages.pop(), message)
                messages.append(message)
        _pair_calls(messages)
        return messages

    def text_of(self, content: object, separator: str = "") -> str:
        return separator.join(self._parts(content).texts)

    def _messages(self, entry: Mapping[str, Any]) -> list[Message]:
        named = entry.get("role") or entry.get("from")
        body = next((entry[key] for key in _BODIES if entry.get(key) is not None), None)
        if named is None or named == "":
            # An item of OpenAI's Responses API is a content part with no role.
            named, body, entry = "assistant", [entry], {}
        role = _ROLES.get(named.lower(), named.lower())
        calls = entry.get("tool_calls") or entry.get("function_call") or []
        if named == "function_call" and not isinstance(parsed(body), str):
            calls, body = parsed(body), None
        parts = self._parts(body)
        self._note_unused({"cache_control": entry.get("cache_control")})
        parts.texts += [entry["refusal"]] if isinstance(entry.get("refusal"), str) else []
        parts.thoughts += [entry[key] for key in _REASONING if isinstance(entry.get(key), str)][:1]
        parts.calls += map(self._call, calls if isinstance(calls, list | tuple) else [calls])
        message = {"role": role, "content": self._separator.join(filter(None, parts.texts))}
        message |= {
            key: value
            for key, value in entry.items()
            if key not in _READ and key not in _FOR_CLIENTS
        }
        if reasoning := "".join(parts.thoughts):
            message["reasoning_content"] = reasoning
        if parts.calls:
            message["tool_calls"] = parts.calls
        return [*parts.results, *([] if parts.results and not spoken(message) else [message])]

    def _parts(self, content: object) -> _Parts:
        found = _Parts()
        if not isinstance(content, str | list | tuple | Mapping | None):
            raise self._error("has a 'content' that is neither text nor a list of parts")
        for part in content if isinstance(content, list | tuple) else filter(None, [content]):
            if isinstance(part, str):
                found.texts.append(part)
            elif not isinstance(part, Mapping):
                raise self._error("has a part that is neither text nor an object")
            elif take := _PARTS.get(kind := _kind_of(part)):
                take(self, part.get(kind, part) if "type" not in part else part, found)
            elif isinstance(text := next((part[key] for key in _TEXTS if key in part), None), str):
                (found.thoughts if part.get("thought") else found.texts).append(text)
                self._note_unused(part, *_TEXTS, "thought")
            else:
                self._skip(kind, found)
        return found

    def _skip(self, kind: str, found: _Parts) -> None:
        self.unread[kind := kind[:40]] += 1
        self._skipped.append(kind)
        found.texts += [f"(Left out, since only text is read: {kind})"] * self._is_live

    def _note_unused(self, part: object, *read: str) -> None:
        for key, value in part.items() if self._is_live and isinstance(part, Mapping) else ():
            if value and key not in read and key not in _BOOKKEEPING:
                self.unused_keys[str(key)] = None

    def _call(self, call: object) -> dict[str, Any]:
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise self._error("has a tool call with no 'name'")
        assert isinstance(call, Mapping)
        keys = ("arguments", "input", "args", "parameters")
        for level in (call, function):
            self._note_unused(level, *keys, "function", "name", "namespace")
        given = map(function.get, keys)
        arguments: object = next(filter(None, given), {})
        if call.get("type") == "custom_tool_call":
            arguments = {CUSTOM_ARGUMENT: call.get("input") or ""}
        return {
            "id": str(call.get("call_id") or call.get("id") or ""),
            "type": "function",
            "function": {"name": qualified_name(function), "arguments": self._as_text(arguments)},
        }

    def _take_call(self, part: Any, found: _Parts) -> None:
        found.calls.append(self._call(part))

    def _take_result(self, part: Any, found: _Parts) -> None:
        if not isinstance(part, Mapping):
            raise self._error("has a tool's result that is not an object")
        body = part.get("content", part.get("output", part.get("response")))
        # The name only repeats that of the call.
        self._note_unused(part, "content", "output", "response", "is_error", "name", "namespace")
        is_object = isinstance(body, Mapping)
        text = self._as_text(body) if is_object else self.text_of(body, self._separator)
        if part.get("is_error") or part.get("status") == "failed":
            text = f"Error: {text}"
        elif part.get("status") == "running":
            text = f"(Still running) {text}"
        call_id = part.get("tool_use_id") or part.get("call_id") or ""
        found.results.append({"role": "tool", "content": text, "tool_call_id": str(call_id)})

    def _take_thought(self, part: Any, found: _Parts) -> None:
        keys = ("thinking", "text", "content", "summary")
        given = map(part.get, keys) if isinstance(part, Mapping) else [part]
        found.thoughts.append(self.text_of(next(filter(None, given), "")))
        self._note_unused(part, *keys)

    def _take_document(self, part: Any, found: _Parts) -> None:
        """A document, a file, a search's result or a summary of earlier turns, if it is text."""
        inner = part.get("file", part) if isinstance(part, Mapping) else None
        if not isinstance(inner, Mapping) or (text := self._document_text(inner)) is None:
            self._skip(_kind_of(part) if isinstance(part, Mapping) else "file", found)
            return
        keys = ("title", "filename", "source", "context")
        heading = [inner[key] for key in keys if isinstance(inner.get(key), str)]
        found.texts.append("\n".join(filter(None, [*heading, text])))
        self._note_unused(part, *keys, "content", "file", "file_data")

    def _document_text(self, document: Mapping[str, Any]) -> str | None:
        match document:
            case {"source": {"type": "text", "data": str(text)}}:
                return text
            case {"source": {"content": content}} | {"content": content} if content is not None:
                return self.text_of(content, "\n")
            case {"file_data": str(data)} if head := _TEXT_FILE.match(data):
                try:
                    return base64.b64decode(data[head.end() :]).decode("utf-8-sig")
                except ValueError:
                    return None
        return None

    def _take_tool_reference(self, part: Any, found: _Parts) -> None:
        name = part.get("tool_name") if isinstance(part, Mapping) else part
        found.texts.append(f"You can call the tool {name}.")
        self._note_unused(part, "tool_name")

    def _as_text(self, value: object) -> str:
        try:
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        except (TypeError, ValueError) as error:
            raise self._error(f"holds what JSON cannot: {error}") from None

    def _error(self, cause: str) -> InputError:
        return InputError(f"{self._subject} {cause}")


# Anthropic's, OpenAI's and Gemini's names for the parts that are more than text.
_PARTS: dict[str, Callable[[MessageReader, Any, _Parts], None]] = {
    **dict.fromkeys(
        ("tool_use", "function_call", "custom_tool_call", "functionCall"), MessageReader._take_call
    ),
    **dict.fromkeys(
        ("tool_result", "function_call_output", "custom_tool_call_output", "functionResponse"),
        MessageReader._take_result,
    ),
    **dict.fromkeys(("thinking", "reasoning"), MessageReader._take_thought),
    **dict.fromkeys(
        ("document", "search_result", "file", "input_file", "compaction"),
        MessageReader._take_document,
    ),
    "tool_reference": MessageReader._take_tool_reference,
}


def is_message(entry: object) -> bool:
    if not isinstance(entry, Mapping):
        return False
    named = entry.get("role") or entry.get("from")
    is_item = str(entry.get("type")).endswith(("reasoning", "_call", "_call_output"))
    return isinstance(named, str) or (named is None and is_item)


def is_surely_message(entry: Any) -> bool:
    """A stricter `is_message` for JSON in a string, which may be an answer with a "from" key."""
    if not is_message(entry):
        return False
    role = str(entry.get("role") or entry.get("from") or "").lower()
    is_known = role in (*_ROLES, *_ROLES.values(), "system", "developer")
    return not role or (is_known and any(key in entry for key in (*_BODIES, "tool_calls")))


def parsed(value: Any) -> Any:
    """Return the object or list that a string holds as JSON, or else the value unchanged."""
    try:
        is_json = isinstance(value, str) and value.lstrip().startswith(("{", "["))
        return json.loads(value, strict=False) if is_json else value
    except (ValueError, RecursionError):
        return value


def call_text(call: Mapping[str, Any]) -> str:
    """Return a tool call as JSON text, with the same spacing whatever service logged it."""
    function = call["function"]
    return json.dumps({**function, "arguments": parsed(function["arguments"])}, ensure_ascii=False)


def spoken(message: Message) -> str:
    """Return a message's reasoning, content and tool calls as one text, in that order."""
    calls = map(call_text, message.get("tool_calls", ()))
    return "\n".join(filter(None, [message.get("reasoning_content"), message["content"], *calls]))


def _role_of(messages: list[Message]) -> str | None:
    return messages[0]["role"] if messages else None


def _kind_of(part: Mapping[str, Any]) -> str:
    return str(
        part.get("type") or next((key for key in part if key in _PARTS), next(iter(part), ""))
    )


def _continues(last: Message, message: Message, entry: Mapping[str, Any]) -> bool:
    is_item = "role" not in entry and entry.get("from", "function_call") == "function_call"
    only_thought = "reasoning_content" in last and not (last["content"] or "tool_calls" in last)
    is_remark = entry.get("type") == "message" and "tool_calls" in last
    return last["role"] == message["role"] == "assistant" and (is_item or only_thought or is_remark)


def _joined(first: Message, second: Message) -> Message:
    both = ("content", "reasoning_content", "tool_calls")
    return first | second | {k: first[k] + second[k] for k in both if k in first and k in second}


def _pair_calls(messages: list[Message]) -> None:
    """Fill in missing ids of calls and results, assuming that results come in the calls' order."""
    waiting: deque[str] = deque()
    number = 0
    for message in messages:
        if calls := message.get("tool_calls"):
            for call in calls:
                number += 1
                call["id"] = call["id"] or f"call{number:05}"
            waiting = deque(call["id"] for call in calls)
        elif message["role"] == "tool" and waiting:
            in_order = waiting.popleft()
            message["tool_call_id"] = message.get("tool_call_id") or in_order
