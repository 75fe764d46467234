"""`/save` and `/load`: a chat as {"messages": [...]}, in OpenAI's form."""

import json
from collections.abc import Sequence
from pathlib import Path

from cache_formats.atomic import check_writable, replacing
from cache_formats.errors import InputError
from lookup_cli.corpus.records import Record, parse_json
from lookup_cli.corpus.settings import Input
from lookup_cli.corpus.text import read_small_text
from lookup_cli.model.chat_template import Message

MAX_CHAT_BYTES = 1 << 26


def save_chat(path: Path, messages: Sequence[Message]) -> None:
    check_writable(path)
    if path.exists() and path.stat().st_size:
        try:
            load_chat(path)
        except InputError:
            raise InputError(
                f"{path}: exists and is not a saved chat, so it is left alone"
            ) from None
    with replacing(path, private=True) as file:
        # On one line, so that saved chats join into a .jsonl for `stats` and `create`.
        file.write(
            json.dumps({"messages": messages}, ensure_ascii=False).encode(errors="replace") + b"\n"
        )


def load_chat(path: Path) -> Sequence[Message]:
    content = parse_json(read_small_text(Input(path), MAX_CHAT_BYTES).decode(), str(path))
    return Record(
        content if isinstance(content, dict) else {"messages": content}, str(path)
    ).messages("messages")
