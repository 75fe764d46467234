"""Chat services' exports, where a record is a conversation, and of its branches one was shown."""

import contextlib
import html
import json
import re
from collections.abc import Iterator, Mapping

from lookup_cli.corpus.logs.transcripts import Json, call, objects, of_a_message, of_gemini, result

# What the start of such a file has. Only then is its first record parsed, to make sure.
SIGNS = re.compile(
    r"""
    "mapping"\s*:\s*\{\s*"[^"]*"\s*:\s*\{.{0,200}?"(?:parent|children|message)"
    | "chat_messages"\s*:\s*\[
    | "chat"\s*:\s*\{.{0,20000}?"messages"\s*:
    | "sessionId".{0,1000}?"messages"\s*:\s*\[
    | "messages"\s*:\s*\[\s*\{\s*"info"\s*:
    """,
    re.VERBOSE | re.DOTALL,
)
_FOLD = re.compile(r'<details type="(reasoning|tool_calls)"([^<>]*)>')
_ATTRIBUTE = re.compile(r' (\w+)="([^"]*)"')
_QUOTING = re.compile(r"^\s*<summary>.*</summary>\n?|^> ?", re.MULTILINE)


def entries_of(fields: Json) -> list[Json] | None:
    """Return entries for a `MessageReader`, or None if the record is in no service's form."""
    match fields:
        case {"prompt": _} | {"completion": _}:
            return None
        case {"mapping": dict(nodes)} if any("message" in it for it in objects([*nodes.values()])):
            shown = _branch(nodes, fields.get("current_node"), "parent")
            return [it for node in shown for it in _of_chatgpt(node.get("message"))]
        case {"chat_messages": [] | [{"sender": _}, *_] as listed}:
            shown = objects(listed)
            if any(it.get("parent_message_uuid") for it in shown):
                nodes = {str(it.get("uuid")): it for it in shown}
                shown = _branch(
                    nodes, fields.get("current_leaf_message_uuid"), "parent_message_uuid"
                )
            return [it for message in shown for it in _of_claude(message)]
        case {
            "chat": {"messages": [] | [{"role": _}, *_]} | {"history": {"messages": dict()}} as chat
        }:
            return list(_of_open_webui(chat))
        case {"history": {"messages": dict()}}:
            return list(_of_open_webui(fields))
        case {"sessionId": _, "messages": [{"type": _, "content": _}, *_] as listed} if not any(
            "role" in it for it in objects(listed)
        ):
            return [it for message in objects(listed) for it in of_gemini(message)]
        case {"messages": [{"info": dict(), "parts": list()}, *_] as listed}:
            return [it for message in objects(listed) for it in _of_opencode(message)]
    return None


def _branch(nodes: Mapping[str, object], leaf: object, parent: str) -> list[Json]:
    """Return the nodes from the root to `leaf`, or else to the last node that has no child."""
    left = {key: node for key, node in nodes.items() if isinstance(node, dict)}
    if str(leaf) not in left:
        parents = {str(node.get(parent)) for node in left.values()}
        leaf = next((key for key in reversed(left) if key not in parents), None)
    branch = []
    while (node := left.pop(str(leaf), None)) is not None:
        branch.append(node)
        leaf = node.get(parent)
    return branch[::-1]


def _of_chatgpt(message: object) -> Iterator[Json]:
    match message:
        case {"author": {"role": str(role)}, "content": dict(content)}:
            kind = content.get("content_type")
        case _:
            return
    if kind == "thoughts":
        thoughts = (str(it.get("content", "")) for it in objects(content.get("thoughts")))
        yield {"role": "assistant", "reasoning_content": "\n".join(thoughts)}
    elif kind != "reasoning_recap":  # That one only says how long the model thought.
        parts = content.get("parts") or [content.get("text") or content.get("result") or ""]
        own = [
            {"type": it.get("content_type"), "text": it.get("text")} if isinstance(it, dict) else it
            for it in (parts if isinstance(parts, list) else [parts])
            if it
        ]
        yield from [{"role": role, "content": own}] if own else []


def _of_claude(message: Json) -> Iterator[Json]:
    """One of its answers holds all of its calls, their results, and what it wrote after those."""
    role, files = message.get("sender"), objects(message.get("attachments"))
    parts: list[object] = [f"{text}\n\n" for it in files if (text := it.get("extracted_content"))]
    for part in objects(message.get("content")) or [{"text": message.get("text") or ""}]:
        if part.get("type") == "tool_result":
            yield {"role": role, "content": parts}
            yield result(part.get("tool_use_id"), part.get("content"))
            parts = []
        elif part.get("type") != "token_budget":
            parts.append(part)
    yield {"role": role, "content": parts}


def _of_open_webui(chat: Json) -> Iterator[Json]:
    match chat:
        case {"params": {"system": str(system)}} if system:
            yield {"role": "system", "content": system}
    match chat:
        case {"history": {"messages": dict(nodes)} as history} if nodes:
            shown = _branch(nodes, history.get("currentId"), "parentId")
        case _:
            shown = objects(chat.get("messages"))
    for message in shown:
        role, text = message.get("role"), message.get("content")
        if items := objects(message.get("output")):  # These are in the form of OpenAI's Responses.
            for item in items:
                if item.get("type") == "open_webui:code_interpreter":
                    item = {"role": role, "content": item.get("code")}
                item = {"role": role} | item if item.get("type") == "message" else item
                # As a part, an item of an unknown kind is counted among those that are not read.
                yield from of_a_message(item) or [{"role": role, "content": [item]}]
        elif role == "assistant" and isinstance(text, str) and _FOLD.search(text):
            yield from _unfolded(text)
        else:
            yield {"role": role, "content": text}


def _unfolded(text: str) -> Iterator[Json]:
    """Open WebUI's older answers hold their reasoning, calls and results as HTML."""
    parts, results = list[object](), list[Json]()
    before, *rest = _FOLD.split(text)
    parts.append(before.strip())
    for kind, attributes, body in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        inside, _, after = body.partition("</details>")
        inside = html.unescape(_QUOTING.sub("", inside)).strip()
        if kind == "reasoning":
            parts.append({"type": "thinking", "thinking": inside})
        else:
            given = {key: _unquoted(it) for key, it in _ATTRIBUTE.findall(attributes)}
            parts.append(call(given.get("id"), given.get("name"), given.get("arguments")))
            results.append(result(given.get("id"), given.get("result", inside)))
        if results and (after.strip() or kind == "reasoning"):
            later = [parts.pop()] if kind == "reasoning" else []
            yield from ({"role": "assistant", "content": parts}, *results)
            parts, results = later, []
        parts.append(after.strip())
    yield from ({"role": "assistant", "content": parts}, *results)


def _unquoted(attribute: str) -> str:
    text = html.unescape(attribute)
    with contextlib.suppress(ValueError):
        return json.loads(text) if text.startswith('"') else text
    return text


def _of_opencode(message: Json) -> Iterator[Json]:
    parts, results = list[Json](), list[Json]()
    for part in objects(message.get("parts")):
        if part.get("type") == "tool" and isinstance(state := part.get("state"), dict):
            parts.append(call(part.get("callID"), part.get("tool"), state.get("input")))
            results.append(result(part.get("callID"), state.get("output") or state.get("error")))
        elif part.get("type") in ("text", "reasoning", "file"):
            parts.append(part)
    if isinstance(info := message.get("info"), dict):
        yield from ({"role": info.get("role"), "content": parts}, *results)
