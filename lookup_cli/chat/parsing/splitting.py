"""An answer's text, split into reasoning, content and tool calls while it streams."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from lookup_cli.chat.parsing.calls import Call, CallReader, Kinds
from lookup_cli.chat.parsing.scanning import first_of, start_of_partial
from lookup_cli.chat.parsing.syntaxes import Syntax, Thinking, is_optional, parts

Kind = Literal["reasoning", "content", "call"]


class Piece(NamedTuple):
    kind: Kind
    text: str


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: list[Call]
    has_broken_call: bool

    def calls_as_json(self) -> list[dict[str, Any]]:
        return [call.as_json(number) for number, call in enumerate(self.calls, 1)]


@dataclass(frozen=True)
class Form:
    """What an answer may hold besides content."""

    thinking: Thinking | None = None
    is_open: bool = False  # Whether the prompt has begun the reasoning.
    syntax: Syntax | None = None
    tool_names: Sequence[str] = ()

    @property
    def triggers(self) -> list[str]:
        return self.syntax.triggers(self.tool_names) if self.syntax else []

    @property
    def marks(self) -> list[str]:
        """The spellings that open and close reasoning and calls."""
        syntax, thinking = self.syntax, self.thinking
        pieces = parts(syntax.opening + syntax.call + syntax.closing) if syntax else []
        tags = [piece.strip() for piece in pieces if re.fullmatch(r"\s*[<\[].+[>\]]\s*", piece)]
        return [*(thinking[:2] if thinking else ()), *self.triggers, *tags]

    def call_reader(self, kinds: Kinds) -> CallReader | None:
        return CallReader(self.syntax, self.triggers, kinds) if self.syntax else None

    def split(self, text: str, kinds: Kinds = lambda _name, _key: ()) -> Parts:
        splitter = Splitter(self)
        pieces = [*splitter.push(text), *splitter.finish()]
        reasoning, content, called = (
            "".join(piece.text for piece in pieces if piece.kind == kind)
            for kind in ("reasoning", "content", "call")
        )
        if (reader := self.call_reader(kinds)) is None:
            return Parts(reasoning, content, [], False)
        remarks = [said.text for said in reader.push(called, is_last=True) if said.kind == "remark"]
        content = "\n".join(filter(None, [content, *remarks]))
        return Parts(reasoning, content, reader.calls, reader.is_broken)


class Splitter:
    """Gives the same pieces, joined, however the text is cut. From a call on, all is "call".

    White space goes at both ends of the reasoning, and where the content meets it or a call.
    """

    def __init__(self, form: Form) -> None:
        self._thinking, self._triggers = form.thinking, form.triggers
        leading = parts(form.syntax.opening)[:1] if form.syntax else []
        self._framing = [
            *(form.thinking.framing if form.thinking else ()),
            *(part[1:-1] for part in leading if is_optional(part) and part[1:-1].strip()),
        ]
        self._kind: Kind | None = "content" if not form.thinking else None
        self._held, self._trims = "", form.is_open
        if form.is_open:
            self._kind = "reasoning"

    @property
    def is_reasoning(self) -> bool:
        return self._kind == "reasoning"

    @property
    def undecided(self) -> str:
        """The end of the text, which is held back because it may yet turn out to be a mark."""
        return self._held

    def push(self, text: str) -> list[Piece]:
        self._held += text
        return [piece for piece in self._settle() if piece.text]

    def finish(self) -> list[Piece]:
        held, self._held = self._held, ""
        if self._kind == "reasoning":
            held = held.rstrip()
        return [Piece(self._kind or "content", held)] if held else []

    def _settle(self) -> Iterator[Piece]:
        if self._kind is None:
            assert self._thinking
            start, text = self._thinking.start, self._held.lstrip()
            if text.startswith(start):
                self._kind, self._held, self._trims = "reasoning", text[len(start) :], True
            elif not start.startswith(text):
                self._kind = "content"
        if self._kind == "reasoning":
            assert self._thinking
            text, mark = self._up_to([self._thinking.end])
            yield Piece("reasoning", text.rstrip())
            if mark:
                self._kind, self._trims = "content", True
        while self._kind == "content":
            text, mark = self._up_to([*self._triggers, *self._framing])
            if mark in self._triggers:
                self._kind, self._held, text = "call", mark + self._held, text.rstrip()
            yield Piece("content", text.rstrip() if mark else text)
            if not mark:
                break
        if self._kind == "call":
            yield Piece("call", self._held)
            self._held = ""

    def _up_to(self, marks: list[str]) -> tuple[str, str]:
        """Take the text up to the first mark, and the mark; or else all that no mark can claim."""
        held = self._held
        if found := first_of(marks, held):
            text, mark, self._held = held[: found.start()], found[0], held[found.end() :]
        else:
            text, mark = held[: start_of_partial(held, marks)], ""
            text = text.rstrip() if marks else text
            self._held = held[len(text) :]
        text = text.lstrip() if self._trims else text
        self._trims = self._trims and not text
        return text, mark
