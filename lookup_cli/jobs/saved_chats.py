"""`/save` and `/load`: a chat as {"messages": [...]}, in OpenAI's form."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cache_formats.support.errors import InputError
from cache_formats.support.files import replacing
from lookup_cli.base.json_text import parse_json
from lookup_cli.chat.messages import Message, MessageReader
from lookup_cli.corpus.documents import Omissions
from lookup_cli.corpus.logs.records import Record
from lookup_cli.corpus.logs.shapes import ShapeReader
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.corpus.text import read_small_text
from lookup_cli.overwrites import Kind, check_output

MAX_CHAT_BYTES = 1 << 26
_ROLES = ("system", "developer", "user", "assistant", "tool")


def chat_replaced_at(path: Path) -> Sequence[Message]:
    """Return the chat that saving to `path` would replace. Any other file there is refused."""
    check_output(path, Kind("a saved chat", _is_saved_chat), [], force=None)
    return load_chat(path) if path.exists() and path.stat().st_size else []


def save_chat(path: Path, messages: Sequence[Message]) -> None:
    with replacing(path, private=True) as file:
        # On one line, so that saved chats join into a .jsonl for `stats` and `create`.
        line = json.dumps({"messages": messages}, ensure_ascii=False)
        file.write(line.encode(errors="replace") + b"\n")


def load_chat(path: Path) -> Sequence[Message]:
    """Return the messages of a saved chat, or of one logged request and its answer."""
    fields, omissions = _fields_of(path), Omissions()
    if list(fields) == ["messages"]:
        messages = MessageReader(f"{path}: 'messages'", omissions.parts).read(fields["messages"])
    else:
        shapes = ShapeReader(Reading(), None, omissions.parts)
        if not (messages := shapes.read(Record(fields, str(path))).chat()):
            raise InputError(f"{path}: has no 'messages', so it is not a chat")
    omissions.report()
    return messages


def _fields_of(path: Path) -> dict[str, Any]:
    content = parse_json(read_small_text(Input(path), MAX_CHAT_BYTES).decode(), str(path))
    return content if isinstance(content, dict) else {"messages": content}


def _is_saved_chat(path: Path) -> bool:
    fields = _fields_of(path)
    return (
        list(fields) == ["messages"]
        and isinstance(fields["messages"], list)
        and all(
            isinstance(entry, dict) and entry.get("role") in _ROLES and "content" in entry
            for entry in fields["messages"]
        )
    )
