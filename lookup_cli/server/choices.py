"""One answer under way, read bit by bit in OpenAI's terms."""

import secrets
from typing import Any

from lookup_cli.chat.splitting import Splitter
from lookup_cli.constraints.structure import Tools
from lookup_cli.constraints.validation import why_invalid
from lookup_cli.engine.sequence import Sequence
from lookup_cli.llama.logits import Logprobs
from lookup_cli.llama.tokenizer import Tokenizer

Json = dict[str, Any]


class Choice:
    """The engine's thread adds to the answer while another reads it. It never waits for that."""

    def __init__(self, index: int, sequence: Sequence, tokenizer: Tokenizer, scores: bool) -> None:
        self.index, self.sequence, self.answer = index, sequence, sequence.answer
        self._tokenizer, self._scores = tokenizer, scores
        self._num_read = 0
        self.is_read = False
        self.num_reasoned = 0

    @property
    def has_news(self) -> bool:
        return not self.is_read and (
            self.sequence.is_done or self._num_read < len(self.answer.texts)
        )

    def read(self, *, streams: bool) -> Json | None:
        """Return what has come since the last call, if that shows."""
        is_done, answer = self.sequence.is_done, self.answer
        if error := self.sequence.error:
            raise error
        start, self._num_read, self.is_read = self._num_read, len(answer.texts), is_done
        said = self._said(answer.texts[start : self._num_read], streams=streams)
        stop = self._num_read - (is_done and answer.stop_reason == "eos")
        scored = [
            (token, found)
            for token, found in zip(
                answer.tokens[start:stop], answer.logprobs[start:], strict=False
            )
            if not self._tokenizer.ends_generation(token)
        ]
        if not (is_done or scored or any(said.values())):
            return None
        return {
            "index": self.index,
            **said,
            "logprobs": self._logprobs(scored) if self._scores else None,
            "finish_reason": self._finish_reason if is_done else None,
        }

    def caveats(self) -> Json:
        """It may take a while."""
        answer = self.answer
        cause = answer.structure and why_invalid(answer.structure, answer.parts, answer.stop_reason)
        return {"invalid": cause} if cause else {}

    @property
    def _finish_reason(self) -> str:
        return "stop" if self.answer.stop_reason in ("eos", "stop") else "length"

    def _said(self, texts: list[str], *, streams: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, scored: list[tuple[int, Logprobs]]) -> Json:
        raise NotImplementedError


class TextChoice(Choice):
    def __init__(self, *given: Any, echo: str) -> None:
        super().__init__(*given)
        self._echo, self._offset = echo, 0

    def _said(self, texts: list[str], *, streams: bool) -> Json:
        echo, self._echo = self._echo, ""
        return {"text": echo + "".join(texts)}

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
    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self._splitter = Splitter(self.answer.form)
        self._called = ""  # The text from the first call on.
        self._arguments_sent: list[int] = []  # Characters, for each call.
        self._content_sent = 0

    @property
    def _finish_reason(self) -> str:
        has_called = self._arguments_sent and self.answer.stop_reason == "eos"
        return "tool_calls" if has_called else super()._finish_reason

    def _said(self, texts: list[str], *, streams: bool) -> Json:
        pieces = []
        for text in texts:
            self.num_reasoned += self._splitter.is_reasoning
            pieces += self._splitter.push(text)
        pieces += self._splitter.finish() if self.is_read else []
        reasoning, content, called = (
            "".join(piece.text for piece in pieces if piece.kind == kind)
            for kind in ("reasoning", "content", "call")
        )
        self._content_sent += len(content)
        if self.is_read and (self._called or called):  # What it said after or between its calls.
            content += self.answer.parts.content[self._content_sent :]
        calls = self._new_of_calls(called) if called else []
        parts = {"content": content, "reasoning_content": reasoning, "tool_calls": calls}
        said = {name: part for name, part in parts.items() if part}
        if streams:
            return {"delta": said}
        for call in calls:
            del call["index"]
        empty = {"role": "assistant", "content": None if calls else "", "refusal": None}
        return {"message": empty | said}

    def _new_of_calls(self, text: str) -> list[Json]:
        tools, sent, deltas = self.answer.structure, self._arguments_sent, []
        assert isinstance(tools, Tools)
        self._called += text
        for index, (name, arguments) in enumerate(
            self.answer.form.spelled(self._called, tools.kinds)
        ):
            if index == len(sent):
                call = {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
                function = {"name": name, "arguments": arguments}
                deltas.append({"index": index, **call, "function": function})
                sent.append(len(arguments))
            elif more := arguments[sent[index] :]:
                deltas.append({"index": index, "function": {"arguments": more}})
                sent[index] += len(more)
        return deltas

    def _logprobs(self, scored: list[tuple[int, Logprobs]]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            piece = self._tokenizer.piece(token)
            return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": [*piece]}

        content = [
            entry(token, found.own) | {"top_logprobs": [entry(*other) for other in found.top]}
            for token, found in scored
        ]
        return {"content": content, "refusal": None}
