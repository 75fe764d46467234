"""A request of Anthropic's Messages API, and its mapping to the engine's fields."""

import itertools
import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from lookup_base.errors import FieldError
from lookup_cli.chat.tools import flattened_tools
from lookup_cli.server.blocks import from_opaque
from lookup_cli.server.bodies import Body, Objects, Stops, Strict
from lookup_cli.server.limits import MAX_MESSAGES
from lookup_cli.server.requests import Chat, read_messages, read_text

# One client stamps each request's first system block anew, which would leave no prefix to reuse.
_STAMP = re.compile(r"\A(x-anthropic-billing-header:[^\n]{0,300}?\bcch=)\w{1,32}")
_HOSTED_BLOCKS = re.compile(r"redacted_thinking|(server|mcp)_tool_use|\w+_tool_result")


class Turn(Strict):
    role: Literal["user", "assistant", "system"]
    content: str | Objects


class Thinking(Strict):
    type: str
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: str | None = None


class OutputConfig(Strict):
    effort: str | None = None
    format: dict[str, Any] | None = None


class CountedBody(Body):
    """What counting tokens takes."""

    messages: Annotated[list[Turn], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    system: str | Objects = ""
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    stop_sequences: Stops = []
    tools: Objects = []
    tool_choice: dict[str, Any] = {"type": "auto"}
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: dict[str, Any] | None = None  # An earlier name.

    NAMES: ClassVar[dict[str, str]] = {
        "stop": "stop_sequences",
        "response_format": "output_config.format",
        "reasoning_budget": "thinking.budget_tokens",
    }

    def chat(self) -> Chat:
        tools, hosted = flattened_tools(self.tools)
        thinking, choice = self.thinking, self.tool_choice
        fields = {
            "max_tokens": self.max_tokens,
            "stop": list(filter(None, self.stop_sequences)),
            "response_format": self.output_config.format or self.output_format,
            "tool_choice": "none" if choice.get("type") == "none" else choice,
            "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
            "reasoning_budget": thinking and thinking.budget_tokens,
        }
        if thinking:
            fields["reasoning"] = "off" if thinking.type == "disabled" else "on"
        system = _STAMP.sub(r"\g<1>fffff", read_text("system", self.system, separator="\n"))
        turns, left_out = self._turns()
        messages = [{"role": "system", "content": system}] * bool(system)
        messages += read_messages("messages", turns)
        return Chat(messages, tools, fields, self.output_config.effort, hosted, left_out)

    def _turns(self) -> tuple[list[dict[str, Any]], list[str]]:
        """Return the turns, and the kinds of block that only Anthropic's own service can read."""
        turns, left_out = [], dict[str, None]()
        # As in that service, answers in a row are one.
        for (role, _), same in itertools.groupby(
            enumerate(self.messages),
            lambda pair: (pair[1].role, pair[1].role == "assistant" or -pair[0] - 1),
        ):
            blocks = []
            for block in (b for _, turn in same for b in _blocks_of(turn)):
                if not isinstance(kind := block.get("type"), str):
                    raise FieldError("messages", "has a block with no type")
                if _HOSTED_BLOCKS.fullmatch(kind[:60]):
                    left_out[f"messages: {kind[:40]}"] = None
                elif kind == "thinking" and not block.get("thinking"):
                    blocks.append({"type": kind, "thinking": from_opaque(block.get("signature"))})
                else:
                    blocks.append(block)
            turns.append({"role": role, "content": blocks})
        return turns, list(left_out)[:8]


class MessagesBody(CountedBody):
    max_tokens: Annotated[int, Field(ge=0)]


def _blocks_of(turn: Turn) -> list[dict[str, Any]]:
    return (
        [{"type": "text", "text": turn.content}] if isinstance(turn.content, str) else turn.content
    )
