"""One answer's events, written as a choice of OpenAI's API."""

import secrets
from typing import Any

from lookup_cli.constraints.validation import why_invalid
from lookup_cli.engine.events import Call, Event, Failure, Finish, Progress, Reasoning, Text, Token
from lookup_cli.engine.generation import Generation
from lookup_cli.engine.output_parser import OutputParser
from lookup_cli.llama.logits import Logprobs
from lookup_cli.llama.tokenizer import Tokenizer

Json = dict[str, Any]


class Choice:
    def __init__(self, index: int, generation: Generation, tokenizer: Tokenizer) -> None:
        self.index, self.generation, self.answer = index, generation, generation.answer
        self._tokenizer = tokenizer
        self.is_finished = self.has_failed = False
        self.progress: Progress | None = None  # The latest, until the response has sent it.

    @property
    def num_reasoning_tokens(self) -> int:
        return 0

    def read(self, *, streams: bool) -> Json | None:
        """Return what has come since the last call, or None if there is nothing to show."""
        events, scored, has_ended = self.generation.poll(), [], False
        for event in events:
            match event:
                case Failure(error):
                    self.has_failed = True
                    raise error
                case Progress():
                    self.progress = event
                case Token(token, _, _, Logprobs() as found):
                    scored += [] if self._tokenizer.ends_generation(token) else [(token, found)]
                case Finish():
                    self.is_finished = has_ended = True
        said = self._said(events, streams=streams)
        if not (has_ended or scored or any(said.values())):
            return None
        wants_logprobs = self.generation.request.num_logprobs is not None
        return {
            "index": self.index,
            **said,
            "logprobs": self._logprobs(scored) if wants_logprobs else None,
            "finish_reason": self._finish_reason if has_ended else None,
        }

    def caveats(self) -> Json:
        """Return why the answer is invalid, if it is. Call this off the event loop: it is slow."""
        answer = self.answer
        cause = answer.structure and why_invalid(answer.structure, answer.parts, answer.stop_reason)
        return {"invalid": cause} if cause else {}

    @property
    def _finish_reason(self) -> str:
        return "stop" if self.answer.stop_reason in ("eos", "stop") else "length"

    def _said(self, events: list[Event], *, streams: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, scored: list[tuple[int, Logprobs]]) -> Json:
        raise NotImplementedError


class TextChoice(Choice):
    def __init__(self, index: int, generation: Generation, tokenizer: Tokenizer, echo: str) -> None:
        super().__init__(index, generation, tokenizer)
        self._echo, self._offset = echo, 0

    def _said(self, events: list[Event], *, streams: bool) -> Json:
        echo, self._echo = self._echo, ""
        return {"text": echo + "".join(event.text for event in events if isinstance(event, Token))}

    def _logprobs(self, scored: list[tuple[int, Logprobs]]) -> Json:
        decode, offsets = self._tokenizer.decode, []
        texts = [decode([token]) for token, _ in scored]
        for text in texts:
            offsets.append(self._offset)
            self._offset += len(text)
        return {
            "tokens": texts,
            "token_logprobs": [found.own for _, found in scored],
            "top_logprobs": [{decode([t]): value for t, value in found.top} for _, found in scored],
            "text_offset": offsets,
        }


class ChatChoice(Choice):
    def __init__(self, index: int, generation: Generation, tokenizer: Tokenizer) -> None:
        super().__init__(index, generation, tokenizer)
        self._parser, self._has_called = OutputParser(self.answer), False

    @property
    def num_reasoning_tokens(self) -> int:
        return self._parser.num_reasoning_tokens

    @property
    def _finish_reason(self) -> str:
        has_called = self._has_called and self.answer.stop_reason == "eos"
        return "tool_calls" if has_called else super()._finish_reason

    def _said(self, events: list[Event], *, streams: bool) -> Json:
        said: Json = {}
        for event in self._parser.parse(events):
            match event:
                case Reasoning(text):
                    said["reasoning_content"] = text
                case Text(text):
                    said["content"] = text
                case Call():
                    self._has_called = True
                    said.setdefault("tool_calls", []).append(_call_json(event, streams=streams))
        if streams:
            return {"delta": said}
        content = None if "tool_calls" in said else ""
        return {"message": {"role": "assistant", "content": content, "refusal": None} | said}

    def _logprobs(self, scored: list[tuple[int, Logprobs]]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            piece = self._tokenizer.piece(token)
            return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": [*piece]}

        content = [
            entry(token, found.own) | {"top_logprobs": [entry(*other) for other in found.top]}
            for token, found in scored
        ]
        return {"content": content, "refusal": None}


def _call_json(call: Call, *, streams: bool) -> Json:
    index = {"index": call.number} if streams else {}
    if call.name is None:
        return {**index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {
        **index,
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": function,
    }
