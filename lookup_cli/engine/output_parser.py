"""An answer's tokens as reasoning, text and tool calls, while it streams."""

from collections.abc import Iterable, Iterator

from lookup_cli.chat.splitting import Piece, Splitter
from lookup_cli.constraints.structure import Tools
from lookup_cli.engine.answer import Answer
from lookup_cli.engine.events import Call, Event, Finish, Reasoning, Text, Token


class OutputParser:
    """It runs on the consumer's thread, so a long tool call costs the other requests nothing."""

    def __init__(self, answer: Answer) -> None:
        self._answer, self._splitter = answer, Splitter(answer.form)
        self.num_reasoning_tokens = 0
        self._call_text = ""  # The answer's text from the first call on.
        self._arguments_sent: list[int] = []  # In characters, for each call.
        self._content_sent = 0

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
        self._content_sent += len(content)
        self._call_text += call_text
        if finish and self._call_text:  # The model may have said more, after or between its calls.
            content += self._answer.parts.content[self._content_sent :]
        yield from [Reasoning(reasoning)] if reasoning else []
        yield from [Text(content)] if content else []
        yield from self._new_arguments() if call_text else []
        yield from [finish] if finish else []

    def _new_arguments(self) -> Iterator[Call]:
        tools, sent = self._answer.structure, self._arguments_sent
        assert isinstance(tools, Tools), "only an answer with tools has calls"
        calls = self._answer.form.spelled(self._call_text, tools.kinds)
        for number, (name, arguments) in enumerate(calls):
            if number == len(sent):
                sent.append(len(arguments))
                yield Call(number, name, arguments)
            elif more := arguments[sent[number] :]:
                sent[number] += len(more)
                yield Call(number, None, more)
