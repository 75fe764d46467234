"""OpenAI's Responses API."""

import itertools
import json
import re
import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PrivateAttr

from cache_formats.support.errors import FieldError
from lookup_cli.chat.tools import CUSTOM_ARGUMENT
from lookup_cli.engine.generation import Generation
from lookup_cli.protocol.blocks import (
    AnswerBlock,
    Blocks,
    Change,
    as_object,
    as_opaque,
    from_opaque,
)
from lookup_cli.protocol.bodies import Body, Nested, Objects, Passed, named
from lookup_cli.protocol.chats import Chat, ConversationBody, Toolbox, check_role
from lookup_cli.protocol.client_tools import ITEM_FIELDS, arguments_in, item_fields, output_in
from lookup_cli.protocol.errors import OVERFLOW, ApiError
from lookup_cli.protocol.host import MAX_MESSAGES, MAX_STORED_BYTES, Host
from lookup_cli.protocol.reply import Frame, Json, Reply, figures_of, frame, invalidity_of

_STATELESS = "needs a server that stores responses; send the whole conversation as input"
_OF_FUNCTIONS = re.compile("reasoning|(function|custom_tool)_call(_output)?")
_OF_CLIENT_TOOLS = re.compile(f"({'|'.join(ITEM_FIELDS)})_call(_output)?")
_OF_HOSTED_TOOLS = re.compile(r"\w{1,40}_(call|output|tools)|mcp_approval_\w{1,9}|program")
_BOOKKEEPING = ("type", "id", "call_id", "status", "role", "execution")
# Items that tell the model of something, and the field that has it.
_REMINDERS = {
    "current_time_reminder": ("The time is", "current_time"),
    "reasoning_deadline": ("Your deadline is", "deadline"),
}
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


class Reasoning(Nested):
    effort: str | None = None


