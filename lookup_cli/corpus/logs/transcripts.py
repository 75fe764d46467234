"""Coding agents' transcripts, where a line is an event, as conversations.

Each function here turns one agent's event into entries for a `MessageReader`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from lookup_cli.chat.messages import is_message

Json = dict[str, Any]


class Event(NamedTuple):
    entries: list[Json]
    thread: str = ""  # A sub-agent's conversation runs beside the main one.
    restarts: bool = False  # Whether the model's context is emptied first.
    key: object = None  # An event with the key of an earlier one is a later state of that.
    part_of: object = None  # Events that share this hold the parts of one message.
    is_fork: bool = False  # Whether its file begins with a copy of another one's messages.


def events_of(fields: Json) -> list[Event]:
    """A line that is in no agent's form has none, as bookkeeping has none."""
    match fields:
        case {"$set": {"messages": listed}}:  # Gemini CLI writes some messages so.
            return list(filter(None, map(_event_of, objects(listed))))
    return [event] if (event := _event_of(fields)) else []


def _event_of(fields: Json) -> Event | None:
    match fields:
        case {"type": str(kind), "payload": dict(payload)}:
            return _of_codex(kind, payload)
        case {"type": str(kind), "data": dict(data)} if "." in kind:
            return _of_copilot(kind, data)
        case {"message": {"content": _} | {"parts": _} as message} if "type" in fields or (
            "role" in fields
        ):
            return _of_a_wrapped_message(fields, message)
        case {"type": "user" | "gemini", "content": _}:
            return Event(list(of_gemini(fields)), key=_text(fields.get("id")))
        case {"role": _, "content": _} | {"role": _, "parts": _} | {"role": _, "tool_calls": _}:
            return Event(of_a_message(fields))
        case {"type": str(), "call_id": _} | {"type": "reasoning", "summary": _} if is_message(
            fields
        ):
            return Event(of_a_message(fields))
    return None


def call(call_id: object, name: object, arguments: object) -> Json:
    return {"type": "tool_use", "id": call_id, "name": str(name), "input": arguments}


def result(call_id: object, content: object) -> Json:
    own = content if isinstance(content, str | list | dict) else ""
    return {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": call_id, "content": own}],
    }


def objects(listed: object) -> list[Json]:
    return [it for it in listed if isinstance(it, dict)] if isinstance(listed, list) else []


def _text(value: object) -> str | None:
    return value if isinstance(value, str) and value else None


def _of_codex(kind: str, payload: Json) -> Event | None:
    if kind == "session_meta":
        given = payload.get("base_instructions") or payload.get("instructions")
        text = _text(given.get("text") if isinstance(given, dict) else given)
        system = [{"role": "system", "content": text}] if text else []
        return Event(system, restarts=True, is_fork=bool(payload.get("forked_from_id")))
    if kind == "response_item":
        return Event(of_a_message(payload))
    if kind == "compacted":  # The answers that it keeps have been counted.
        kept = [
            it for it in objects(payload.get("replacement_history")) if it.get("role") == "user"
        ]
        summary = (
            [{"role": "user", "content": payload["message"]}] if payload.get("message") else []
        )
        return Event(kept or summary, restarts=True)
    return None


def _of_copilot(kind: str, data: Json) -> Event | None:
    if kind == "user.message":
        return Event([{"role": "user", "content": data.get("content")}])
    if kind == "assistant.message":
        asked = objects(data.get("toolRequests"))
        calls = [call(it.get("toolCallId"), it.get("name"), it.get("arguments")) for it in asked]
        said = {"role": "assistant", "content": [data.get("content") or "", *calls]}
        return Event([said | {"reasoning_content": data.get("reasoningText")}])
    if kind == "tool.execution_complete":
        outcome = data.get("result")
        content = outcome.get("content") if isinstance(outcome, dict) else outcome
        return Event([result(data.get("toolCallId"), content)])
    return None


