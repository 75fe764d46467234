"""A request of OpenAI's Responses API, and its mapping to the engine's fields."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from lookup_base.errors import FieldError
from lookup_cli.chat.tools import flattened_tools, qualified_name
from lookup_cli.server.blocks import from_opaque
from lookup_cli.server.bodies import Body, Objects, Passed, Strict
from lookup_cli.server.limits import MAX_MESSAGES
from lookup_cli.server.requests import Chat, read_messages

_ITEMS = ("message", "reasoning", "function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_STATELESS = "needs a server that stores responses; send the whole conversation as input"


class Reasoning(Strict):
    effort: str | None = None
    summary: str | None = None


class TextSettings(Strict):
    format: dict[str, Any] | None = None
    verbosity: str | None = None


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesBody(Body):
    input: Annotated[
        Objects, Field(min_length=1, max_length=MAX_MESSAGES), BeforeValidator(_as_items)
    ]
    instructions: str = ""
    max_output_tokens: Annotated[int, Field(ge=0)] | None = None
    tools: Objects = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    reasoning_budget: Passed = None
    text: TextSettings = TextSettings()
    include: list[str] = []
    metadata: dict[str, str] = {}
    truncation: Literal["auto", "disabled"] = "disabled"
    previous_response_id: Any = None
    conversation: Any = None
    background: bool = False

    NAMES: ClassVar[dict[str, str]] = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
    }

    def chat(self) -> Chat:
        for name in ("previous_response_id", "conversation", "background"):
            if getattr(self, name):
                raise FieldError(name, _STATELESS)
        tools, hosted = flattened_tools(self.tools)
        fields = {
            "max_tokens": self.max_output_tokens,
            "response_format": self.text.format,
            "tool_choice": self._choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "continues": False,
        }
        items, left_out = self._items()
        system = [{"role": "system", "content": self.instructions}] * bool(self.instructions)
        unused = {
            "reasoning.summary": self.reasoning.summary,
            "text.verbosity": self.text.verbosity not in (None, "medium"),
            "truncation": self.truncation == "auto",
            "include": set(self.include) - {"reasoning.encrypted_content"},
        }
        ignored = [*(name for name, value in unused.items() if value), *left_out]
        messages = system + read_messages("input", items)
        return Chat(messages, tools, fields, self.reasoning.effort, hosted, ignored)

    def _items(self) -> tuple[list[dict[str, Any]], list[str]]:
        """Return the items that a model can read, and the kinds of those that hosted tools left."""
        items, left_out = [], dict[str, None]()
        for number, item in enumerate(self.input):
            kind = item.get("type") or "message"
            if kind == "item_reference":
                raise FieldError("input", f"number {number} is a reference, which {_STATELESS}")
            if kind == "reasoning" and (thought := from_opaque(item.get("encrypted_content"))):
                item = {"type": "reasoning", "text": thought}
            if kind in (*_ITEMS, *_RESULTS):
                items.append(item if kind == "message" else _without_role(item))
            elif isinstance(kind, str) and kind.endswith(("_call", "_output", "_tools")):
                left_out[f"input: {kind[:40]}"] = None
            else:
                raise FieldError(
                    "input", f"number {number} is of the type {kind!r:.40}, which is not read"
                )
        return items, list(left_out)[:8]

    def _choice(self, choice: Any) -> object:
        match choice:
            case {"type": "allowed_tools", "mode": mode, "tools": list(allowed)}:
                own = (t for t in allowed if not isinstance(t, dict) or "name" in t)
                return {"allowed_tools": {"mode": mode, "tools": list(map(self._choice, own))}}
            case {"name": str()}:
                return {"name": qualified_name(choice)}
        return choice


def _without_role(item: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in item.items() if key not in ("role", "from")}
