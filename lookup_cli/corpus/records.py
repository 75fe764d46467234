"""JSON Lines: one request or document on each line."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cache_formats.errors import InputError
from cache_formats.tables import Tokens
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.corpus.streams import OnBytes, ignore_bytes, read_blocks
from lookup_cli.corpus.text import decode
from lookup_cli.corpus.token_files import checked_ids
from lookup_cli.nesting import nesting

RECORD_SUFFIXES = (".jsonl", ".ndjson")
MAX_LINE_CHARACTERS = 1 << 26
MAX_NESTING = 100

Content = bytes | Tokens
Message = dict[str, Any]


@dataclass(frozen=True)
class Record:
    fields: dict[str, Any]
    where: str

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.where}: {cause}")

    def first_of(self, *names: str) -> str:
        """Return the first of these fields that the record has."""
        for name in names:
            if self.get(name) is not None:
                return name
        wanted = " or ".join(map(repr, names))
        has = ", ".join(map(repr, itertools.islice(self.fields, 12))) or "nothing"
        raise self.error(f"has no {wanted} (it has {has[:200]}); name the field with --field")

    def get(self, name: str) -> Any:
        """Look a field up. Dots reach into objects and lists: "choices.0.text"."""
        if name in self.fields:
            return self.fields[name]
        value: Any = self.fields
        for step in name.split("."):
            if isinstance(value, list):
                value = {str(index): item for index, item in enumerate(value)}
            value = value.get(step) if isinstance(value, dict) else None
        return value

    def holds_messages(self, name: str) -> bool:
        value = self.get(name)
        return isinstance(value, list) and any(isinstance(item, dict) for item in value)

    def content(self, name: str, vocabulary_size: int | None) -> Content:
        """Read a field that is text or a list of token ids."""
        value = self.get(name)
        if isinstance(value, str):
            return self.utf8(value)
        if isinstance(value, list) and all(type(item) is int for item in value):
            return checked_ids(np.array(value, object), vocabulary_size, f"{self.where}: {name!r}")
        raise self.error(f"{name!r} is neither text nor a list of token ids")

    def messages(self, name: str) -> list[Message]:
        """Read OpenAI-style messages, with each one's content as plain text."""
        messages = self.get(name)
        if not isinstance(messages, list) or not all(
            isinstance(message, dict) and isinstance(message.get("role"), str)
            for message in messages
        ):
            raise self.error(f"{name!r} is not a list of objects with a 'role'")
        return [{**message, "content": self._text(message.get("content"))} for message in messages]

    def spoken(self, message: Message) -> bytes:
        """Return what a message says, with its tool calls as a model writes them."""
        calls = message.get("tool_calls")
        lines = [message["content"], *map(_call_text, calls if isinstance(calls, list) else [])]
        return self.utf8("\n".join(filter(None, lines)))

    def utf8(self, text: str) -> bytes:
        try:
            return text.encode()
        except UnicodeEncodeError as error:
            half = ascii(text[error.start])
            raise self.error(f"is not valid Unicode: {half} is half of a character") from None

    def _text(self, content: object) -> str:
        if isinstance(content, list):
            parts = (part.get("text") if isinstance(part, dict) else part for part in content)
            return "".join(part for part in parts if isinstance(part, str))
        if content is None or isinstance(content, str):
            return content or ""
        raise self.error("a message's 'content' is neither text nor a list of parts")


def read_records(
    source: Input,
    reading: Reading,
    on_bytes: OnBytes = ignore_bytes,
    *,
    bare_field: str | None = None,
) -> Iterator[Record]:
    """With `bare_field`, a line is not JSON, but the text of that one field."""
    for number, line in numbered_lines(
        source, decode(source, read_blocks(source, on_bytes), reading)
    ):
        # Joining files with `cat` leaves a byte order mark in the middle.
        if not (line := line.strip().lstrip("\ufeff")):
            continue
        where = f"{source}: line {number}"
        fields = {bare_field: line} if bare_field else parse_json(line, where)
        if not isinstance(fields, dict):
            raise InputError(f"{where}: is not a JSON object; a .jsonl has one on each line")
        yield Record(fields, where)


def parse_json(text: str, where: str) -> Any:
    try:
        value = json.loads(text, strict=False)
        if text.count("{") + text.count("[") > MAX_NESTING and nesting(value) > MAX_NESTING:
            raise RecursionError
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column" if "\n" in text else "column"
        raise InputError(
            f"{where}: is not valid JSON at {place} {error.colno}: {error.msg}"
        ) from None
    except RecursionError:
        raise InputError(
            f"{where}: is nested deeper than the limit of {MAX_NESTING} levels"
        ) from None
    except ValueError:
        raise InputError(f"{where}: holds a number with too many digits") from None
    return value


def _call_text(call: object) -> str:
    function = call.get("function", call) if isinstance(call, dict) else call
    if isinstance(function, dict) and isinstance(function.get("arguments"), str):
        name = json.dumps(function.get("name"), ensure_ascii=False)
        return f'{{"name": {name}, "arguments": {function["arguments"]}}}'
    return json.dumps(function, ensure_ascii=False)


def numbered_lines(source: Input, texts: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Split at "\\n" alone: JSON strings may hold the other Unicode line separators."""
    held: list[str] = []
    number, held_size = 1, 0
    for text in itertools.chain(texts, ["\n"]):
        *ended, rest = text.split("\n")
        for end in ended:
            yield number, "".join([*held, end])
            number, held, held_size = number + 1, [], 0
        held.append(rest)
        held_size += len(rest)
        if held_size > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{source}: line {number}: is past the limit of {MAX_LINE_CHARACTERS:,} characters"
            )