def _of_a_wrapped_message(fields: Json, message: Json) -> Event:
    if fields.get("isApiErrorMessage") or message.get("model") == "<synthetic>":
        return Event([])  # The agent wrote this itself.
    role = message.get("role") or fields.get("role") or fields.get("type")
    side = fields.get("parent_tool_use_id") or (
        fields.get("isSidechain") and (fields.get("agentId") or "side")
    )
    # A sub-agent that has no id of its own begins at an event without a parent.
    begins = bool(side) and fields.get("parentUuid", "") is None
    return Event(
        of_a_message(message | {"role": role}),
        str(side or ""),
        restarts=begins or bool(fields.get("isCompactSummary")),
        key=_text(fields.get("uuid")),
        part_of=_text(message.get("id")) if role == "assistant" and "content" in message else None,
    )


def of_a_message(message: Json) -> list[Json]:
    role = message.get("role")
    if role is None:  # It is an item of OpenAI's Responses, whose reasoning may be encrypted whole.
        is_blank = message.get("type") == "reasoning" and not (
            message.get("summary") or message.get("content")
        )
        return [message] if is_message(message) and not is_blank else []
    if role == "toolResult":
        return [result(message.get("toolCallId"), message.get("content"))]
    if str(role).lower() not in ("system", "developer", "user", "assistant", "model", "tool"):
        # As a part of no known kind, it is counted among those that are not read.
        return [{"role": "user", "content": [{"type": role}]}] if message.get("content") else []
    kept = ("type", "role", "content", "parts", "tool_calls", "tool_call_id", "reasoning_content")
    entry = {key: message[key] for key in kept if key in message}
    if isinstance(parts := entry.get("content"), list):
        entry["content"] = [
            it | {"type": "tool_use"}
            if isinstance(it, dict) and it.get("type") == "toolCall"
            else it
            for it in parts
        ]
    return [entry]


def of_gemini(message: Json) -> Iterator[Json]:
    content = message.get("content") or ""
    parts = content if isinstance(content, list) else [content]

    def without(*keys: str) -> list[object]:
        return [it for it in parts if not (isinstance(it, dict) and any(map(it.get, keys)))]

    if message.get("type") == "user":
        yield {"role": "user", "content": without("functionResponse")}  # The call has its result.
    elif message.get("type") == "gemini":
        thoughts = [str(it.get("description", "")) for it in objects(message.get("thoughts"))]
        calls = objects(message.get("toolCalls"))
        # A resumed session repeats the calls and the thoughts among the parts.
        parts = without(*["functionCall"] * bool(calls), *["thought"] * bool(thoughts))
        parts += [call(it.get("id"), it.get("name"), it.get("args")) for it in calls]
        yield {"role": "assistant", "content": parts, "reasoning_content": "\n".join(thoughts)}
        for made in calls:
            match made.get("result"):
                case [{"functionResponse": {"response": {"output": str(output)}}}, *_]:
                    yield result(made.get("id"), output)
                case other:
                    yield result(made.get("id"), made.get("resultDisplay") or other)


class Threads:
    """Gathers events into conversations."""

    def __init__(self) -> None:
        self._open: dict[str, tuple[str, list[list[Json]]]] = {}  # With the place of its start.
        self._by_key: dict[object, list[Json]] = {}
        self._by_message: dict[object, Json] = {}

    def add(self, event: Event, where: str) -> Iterator[tuple[str, list[Json]]]:
        """Yield a conversation that this event ends."""
        if event.key in self._by_key:
            if not event.part_of:
                self._by_key[event.key][:] = event.entries
            return
        if event.restarts:
            yield from self.close(event.thread)
        entries = list(event.entries)
        if event.key is not None:
            self._by_key[event.key] = entries
        if event.part_of and entries:
            parts = entries[0].get("content")
            entries[0] = entries[0] | {"content": parts if isinstance(parts, list) else [parts]}
            if (first := self._by_message.setdefault(event.part_of, entries[0])) is not entries[0]:
                first["content"] = first["content"] + entries.pop()["content"]
        self._open.setdefault(event.thread, (where, []))[1].append(entries)

    def close(self, *threads: str) -> Iterator[tuple[str, list[Json]]]:
        """Yield these conversations, or else all."""
        for thread in [it for it in threads or self._open if it in self._open]:
            where, groups = self._open.pop(thread)
            yield where, [entry for entries in groups for entry in entries]
