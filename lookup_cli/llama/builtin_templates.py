"""The chat templates that llama.cpp has in code, for --chat-template NAME."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from lookup_cli.llama.native import llama

_NUL = b"\xc0\x80"  # It would end a C string. No UTF-8 has these bytes.


@functools.cache
def names() -> list[str]:
    found = (ctypes.c_char_p * llama.llama_chat_builtin_templates(None, 0))()
    llama.llama_chat_builtin_templates(found, len(found))
    return [name.decode() for name in found]


def render(name: str, messages: Sequence[Mapping[str, Any]], opens_answer: bool) -> str:
    if name not in names():
        raise ValueError(f"llama.cpp has no template {name!r:.60}")

    def encoded(text: object) -> bytes:
        return str(text or "").encode(errors="replace").replace(b"\0", _NUL)

    pairs = [(encoded(it["role"]), encoded(it.get("content"))) for it in messages]
    chat = (llama.llama_chat_message * len(pairs))(*pairs)
    apply = functools.partial(
        llama.llama_chat_apply_template, name.encode(), chat, len(chat), bool(opens_answer)
    )
    text = ctypes.create_string_buffer(apply(None, 0) + 1)
    apply(text, len(text))
    return text.value.replace(_NUL, b"\0").decode(errors="replace")
