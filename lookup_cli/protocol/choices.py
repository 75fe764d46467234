"""One answer's events, written as a choice of OpenAI's API."""

import secrets
from dataclasses import replace

from lookup_cli.engine.events import (
    Call,
    Event,
    Failure,
    Finish,
    Progress,
    PromptLogprobs,
    Reasoning,
    Text,
    Token,
)
from lookup_cli.engine.generation import Generation
from lookup_cli.engine.output_parser import OutputParser
from lookup_cli.llama.logits import Logprobs
from lookup_cli.llama.tokenizer import Tokenizer
from lookup_cli.protocol.reply import Json, invalidity_of

Scored = list[tuple[int, Logprobs]]


class Choice:
    def __init__(self, index: int, generation: Generation, tokenizer: Tokenizer) -> None:
        self.index, self.generation, self.answer = index, generation, generation.answer
        self._tokenizer, self._num_scored = tokenizer, 1
        self.progress: Progress | None = None  # The latest, until the response has sent it.

    @property
    def num_reasoning_tokens(self) -> int:
        return 0

    def read(self, *, streams: bool) -> Json | None:
        """Return what has come since the last call, or None if there is nothing to show."""
        events, has_ended = self.generation.poll(), False
        scored: Scored = []
        for event in events:
            match event:
                case Failure(error):
                    raise error
                case Progress():
                    self.progress = event
                case PromptLogprobs(scores):
                    scored += self._of_the_prompt(scores)
                case Token(token, _, _, Logprobs() as found):
                    scored += [] if self._tokenizer.ends_generation(token) else [(token, found)]
                case Finish():
                    has_ended = True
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
        return invalidity_of(self.answer, "max_tokens", "stop")

    def _of_the_prompt(self, scores: list[Logprobs]) -> Scored:
        start, self._num_scored = self._num_scored, self._num_scored + len(scores)
        tokens = self.generation.request.prompt_tokens[start : self._num_scored].tolist()
        return list(zip(tokens, scores, strict=True))

    @property
    def _finish_reason(self) -> str:
        return "stop" if self.answer.stop_reason in ("eos", "stop") else "length"

    def _said(self, events: list[Event], *, streams: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, scored: Scored) -> Json:
        raise NotImplementedError


class TextChoice(Choice):
    def __init__(
        self, index: int, generation: Generation, tokenizer: Tokenizer, echo: str | list[int]
    ) -> None:
        super().__init__(index, generation, tokenizer)
        self._echo, self._offset = echo if isinstance(echo, str) else tokenizer.decode(echo), 0
        # Nothing predicts a prompt's first token. It is not shown if it is a BOS that we added.
        is_added = isinstance(echo, str) and len(tokenizer.opening)
        is_shown = generation.request.scores_prompt and not is_added
        self._unscored = generation.request.prompt_tokens[: int(is_shown)].tolist()

    def _said(self, events: list[Event], *, streams: bool) -> Json:
        echo, self._echo = self._echo, ""
        return {"text": echo + "".join(event.text for event in events if isinstance(event, Token))}

    def _logprobs(self, scored: Scored) -> Json:
        decode, offsets, first, self._unscored = self._tokenizer.decode, [], self._unscored, []
        texts = [decode([token]) for token in (*first, *(token for token, _ in scored))]
        for text in texts:
            offsets.append(self._offset)
            self._offset += len(text)
        tops = [{decode([token]): value for token, value in found.top} for _, found in scored]
        return {
            "tokens": texts,
            "token_logprobs": [*[None] * len(first), *(found.own for _, found in scored)],
            "top_logprobs": [*[None] * len(first), *tops],
            "text_offset": offsets,
        }


class ChatChoice(Choice):
    def __init__(
        self, index: int, generation: Generation, tokenizer: Tokenizer, reasoning_format: str
    ) -> None:
        """llama-server's formats "none" and "deepseek-legacy" leave reasoning in the content."""
        super().__init__(index, generation, tokenizer)
        self._parser, self._format = OutputParser(self.answer), reasoning_format
        self._is_inside_reasoning = False

    @property
    def num_reasoning_tokens(self) -> int:
        return self._parser.num_reasoning_tokens

    @property
    def _finish_reason(self) -> str:
        has_called = self._parser.num_calls and self.answer.stop_reason == "eos"
        return "tool_calls" if has_called else super()._finish_reason

    def _said(self, events: list[Event], *, streams: bool) -> Json:
        texts, calls = {"reasoning_content": "", "content": ""}, list[Call]()
        for event in self._parser.parse(events):
            if self._format in ("none", "deepseek-legacy"):
                texts["content"] += self._inline(event)
            match event:
                case Reasoning(text) if self._format != "none":
                    texts["reasoning_content"] += text
                case Text(text):
                    texts["content"] += text
                case Call(number, _, more) if calls and calls[-1].number == number:
                    calls[-1] = replace(calls[-1], arguments=calls[-1].arguments + more)
                case Call():
                    calls.append(event)
        said: Json = {name: text for name, text in texts.items() if text}
        said |= (
            {"tool_calls": [_call_json(call, streams=streams) for call in calls]} if calls else {}
        )
        if streams:
            return {"delta": said}
        content = None if "tool_calls" in said else ""
        return {"message": {"role": "assistant", "content": content, "refusal": None} | said}

    def _inline(self, event: Event) -> str:
        """Return reasoning with its marks."""
        thinking, was_inside = self.answer.form.thinking, self._is_inside_reasoning
        if not (thinking and isinstance(event, Reasoning | Text | Call)):
            return ""
        self._is_inside_reasoning = isinstance(event, Reasoning)
        if isinstance(event, Reasoning):
            return thinking.start * (not was_inside) + event.text
        return thinking.end * was_inside

    def _logprobs(self, scored: Scored) -> Json:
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