class TextSettings(Nested):
    format: dict[str, Any] | None = None
    verbosity: str | None = None


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesBody(ConversationBody):
    input: Annotated[
        Objects, Field(min_length=1, max_length=MAX_MESSAGES), BeforeValidator(_as_items)
    ]
    instructions: str = ""
    max_output_tokens: Annotated[int, Field(ge=0)] | None = named("max_output_tokens", "max_tokens")
    tools: Objects = []
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    reasoning_budget: Passed[Any] = None
    text: TextSettings = TextSettings()
    include: list[str] = []
    metadata: dict[str, str] = {}
    truncation: Literal["auto", "disabled"] = "disabled"
    previous_response_id: Any = None
    conversation: Any = None
    background: bool = False
    store: bool = True

    _declared: dict[str, Json] = PrivateAttr(default_factory=dict)
    _num_resolved: int = 0  # In bytes.

    NAMES: ClassVar[dict[str, str]] = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
    }

    def declaration_of(self, name: str) -> Json:
        """Return the client's own form of a tool that the model has called."""
        return self._declared.get(name, {"name": name})

    def chat(self, host: Host) -> Chat:
        for name in ("previous_response_id", "conversation", "background"):
            if getattr(self, name):
                raise FieldError(name, _STATELESS)
        unused = {
            "text.verbosity": self.text.verbosity not in (None, "medium"),
            "truncation": self.truncation == "auto",
            "include": set(self.include) - {"reasoning.encrypted_content"},
        }
        self.ignore(*(name for name, value in unused.items() if value))
        chat = Chat(Toolbox(self, self.tools), effort=self.reasoning.effort)
        chat.fields = {
            "max_tokens": self.max_output_tokens,
            "response_format": self.text.format,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "continues": False,
        }
        if self.instructions:
            chat.add_note(self.instructions)
        for number, item in enumerate(self.input):
            self._add(number, self._resolved(number, item, host), chat)
        self._declared = chat.tools.declared
        return chat

    def _resolved(self, number: int, item: Json, host: Host) -> Json:
        if item.get("type") != "item_reference" and [k for k in item if item[k]] != ["id"]:
            return item
        salt = self.cache_salt if isinstance(self.cache_salt, str) else None
        if (found := host.items.get(salt, str(item.get("id")))) is None:
            cause = "that this server does not have; send the item itself, as with store: false"
            raise FieldError("input", f"number {number} is an item_reference {cause}")
        self._num_resolved += len(found)
        if self._num_resolved > MAX_STORED_BYTES:
            raise FieldError(
                "input", f"refers to items past the limit of {MAX_STORED_BYTES:,} bytes"
            )
        return dict(json.loads(found))

    def _add(self, number: int, item: Json, chat: Chat) -> None:
        kind, read = str(item.get("type") or "message")[:64], list[str]()
        is_hosted = item.get("execution") == "server"
        if kind == "message":
            check_role("input", number, item)
            chat.entries.append(item)
            return
        if kind == "reasoning" and (thought := from_opaque(item.get("encrypted_content"))):
            item = {"type": "reasoning", "text": thought}
        if _OF_FUNCTIONS.fullmatch(kind):
            chat.entries.append({key: item[key] for key in item if key not in ("role", "from")})
            return
        if (found := _OF_CLIENT_TOOLS.fullmatch(kind)) and not is_hosted:
            name, call_id = found[1], item.get("call_id") or item.get("id")
            chat.entries.append(
                _result(call_id, output_in(name, item))
                if found[2]
                else {"type": "function_call", "call_id": call_id, "name": name}
                | {"arguments": arguments_in(name, item)}
            )
            read = ["output" if found[2] else ITEM_FIELDS[name]]
        elif kind == "tool_search_output" and not is_hosted:
            shown = chat.tools.add(item.get("tools"), is_late=True)
            chat.entries.append(_result(item.get("call_id"), shown or "No tool was found."))
            read = ["tools"]
        elif kind in ("additional_tools", "tool_search_output"):
            _offer(item.get("tools"), chat)
            read = ["tools"]
        elif kind == "configuration_update":
            self._configure(item, chat)
            read = ["reasoning", "text", "tools"]
        elif kind == "agent_message":
            said = item.get("content")
            heading = f"Message from {item.get('author')} to {item.get('recipient')}:"
            content = [heading, *(said if isinstance(said, list) else [said or ""])]
            chat.entries.append({"role": "user", "content": content})
            read = ["author", "recipient", "content"]
        elif kind in _REMINDERS:
            words, key = _REMINDERS[kind]
            chat.add_note(f"{words} {item.get(key)}.")
            read = [key]
        elif _OF_HOSTED_TOOLS.fullmatch(kind):
            self.ignore(f"input: {kind}")
            return
        else:
            raise FieldError("input", f"number {number} is of the type {kind!r}, which is not read")
        self.ignore_keys("input", item, *_BOOKKEEPING, *read)

    def _configure(self, update: Json, chat: Chat) -> None:
        """A setting holds from its update on, and so the last one holds for the answer."""
        reasoning, text, tools = (update.get(key) or {} for key in ("reasoning", "text", "tools"))
        if not all(isinstance(part, dict) for part in (reasoning, text, tools)):
            raise FieldError("input", "has a configuration_update whose parts are not objects")
        self.ignore_keys("input.reasoning", reasoning, "effort")
        self.ignore_keys("input.text", text, "format")
        self.ignore_keys("input.tools", tools, "add", "remove", "replace")
        chat.effort = str(reasoning.get("effort") or chat.effort or "") or None
        chat.fields["response_format"] = text.get("format") or chat.fields["response_format"]
        changes = {key: tools.get(key) or [] for key in ("remove", "replace", "add")}
        if not all(isinstance(listed, list) for listed in changes.values()):
            raise FieldError("input", "has a configuration_update whose tools are not lists")
        if tools.get("replace") is not None:
            chat.tools.remove_all()
        for reference in changes["remove"]:
            chat.tools.switch(reference, is_on=False)
        for entry in changes["replace"] + changes["add"]:
            if isinstance(entry, dict) and "definition" in entry:
                _offer([entry["definition"]], chat)
            else:
                chat.tools.switch(isinstance(entry, dict) and entry.get("reference"), is_on=True)


