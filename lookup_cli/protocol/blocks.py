"""An answer as blocks of reasoning, text and calls, which both Responses and Messages stream."""

import base64
import binascii
import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import from_json

from lookup_cli.chat.messages import parsed
from lookup_cli.engine.answer import OutputParser
from lookup_cli.engine.events import Call, Failure, Finish, Reasoning, Text
from lookup_cli.engine.generation import Generation

Change = Literal["opened", "grew", "closed"]

_OPAQUE = "lookup:"


@dataclass
class AnswerBlock:
    index: int
    kind: str  # "reasoning", "text" or "call".
    name: str = ""  # Of the tool.
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False  # By the length, or a full context.

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Blocks:
    def __init__(self, generation: Generation) -> None:
        self._generation, self.answer = generation, generation.answer
        self.parser = OutputParser(self.answer)
        self.all: list[AnswerBlock] = []
        self.stop_string: str | None = None

    def read(self) -> Iterator[tuple[Change, AnswerBlock]]:
        """Yield what has come since the last call. A block that grew has that as its last piece."""
        for event in self.parser.parse(self._generation.poll()):
            match event:
                case Failure(error):
                    raise error
                case Reasoning(text) | Text(text):
                    kind = "text" if isinstance(event, Text) else "reasoning"
                    if not self.all or self.all[-1].kind != kind:
                        yield from self._open(kind)
                    yield self._grow(text)
                case Call(_, str(name), _):
                    yield from self._open("call", name)
                case Call(_, None, arguments):
                    yield self._grow(arguments)
                case Finish(reason, stop_string):
                    self.stop_string = stop_string
                    if all(block.kind == "reasoning" for block in self.all) and reason in (
                        "eos",
                        "stop",
                    ):
                        yield from self._open(
                            "text"
                        )  # Clients expect an answer, if only an empty one.
                    for block in self.all[-1:]:
                        block.is_cut = reason in ("length", "context")
                        yield "closed", block

    def _open(self, kind: str, name: str = "") -> Iterator[tuple[Change, AnswerBlock]]:
        if self.all:
            yield "closed", self.all[-1]
        self.all.append(AnswerBlock(len(self.all), kind, name))
        yield "opened", self.all[-1]

    def _grow(self, text: str) -> tuple[Change, AnswerBlock]:
        self.all[-1].pieces.append(text)
        return "grew", self.all[-1]


def as_opaque(reasoning: str) -> str:
    """Wrap reasoning for a field that a client sends back unread. Nothing is encrypted."""
    return _OPAQUE + base64.b64encode(reasoning.encode(errors="replace")).decode()


def from_opaque(given: object) -> str:
    """Another service's own fields give nothing."""
    if isinstance(given, str) and given.startswith(_OPAQUE):
        with contextlib.suppress(binascii.Error, ValueError):
            return base64.b64decode(given.removeprefix(_OPAQUE)).decode()
    return ""


def as_object(arguments: str) -> dict[str, Any]:
    """Arguments that were cut short give as much as is whole, as in Anthropic's own client."""
    if isinstance(value := parsed(arguments), dict):
        return value
    try:
        value = from_json(arguments, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
