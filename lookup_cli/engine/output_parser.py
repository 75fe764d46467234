"""An answer's tokens as reasoning, text and tool calls, while it streams."""

import itertools
from collections.abc import Iterable, Iterator

from lookup_cli.chat.calls import Said
from lookup_cli.chat.splitting import Piece, Splitter
from lookup_cli.constraints.structure import Tools
from lookup_cli.engine.answer import Answer
from lookup_cli.engine.events import Call, Event, Finish, Reasoning, Text, Token


class OutputParser:
    """It runs on the consumer's thread, so a long tool call costs the other requests nothing."""

    def __init__(self, answer: Answer) -> None:
        self._splitter, tools = Splitter(answer.form), answer.structure
        self._reader = answer.form.call_reader(tools.kinds) if isinstance(tools, Tools) else None
        self.num_reasoning_tokens = self.num_calls = 0
        self._has_content = False

    def parse(self, events: Iterable[Event]) -> Iterator[Event]:
        """Yield `events`, and what their tokens say. A `Finish` stays last."""
        pieces: list[Piece] = []
        finish = None
        for event in events:
            if isinstance(event, Finish):
                finish = event
                continue
            if isinstance(event, Token):
                self.num_reasoning_tokens += self._splitter.is_reasoning
                pieces += self._splitter.push(event.text)
            yield event
        pieces += self._splitter.finish() if finish else []
        reasoning, content, call_text = (
            "".join(piece.text for piece in pieces if piece.kind == kind)
            for kind in ("reasoning", "content", "call")
        )
        self._has_content |= bool(content)
        yield from [Reasoning(reasoning)] if reasoning else []
        yield from [Text(content)] if content else []
        if self._reader and (call_text or finish):
            yield from self._events_of(self._reader.push(call_text, is_last=bool(finish)))
        yield from [finish] if finish else []

    def _events_of(self, said: list[Said]) -> Iterator[Event]:
        for kind, same in itertools.groupby(said, lambda part: part.kind):
            text = "".join(part.text for part in same)
            if kind == "remark":
                yield Text("\n" * self._has_content + text)
                self._has_content = True
            elif kind == "name":
                self.num_calls += 1
                yield Call(self.num_calls - 1, text, "")
            else:
                yield Call(self.num_calls - 1, None, text)
