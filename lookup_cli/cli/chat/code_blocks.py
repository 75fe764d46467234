"""Fenced code in an answer, and `/write`, which puts the last block of it into a file."""

import difflib
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from cache_formats.support.errors import InputError, UsageError, blaming
from cache_formats.support.files import check_writable, replacing
from lookup_cli.chat.messages import Message
from lookup_cli.cli.report.answers import styled
from lookup_cli.cli.report.terminal import (
    colour_is_welcome,
    note,
    printable,
    quiet_note,
    says_yes,
    to_stderr,
)
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.corpus.text import MAX_PROMPT_BYTES, encoding_of, read_small_text

_OPENING = re.compile(r"( *)(`{3,}(?!.*`)|~{3,}) *([\w+#.-]*)")


class Fence(NamedTuple):
    indent: int
    mark: str
    language: str

    @classmethod
    def opened_by(cls, line: str) -> "Fence | None":
        found = _OPENING.match(line)
        return cls(len(found[1]), found[2], found[3]) if found else None

    def is_closed_by(self, line: str) -> bool:
        is_outdented = len(line) - len(line.lstrip(" ")) < self.indent + 4
        return is_outdented and self.mark in line and not line.strip().strip(self.mark[0])


class CodeBlock(NamedTuple):
    code: str
    is_whole: bool


def last_code_block(text: str) -> CodeBlock | None:
    fence, is_found = None, False
    lines: list[str] = []
    for line in text.replace("\r\n", "\n").split("\n"):
        if fence is None:
            if fence := Fence.opened_by(line):
                lines, is_found = [], True
        elif fence.is_closed_by(line):
            fence = None
        else:
            lines.append(re.sub(f"^ {{0,{fence.indent}}}", "", line) + "\n")
    return CodeBlock("".join(lines), fence is None) if is_found else None


_CUTS: dict[str | None, str] = {
    "length": "; raise the token limit with /set n, and then /retry",
    "context": " by a full context; /reset, or start again with a larger -c",
    "interrupted": " by Ctrl-C; /retry writes it again",
    "stop": " by a text of --stop",
}
_DIFF_COLOURS = {"+": "32", "-": "31", "@": "36"}


def write_code(
    path: Path,
    messages: Sequence[Message],
    stop_reason: str | None,
    encoding: str | None,
    reply: Callable[[], str],
) -> None:
    """Write the last code block to `path`, asking before it replaces a file.

    A replaced file keeps its encoding, its byte order mark and its line ends.
    """
    code, mark, line_end = _last_code(messages, stop_reason), b"", "\n"
    check_writable(path)
    if path.exists():
        old = read_small_text(Input(path), MAX_PROMPT_BYTES, Reading(encoding=encoding)).decode()
        with blaming(path, "read"):
            before = path.read_bytes()
        if not _show_diff(path, old, code):
            quiet_note(f"{path} has that code already.")
            return
        note(f"Replace {path}? [y/N]")
        if not says_yes(reply()):
            quiet_note(f"{path} stays as it was.")
            return
        with blaming(path, "read"):
            if path.read_bytes() != before:
                raise InputError(f"{path}: has changed since the diff; /write it again")
        encoding, mark_size = encoding_of(before, encoding)
        mark = before[:mark_size]
        line_end = "\r\n" if "\r\n" in before.decode(encoding, "replace") else "\n"
    try:
        content = mark + code.replace("\n", line_end).encode(encoding or "utf-8")
    except UnicodeError as error:
        raise InputError(f"{path}: cannot hold the code: {error}") from None
    with replacing(path) as file:
        file.write(content)
    num_lines = code.count("\n")
    quiet_note(f"Wrote {num_lines} line{'s' * (num_lines != 1)} to {path}.")


def _last_code(messages: Sequence[Message], stop_reason: str | None) -> str:
    answers = (
        message["content"] for message in reversed(messages) if message["role"] == "assistant"
    )
    if (block := next(filter(None, map(last_code_block, answers)), None)) is None:
        raise UsageError("/write: no answer has a code block; ask for the text in one, between ```")
    if not block.is_whole:
        is_last = messages[-1]["role"] == "assistant" and last_code_block(messages[-1]["content"])
        cause = _CUTS.get(stop_reason if is_last else None, "; it has no closing ```")
        raise UsageError(f"/write: the last code block was cut short{cause}")
    return block.code


def _show_diff(path: Path, old: str, new: str) -> bool:
    sides = (text.removesuffix("\n").split("\n") for text in (old, new))
    lines = list(
        difflib.unified_diff(next(sides), next(sides), str(path), "the answer", lineterm="")
    )
    for line in lines:
        colour = _DIFF_COLOURS.get(line[:1]) if colour_is_welcome(sys.stderr) else None
        to_stderr(styled(printable(line, keep="\t"), colour))
    return bool(lines)
