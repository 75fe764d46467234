"""Records from JSON Lines, and from a JSON array that is never held whole."""

import json
import re
from collections.abc import Iterator
from typing import Any

from cache_formats.support.errors import InputError
from lookup_cli.base.json_text import DECODER, check_nesting, parse_json, within_limits
from lookup_cli.corpus.logs.records import Record
from lookup_cli.corpus.settings import Input
from lookup_cli.corpus.text import MAX_LINE_CHARACTERS, numbered_lines

_WRAPPERS = ("data", "requests", "records", "rows", "items", "logs", "examples", "results")
_OF_A_RECORD = {"prompt", "completion", "messages", "conversations", "instruction", "text"}
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")


def read_json_lines(source: Input, texts: Iterator[str]) -> Iterator[Record | InputError]:
    for number, line in numbered_lines(source, texts):
        # Joining files with `cat` leaves a byte order mark in the middle.
        if line := line.strip().lstrip("\ufeff"):
            where = f"{source}: line {number}"
            try:
                yield _record(
                    parse_json(line, where), where, "a .jsonl has one object on each line"
                )
            except InputError as error:
                yield error


def _record(fields: object, where: str, rule: str) -> Record | InputError:
    if isinstance(fields, dict):
        return Record(fields, where)
    return InputError(f"{where}: is not a JSON object; {rule}")


def read_json(source: Input, texts: Iterator[str]) -> Iterator[Record | InputError]:
    """Read arrays of objects, and objects, one after another."""
    scanner, in_array = _Scanner(source, texts), False
    while mark := scanner.peek():
        if mark == ("]" if in_array else "["):
            scanner.position, in_array = scanner.position + 1, not in_array
            continue
        where, value = scanner.take()
        may_wrap = isinstance(value, dict) and not in_array
        wrapped = value if may_wrap and _OF_A_RECORD.isdisjoint(map(str.lower, value)) else {}
        listed = next(
            (wrapped[key] for key in _WRAPPERS if isinstance(wrapped.get(key), list)), None
        )
        for number, fields in enumerate([value] if listed is None else listed, 1):
            place = where if listed is None else f"{source}: record {number}"
            yield _record(fields, place, "a .json log is an array of objects")
    if in_array:
        raise InputError(f"{source}: is not valid JSON: it ends inside its array")


class _Scanner:
    def __init__(self, source: Input, texts: Iterator[str]) -> None:
        self._source, self._texts = source, texts
        self._text, self._line = "", 1
        self.position = 0

    def peek(self) -> str:
        while True:
            self._advance(_BETWEEN_RECORDS.match(self._text, self.position).end())  # type: ignore[union-attr]
            if self.position < len(self._text) or not self._read_more():
                return self._text[self.position : self.position + 1]

    def take(self) -> tuple[str, Any]:
        where = f"{self._source}: line {self._line}"
        with within_limits(where):
            while True:
                try:
                    value, end = DECODER.raw_decode(self._text, self.position)
                    break
                except json.JSONDecodeError as error:
                    line = self._line + self._text.count("\n", self.position, error.pos)
                    # A value that is merely incomplete fails at its end, or in its last string.
                    may_go_on = error.pos > len(self._text) - 16 or "Unterminated" in error.msg
                    if not (may_go_on and self._read_more()):
                        message = f"{self._source}: is not valid JSON at line {line}: {error.msg}"
                        raise InputError(message) from None
            check_nesting(self._text[self.position : end], value)
        self._advance(end)
        return where, value

    def _advance(self, end: int) -> None:
        self._line += self._text.count("\n", self.position, end)
        self.position = end

    def _read_more(self) -> bool:
        """Double the buffer, so that a long record is parsed only a few times. False at the end."""
        held = self._text[self.position :]
        if len(held) > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{self._source}: line {self._line}: the record is past the limit of "
                f"{MAX_LINE_CHARACTERS:,} characters"
            )
        parts, size = [held], 0
        for text in self._texts:
            parts.append(text)
            size += len(text)
            if size > min(len(held), MAX_LINE_CHARACTERS - len(held)):
                break
        self._text, self.position = "".join(parts), 0
        return size > 0
