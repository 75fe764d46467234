"""Anthropic's Messages API."""

import re
import secrets
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from cache_formats.support.errors import FieldError
from lookup_cli.engine.generation import Generation
from lookup_cli.engine.request_fields import read_text
from lookup_cli.protocol.blocks import AnswerBlock, Blocks, as_object, as_opaque, from_opaque
from lookup_cli.protocol.bodies import Nested, Objects, Stops
from lookup_cli.protocol.chats import Chat, ConversationBody, Toolbox
from lookup_cli.protocol.errors import MESSAGES_PATH, ApiError
from lookup_cli.protocol.host import MAX_MESSAGES, Host
from lookup_cli.protocol.reply import Frame, Json, Reply, figures_of, frame, invalidity_of

# Only Anthropic's own service can read these.
_HOSTED_BLOCKS = re.compile(
    r"redacted_thinking|(server|mcp)_tool_use|\w+_tool_result|mcp_tool_listing|fallback"
)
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


class OutputConfig(Nested):
    effort: str | None = None
    format: dict[str, Any] | None = None


class Turn(Nested):
    role: Literal["user", "assistant", "system"]
    content: str | Objects = ""
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: OutputConfig | None = None

    @property
    def blocks(self) -> list[dict[str, Any]]:
        content = self.content
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Thinking(Nested):
    type: str
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: str | None = None


class CountedBody(ConversationBody):
    """What counting tokens takes."""

    messages: Annotated[list[Turn], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    system: str | Objects = ""
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    stop_sequences: Stops | None = None
    tools: Objects = []
    tool_choice: dict[str, Any] | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: dict[str, Any] | None = None  # An earlier name.

    NAMES: ClassVar[dict[str, str]] = {
        "stop": "stop_sequences",
        "response_format": "output_config.format",
        "reasoning_budget": "thinking.budget_tokens",
    }

    def chat(self, host: Host) -> Chat:
        thinking, choice = self.thinking, self.tool_choice
        self.ignore_keys("tool_choice", choice, "type", "name", "disable_parallel_tool_use")
        chat = Chat(Toolbox(self, self.tools), effort=self.output_config.effort)
        chat.fields = {
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences and list(filter(None, self.stop_sequences)),
            "response_format": self.output_config.format or self.output_format,
            "tool_choice": choice,
            "parallel_tool_calls": not (choice or {}).get("disable_parallel_tool_use"),
            "reasoning_budget": thinking and thinking.budget_tokens,
            "reasoning": thinking and ("off" if thinking.type == "disabled" else "on"),
        }
        if read_text("system", self.system):
            chat.entries.append({"role": "system", "content": self.system})
        last_user = max(
            (n for n, turn in enumerate(self.messages) if turn.role == "user"), default=0
        )
        for number, turn in enumerate(self.messages):
            if turn.clear_at != "next_user_message" or number > last_user:
                self._add(turn, chat)
        return chat

    def _add(self, turn: Turn, chat: Chat) -> None:
        if config := turn.output_config:
            chat.effort = config.effort or chat.effort
            self.ignore_keys("messages.output_config", dict(config), "effort")
        blocks = [own for block in turn.blocks for own in self._readable(block, chat.tools)]
        if turn.role == "assistant" and chat.entries and chat.entries[-1]["role"] == "assistant":
            chat.entries[-1]["content"] += blocks  # As in that service, answers in a row are one.
        elif turn.role != "system" or any(block.get("text", True) for block in blocks):
            chat.entries.append({"role": turn.role, "content": blocks})

    def _readable(self, block: dict[str, Any], tools: Toolbox) -> Iterator[dict[str, Any]]:
        if not isinstance(kind := block.get("type"), str):
            raise FieldError("messages", "has a block with no type")
        if _HOSTED_BLOCKS.fullmatch(kind[:60]):
            self.ignore(f"messages: {kind}")
        elif kind == "thinking" and not block.get("thinking"):
            yield {"type": kind, "thinking": from_opaque(block.get("signature"))}
        elif kind in ("tool_addition", "tool_removal"):
            self.ignore_keys("messages", block, "type", "tool")
            if isinstance(tool := block.get("tool"), dict) and "definition" in tool:
                yield {"type": "text", "text": tools.add([tool["definition"]], is_late=True)}
            else:
                tools.switch(tool, is_on=kind == "tool_addition")
        else:
            yield block


class MessagesBody(CountedBody):
    max_tokens: Annotated[int, Field(ge=0)]


class MessagesReply(Reply):
    body: MessagesBody

    def begin(self, generations: list[Generation]) -> None:
        super().begin(generations)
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

    def _content(self, block: AnswerBlock) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            shown = "" if self._hides_thinking else block.text
            return {"type": "thinking", "thinking": shown, "signature": self._signature(block)}
        call = {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name}
        return call | {"input": as_object(block.text)}

    def _signature(self, block: AnswerBlock) -> str:
        """Reasoning that is not shown must still come back with the next turn."""
        return as_opaque(block.text if self._hides_thinking else "")

    def _message(self) -> Json:
        """How much of the prompt is cached is not known yet, so the last event says it again."""
        return {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self.host.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": self._blocks.answer.n_prompt, "output_tokens": 0},
            **self.body.caveats,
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
        caveats = invalidity_of(answer, "max_tokens", "stop_sequences")
        return {"usage": usage, **figures_of(answer, self.host), **caveats}


def _delta(block: AnswerBlock, delta: Json) -> str:
    return _event("content_block_delta", index=block.index, delta=delta)


def _event(kind: str, **fields: object) -> str:
    return frame({"type": kind, **fields}, is_named=True)