def _result(call_id: object, output: object) -> Json:
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def _offer(tools: object, chat: Chat) -> None:
    """Once the conversation has begun, new tools are shown in place, so that its prefix stays."""
    is_late = any(entry.get("role") not in ("system", "developer") for entry in chat.entries)
    if (shown := chat.tools.add(tools, is_late=is_late)) and is_late:
        chat.add_note(shown)


class ResponsesReply(Reply):
    body: ResponsesBody

    def __init__(self, host: Host, body: Body) -> None:
        super().__init__(host, body)
        self._id, self._created = f"resp_{secrets.token_hex(12)}", int(time.time())
        self._numbers = itertools.count()
        self._inputs: dict[int, _CustomInput] = {}

    def begin(self, generations: list[Generation]) -> None:
        super().begin(generations)
        self._blocks = Blocks(generations[0])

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
        code = OVERFLOW if error.is_overflow else code
        response = self._response("failed") | {"error": {"code": code, "message": str(error)}}
        return self._event("failed", response=response)

    def streamed_refusal(self, error: ApiError) -> str | None:
        """Codex shortens its conversation only if an overflow comes as an event."""
        if not error.is_overflow:
            return None
        return self._event("created", response=self._response("in_progress")) + self.failure(error)

    def _events(self, change: Change, block: AnswerBlock) -> Iterator[str]:
        kind = self._kind(block)
        if kind in ITEM_FIELDS:  # These items have no events for their arguments.
            if change == "closed":
                item = self._item(block, "in_progress")
                yield self._event("output_item.added", output_index=block.index, item=item)
                yield self._done(block)
            return
        _, name, whole = _KINDS[kind]
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        has_part = kind in ("reasoning", "text")
        place |= {"content_index": 0} if has_part else {}
        scores: Json = {"logprobs": []} if kind == "text" else {}
        if change == "opened":
            self._inputs[block.index] = _CustomInput()
            item = self._item(block, "in_progress") | ({"content": []} if has_part else {})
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
            yield self._done(block)

    def _done(self, block: AnswerBlock) -> str:
        item = self._item(block)
        if self.body.store:
            self.host.items.put(self.generations[0].request.cache_salt, item)
        return self._event("output_item.done", output_index=block.index, item=item)

    def _item(self, block: AnswerBlock, status: str = "") -> Json:
        kind, status = self._kind(block), status or ("incomplete" if block.is_cut else "completed")
        item: Json = {"id": self._item_id(block), "status": status}
        if kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        if kind == "reasoning":
            if "reasoning.encrypted_content" in self.body.include:
                item["encrypted_content"] = as_opaque(block.text)
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        tool = self.body.declaration_of(block.name)
        item["call_id"] = f"call_{block.id}"
        if kind in ITEM_FIELDS:
            return item | item_fields(kind, as_object(block.text))
        item |= {key: tool[key] for key in ("name", "namespace") if key in tool}
        if kind == "custom":
            return item | {"type": "custom_tool_call", "input": self._inputs[block.index].text}
        return item | {"type": "function_call", "arguments": block.text}

    def _kind(self, block: AnswerBlock) -> str:
        declared = self.body.declaration_of(block.name).get("type")
        is_special = block.kind == "call" and declared in ("custom", *ITEM_FIELDS)
        return str(declared) if is_special else block.kind

    def _item_id(self, block: AnswerBlock) -> str:
        return f"{_KINDS.get(self._kind(block), _KINDS['call'])[0]}_{block.id}"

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
            **figures_of(answer, self.host),
            **invalidity_of(answer, "max_output_tokens", "a stop string"),
        }

    def _response(self, status: str) -> Json:
        body = self.body
        request = self.generations[0].request if self.generations else self.host.defaults
        sampling = request.sampling.over(self.host.model.recommended)
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self.host.name,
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
            "store": body.store,
            "temperature": sampling.values.temperature,
            "text": {"format": body.text.format or {"type": "text"}},
            "tool_choice": body.tool_choice or "auto",
            "tools": body.tools,
            "top_p": sampling.values.top_p,
            "truncation": "disabled",
            **self.body.caveats,
        }

    def _event(self, name: str, /, **fields: object) -> str:
        event = {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
        return frame(event, is_named=True)


def _part(block: AnswerBlock) -> Json:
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
