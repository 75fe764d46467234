"""Anthropic's Messages API: an answer as content blocks, and the events that build them."""

import secrets
from collections.abc import Iterator

from pydantic_core import from_json

from lookup_cli.chat.messages import parsed
from lookup_cli.engine.request import Request
from lookup_cli.server.answering import Frame, Json, Reply, caveats_of, frame
from lookup_cli.server.blocks import Block, Blocks, as_opaque
from lookup_cli.server.errors import MESSAGES_PATH, ApiError
from lookup_cli.server.messages_body import MessagesBody
from lookup_cli.server.requests import chat_requests
from lookup_cli.server.usage import timings_of

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {
    "eos": "end_turn",
    "stop": "stop_sequence",
    "length": "max_tokens",
    "context": "model_context_window_exceeded",
}


class MessagesReply(Reply):
    body: MessagesBody

    def requests(self) -> list[Request]:
        return chat_requests(self.body, self.service, self.ignored_fields)

    def begin(self) -> None:
        self._blocks = Blocks(self.generations[0])
        self._hides_thinking = bool(self.body.thinking and self.body.thinking.display == "omitted")

    def whole(self) -> Json:
        for _ in self._blocks.read():
            pass
        content = list(map(self._content, self._blocks.all))
        return self._message() | {"content": content} | self._stop() | self._figures()

    def opening(self) -> Iterator[Frame]:
        yield _event("message_start", message=self._message())

    def keep_alive(self) -> str:
        return _event("ping")

    def news(self) -> Iterator[Frame]:
        for change, block in self._blocks.read():
            is_reasoning, (kind, field) = block.kind == "reasoning", _DELTAS[block.kind]
            if change == "opened":
                opened = self._content(block) | ({"signature": ""} if is_reasoning else {})
                yield _event("content_block_start", index=block.index, content_block=opened)
            elif change == "grew" and not (is_reasoning and self._hides_thinking):
                yield _delta(block, {"type": kind, field: block.pieces[-1]})
            elif change == "closed":
                if is_reasoning:
                    yield _delta(
                        block, {"type": "signature_delta", "signature": self._signature(block)}
                    )
                yield _event("content_block_stop", index=block.index)

    def closing(self) -> Iterator[Frame]:
        yield lambda: _event("message_delta", delta=self._stop(), **self._figures())
        yield _event("message_stop")

    def failure(self, error: ApiError) -> str:
        return frame(error.as_json(MESSAGES_PATH), is_named=True)

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            shown = "" if self._hides_thinking else block.text
            return {"type": "thinking", "thinking": shown, "signature": self._signature(block)}
        call = {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name}
        return call | {"input": _as_object(block.text)}

    def _signature(self, block: Block) -> str:
        """Reasoning that is not shown must still come back with the next turn."""
        return as_opaque(block.text if self._hides_thinking else "")

    def _message(self) -> Json:
        """How much of the prompt is cached is not known yet, so the last event says it again."""
        return {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self.service.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": self._blocks.answer.n_prompt, "output_tokens": 0},
            **self.caveats,
        }

    def _stop(self) -> Json:
        blocks = self._blocks
        reason = _STOP_REASONS[blocks.answer.stop_reason or "eos"]
        reason = "tool_use" if reason == "end_turn" and blocks.parser.num_calls else reason
        return {"stop_reason": reason, "stop_sequence": blocks.stop_string}

    def _figures(self) -> Json:
        answer = self._blocks.answer
        usage = {
            "input_tokens": answer.n_evaluated,  # Anthropic counts the cached ones apart.
            "cache_read_input_tokens": answer.n_prompt - answer.n_evaluated,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(answer.tokens),
        }
        caveats = caveats_of(answer, "max_tokens", "stop_sequences")
        return {"usage": usage, "timings": timings_of(answer), **caveats}


def _as_object(arguments: str) -> object:
    """Arguments that were cut short give as much as is whole, as in Anthropic's own client."""
    if isinstance(value := parsed(arguments), dict):
        return value
    try:
        value = from_json(arguments, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _delta(block: Block, delta: Json) -> str:
    return _event("content_block_delta", index=block.index, delta=delta)


def _event(kind: str, **fields: object) -> str:
    return frame({"type": kind, **fields}, is_named=True)
