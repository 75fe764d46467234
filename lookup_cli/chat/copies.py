"""A chat's files as the model would spell them in a tool call, for a drafter to copy from.

A file comes to the model with line numbers, or inside a JSON result, and it goes back without them,
escaped as the call's syntax wants. No token of the prompt then matches for long.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from cache_formats.tables import BREAK, NO_TOKENS, Tokens
from lookup_cli.chat.messages import Message, parsed

if TYPE_CHECKING:
    from lookup_cli.llama.tokenizer import Tokenizer

_MAX_CHARACTERS = 1 << 17  # Of the latest messages.
_MIN_LINES = 3
# As `cat -n`, `grep -n` and agents' own readers write them.
_LINE_NUMBER = re.compile(r"^ {0,7}L?\d{1,7}(?:\t|→|[:|] ?)", re.MULTILINE)


def copy_references(
    messages: Sequence[Message], tokenizer: "Tokenizer", *, escapes: bool
) -> Tokens:
    texts = (text.encode(errors="replace") for text in _spellings(messages, escapes=escapes))
    parts = [part for text in texts for part in (tokenizer.encode_inside(text), [BREAK])]
    return np.concatenate([NO_TOKENS, *parts], dtype=np.int32)


def _spellings(messages: Sequence[Message], *, escapes: bool) -> list[str]:
    """Return the spellings that the prompt lacks, the latest last."""
    found: dict[str, None] = {}
    room = _MAX_CHARACTERS
    for message in reversed(messages):
        if room <= 0:
            break
        if message["role"] in ("system", "developer"):
            continue
        shown = message["content"][:room]
        room -= len(shown)
        for text in _strings_in(parsed(shown)):
            if text.count("\n") + 1 < _MIN_LINES:
                continue
            bare, count = _LINE_NUMBER.subn("", text)
            text = bare if count >= _MIN_LINES else text
            spelling = json.dumps(text, ensure_ascii=False)[1:-1] if escapes else text
            if spelling not in shown:
                found[spelling] = None
    return list(found)[::-1]


def _strings_in(value: object) -> Iterator[str]:
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), str):
            yield value
        elif isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value
