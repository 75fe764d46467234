"""Fenced code in an answer."""

import re
from typing import NamedTuple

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
