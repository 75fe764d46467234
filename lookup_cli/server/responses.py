"""OpenAI's Responses API: an answer as output items, and the events that build them."""

import itertools
import json
import re
import secrets
import time
from collections.abc import Iterator

from lookup_cli.chat.tools import CUSTOM_ARGUMENT, declared_tools
from lookup_cli.engine.request import Request
from lookup_cli.server.answering import Frame, Json, Reply, caveats_of, frame
from lookup_cli.server.blocks import Block, Blocks, Change, as_opaque
from lookup_cli.server.errors import ApiError
from lookup_cli.server.requests import chat_requests
from lookup_cli.server.responses_body import ResponsesBody
from lookup_cli.server.usage import timings_of

# Each kind of item's prefix for ids, its events' name, and the field of its whole text in the last.
_KINDS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "text": ("msg", "output_text", "text"),
    "call": ("fc", "function_call_arguments", "arguments"),
    "custom": ("ctc", "custom_tool_call_input", "input"),
}
_CUSTOM_OPENING = re.compile(rf'\s*\{{\s*"{CUSTOM_ARGUMENT}"\s*:\s*"')
# Whole characters of a JSON string. The first half of a surrogate pair waits for the second.
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\u(?i:d[89ab]..\\u....|d[89ab]..(?=[^\\]|\\[^u])|(?!d[89ab])....))*'
)


class ResponsesReply(Reply):
    body: ResponsesBody

    def requests(self) -> list[Request]:
        return chat_requests(self.body, self.service, self.ignored_fields)

    def begin(self) -> None:
        self._blocks, self._numbers = Blocks(self.generations[0]), itertools.count()
        self._id, self._created = f"resp_{secrets.token_hex(12)}", int(time.time())
        self._tools = declared_tools(self.body.tools)
        self._inputs: dict[int, _CustomInput] = {}

    def whole(self) -> Json:
        for _ in self.news():
            pass
        return self._finished()

    def opening(self) -> Iterator[Frame]:
        yield self._event("created", response=self._response("in_progress"))
        yield self.keep_alive()

    def keep_alive(self) -> str:
        """Codex counts only events as signs of life, and no comments."""
        return self._event("in_progress", response=self._response("in_progress"))

    def news(self) -> Iterator[Frame]:
        for change, block in self._blocks.read():
            yield from self._events(change, block)

    def closing(self) -> Iterator[Frame]:
        def last() -> str:
            response = self._finished()
            return self._event(response["status"], response=response)

        yield last

    def failure(self, error: ApiError) -> str:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        response = self._response("failed") | {"error": {"code": code, "message": str(error)}}
        return self._event("failed", response=response)

    def _events(self, change: Change, block: Block) -> Iterator[str]:
        kind = self._kind(block)
        _, name, whole = _KINDS[kind]
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        has_part = kind in ("reasoning", "text")
        place |= {"content_index": 0} if has_part else {}
        scores: Json = {"logprobs": []} if kind == "text" else {}
        if change == "opened":
            self._inputs[block.index] = _CustomInput()
            item: Json = self._item(block, "in_progress") | ({"content": []} if has_part else {})
            yield self._event("output_item.added", output_index=block.index, item=item)
            if has_part:
                yield self._event("content_part.added", **place, part=_part(block))
        elif change == "grew":
            delta = block.pieces[-1]
            if delta := self._inputs[block.index].push(delta) if kind == "custom" else delta:
                yield self._event(f"{name}.delta", **place, **scores, delta=delta)
        else:
            item = self._item(block)
            text = {whole: block.text if has_part else item[whole]}
            named = {"name": item["name"]} if kind == "call" else {}
            yield self._event(f"{name}.done", **place, **scores, **text, **named)
            if has_part:
                yield self._event("content_part.done", **place, part=_part(block))
            yield self._event("output_item.done", output_index=block.index, item=item)

    def _item(self, block: Block, status: str = "") -> Json:
        kind, status = self._kind(block), status or ("incomplete" if block.is_cut else "completed")
        item: Json = {"id": self._item_id(block), "status": status}
        if kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        if kind == "reasoning":
            if "reasoning.encrypted_content" in self.body.include:
                item["encrypted_content"] = as_opaque(block.text)
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        tool = self._tools.get(block.name, {"name": block.name})
        item |= {"call_id": f"call_{block.id}"} | {
            k: tool[k] for k in ("name", "namespace") if k in tool
        }
        if kind == "custom":
            return item | {"type": "custom_tool_call", "input": self._inputs[block.index].text}
        return item | {"type": "function_call", "arguments": block.text}

    def _kind(self, block: Block) -> str:
        is_custom = block.kind == "call" and self._tools.get(block.name, {}).get("type") == "custom"
        return "custom" if is_custom else block.kind

    def _item_id(self, block: Block) -> str:
        return f"{_KINDS[self._kind(block)][0]}_{block.id}"

    def _finished(self) -> Json:
        blocks, answer = self._blocks, self._blocks.answer
        is_cut = answer.stop_reason in ("length", "context")
        cached = {"cached_tokens": answer.n_prompt - answer.n_evaluated, "cache_write_tokens": 0}
        return self._response("incomplete" if is_cut else "completed") | {
            "completed_at": None if is_cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(map(self._item, blocks.all)),
            "usage": {
                "input_tokens": answer.n_prompt,
                "input_tokens_details": cached,
                "output_tokens": len(answer.tokens),
                "output_tokens_details": {"reasoning_tokens": blocks.parser.num_reasoning_tokens},
                "total_tokens": answer.n_prompt + len(answer.tokens),
            },
            "timings": timings_of(answer),
            **caveats_of(answer, "max_output_tokens", "a stop string"),
        }

    def _response(self, status: str) -> Json:
        body = self.body
        sampling = self.service.model.recommended.applied_to(self.generations[0].request.sampling)
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self.service.name,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "instructions": body.instructions or None,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls,
            "previous_response_id": None,
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "store": False,
            "temperature": sampling.values.temperature,
            "text": {"format": body.text.format or {"type": "text"}},
            "tool_choice": body.tool_choice,
            "tools": body.tools,
            "top_p": sampling.values.top_p,
            "truncation": "disabled",
            **self.caveats,
        }

    def _event(self, name: str, /, **fields: object) -> str:
        event = {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
        return frame(event, is_named=True)


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


class _CustomInput:
    """The model calls a custom tool as a function of one string. This unescapes it as it comes."""

    def __init__(self) -> None:
        self._rest, self._has_begun, self._pieces = "", False, list[str]()

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def push(self, arguments: str) -> str:
        self._rest += arguments
        if not self._has_begun and (opening := _CUSTOM_OPENING.match(self._rest)):
            self._rest, self._has_begun = self._rest[opening.end() :], True
        if not (self._has_begun and (found := _CHARACTERS.match(self._rest))):
            return ""
        self._rest = self._rest[found.end() :]
        self._pieces.append(json.loads(f'"{found[0]}"', strict=False))
        return self._pieces[-1]
