"""Mapping a body of OpenAI's API to the engine's requests."""

import json
from typing import Any

from lookup_base.errors import FieldError
from lookup_cli.chat.messages import Message, MessageReader
from lookup_cli.constraints.structure import MAX_STRUCTURE_BYTES
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import NUM_SEEDS, Prompt, Request
from lookup_cli.engine.request_fields import parse_request
from lookup_cli.engine.tokenizing import token_ids
from lookup_cli.server.bodies import Body, ChatBody, TextBody

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")


def requests_of(body: Body, model: LoadedModel, defaults: Request) -> list[Request]:
    """Return a tokenized request for each choice. Each of a prompt's choices has the next seed."""
    fields = body.engine_fields() | {
        "stop": list(filter(None, body.stop)),
        "seed": body.seed if body.seed in (None, -1) else (body.seed or 0) % NUM_SEEDS,
        "grammar": body.grammar or None,
        "num_logprobs": body.num_logprobs,
        "prediction": body.prediction and _text_of(body.prediction.content, "prediction"),
    }
    prompts: list[Prompt | str]
    if isinstance(body, ChatBody):
        fields |= _tool_fields(body) | _reasoning_fields(body, model)
        prompts = [_messages(body)]
    else:
        assert isinstance(body, TextBody)
        size = model.tokenizer.size
        prompts = [p if isinstance(p, str) else token_ids("prompt", p, size) for p in body.prompt]
    for name in ("response_format", "json_schema", "grammar", "tools"):
        if len(json.dumps(fields.get(name))) > MAX_STRUCTURE_BYTES:
            raise FieldError(name, f"is past the limit of {MAX_STRUCTURE_BYTES:,} bytes")
    shared = parse_request(fields, defaults, {"template_kwargs": "chat_template_kwargs"}).seeded()
    requests = [model.tokenized(parse_request({"prompt": prompt}, shared)) for prompt in prompts]
    return [request.seeded(offset=number) for request in requests for number in range(body.n)]


def _tool_fields(body: ChatBody) -> dict[str, Any]:
    if any(tool.get("type", "function") != "function" for tool in body.tools):
        raise FieldError("tools", "can only be of the type function")
    return {"tools": body.tools if body.tools and body.tool_choice != "none" else None}


def _reasoning_fields(body: ChatBody, model: LoadedModel) -> dict[str, Any]:
    options, reasoning = dict(body.chat_template_kwargs), None
    if isinstance(thinks := options.get("enable_thinking"), bool) and model.forms.can_reason:
        reasoning = "on" if thinks else "off"
    if body.reasoning_effort == "none":
        reasoning = "off"
    elif body.reasoning_effort:
        if not model.forms.template_reads("reasoning_effort"):
            raise FieldError("reasoning_effort", "this model's chat template takes only none")
        options["reasoning_effort"] = body.reasoning_effort
    return {"template_kwargs": options, "reasoning": reasoning}


def _messages(body: ChatBody) -> list[Message]:
    for number, message in enumerate(body.messages):
        if message.get("role") not in _ROLES:
            raise FieldError("messages", f"number {number} has no role among {', '.join(_ROLES)}")
        if message["role"] != "assistant" and message.get("content") is None:
            raise FieldError("messages", f"number {number} has no content")
    reader = MessageReader("messages:")
    messages = reader.read(body.messages)
    _check_all_read(reader, "messages")
    return messages


def _text_of(content: object, field: str) -> str:
    reader = MessageReader(f"{field}:")
    text = reader.text_of(content)
    _check_all_read(reader, field)
    return text


def _check_all_read(reader: MessageReader, field: str) -> None:
    if reader.unread:
        raise FieldError(field, f"has a part of the type {min(reader.unread)}; only text is read")
