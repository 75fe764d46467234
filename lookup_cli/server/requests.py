"""Mapping a body of any API to the engine's requests."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from lookup_base.errors import FieldError, InputError
from lookup_cli.chat.messages import Message, MessageReader
from lookup_cli.chat.tools import flattened_tools
from lookup_cli.constraints.structure import MAX_STRUCTURE_BYTES
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import NUM_SEEDS, Prompt, Request
from lookup_cli.engine.request_fields import parse_request
from lookup_cli.engine.tokenizing import ContextOverflowError, token_ids
from lookup_cli.server.bodies import Body, ChatBody, SampledBody, TextBody
from lookup_cli.server.service import Service

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_MAX_BIASED_TEXT = 256


class Chat(NamedTuple):
    """A conversation as any of the APIs gives it."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    fields: dict[str, Any]  # The engine's own, beside those that the body passes on as they are.
    effort: str | None = None
    hosted_tools: Sequence[str] = ()  # They are left out.
    ignored: Sequence[str] = ()


def requests_of(body: SampledBody, service: Service) -> list[Request]:
    """Return a tokenized request for each choice of a chat completion or a completion."""
    model = service.model
    if isinstance(body, ChatBody):
        request = chat_request(body, chat_of(body), service, [])
        return with_prompts(request, [request.prompt], body.n, model)
    assert isinstance(body, TextBody)
    size = model.tokenizer.size
    prompts = [p if isinstance(p, str) else token_ids("prompt", p, size) for p in body.prompt]
    fields = {"scores_prompt": body.echo and body.num_logprobs is not None}
    return with_prompts(shared_request(body, service, fields), prompts, body.n, model)


def chat_requests(body: Any, service: Service, ignored: list[str]) -> list[Request]:
    """Return the one request of a Responses or Messages body, and add to what is `ignored`."""
    request = chat_request(body, body.chat(), service, ignored)
    try:
        return [service.model.tokenized(request)]
    except ContextOverflowError as error:
        error.field = body.NAMES.get(error.field, error.field)
        raise


def with_prompts(
    shared: Request, prompts: Sequence[Prompt | str], num_each: int, model: LoadedModel
) -> list[Request]:
    """Each of a prompt's choices has the next seed."""
    requests = [model.tokenized(parse_request({"prompt": prompt}, shared)) for prompt in prompts]
    return [request.seeded(offset=number) for request in requests for number in range(num_each)]


def shared_request(body: Body, service: Service, more: dict[str, Any]) -> Request:
    fields = body.engine_fields()
    fields["seed"] = body.seed if body.seed in (None, -1) else (body.seed or 0) % NUM_SEEDS
    if isinstance(body, SampledBody):
        fields |= {
            "stop": list(filter(None, body.stop)),
            "grammar": body.grammar or None,
            "num_logprobs": body.num_logprobs,
            "prediction": body.prediction and read_text("prediction", body.prediction.content),
            "logit_bias": _biases_by_id(body.logit_bias, service.model),
        }
    fields |= more
    for name in ("response_format", "json_schema", "grammar", "tools"):
        if len(json.dumps(fields.get(name))) > MAX_STRUCTURE_BYTES:
            cause = f"is past the limit of {MAX_STRUCTURE_BYTES:,} bytes"
            raise FieldError(body.NAMES.get(name, name), cause)
    return parse_request(fields, service.defaults, body.NAMES).seeded()


def chat_request(body: Body, chat: Chat, service: Service, ignored: list[str]) -> Request:
    ignored += [*chat.ignored, *(f"tools: {kind}" for kind in chat.hosted_tools)]
    service.warn_of_hosted(chat.hosted_tools)
    fields = {"prompt": chat.messages, **chat.fields}
    choice = fields.get("tool_choice")
    fields["tools"] = chat.tools if chat.tools and choice != "none" else None
    forms, options = service.model.forms, dict(body.chat_template_kwargs)
    reasoning = fields.get("reasoning")
    if isinstance(thinks := options.get("enable_thinking"), bool):
        reasoning = "on" if thinks else "off"
    if chat.effort and reasoning != "off":
        reasoning = "off" if chat.effort == "none" else "on"
        if reasoning == "on" and "reasoning_effort" in forms.source.text:
            options.setdefault("reasoning_effort", chat.effort)
    # Clients ask every model to reason, so one that cannot is not worth a warning.
    fields |= (
        {"reasoning": reasoning}
        if forms.can_reason
        else {"reasoning": None, "reasoning_budget": None}
    )
    return shared_request(body, service, fields | {"template_kwargs": options})


def chat_of(body: ChatBody) -> Chat:
    for number, message in enumerate(body.messages):
        if message.get("role") != "assistant" and message.get("content") is None:
            raise FieldError(
                "messages", f"number {number} has no {'content' if 'role' in message else 'role'}"
            )
    tools, hosted = flattened_tools(body.tools)
    if hosted or any(tool.get("type", "function") != "function" for tool in body.tools):
        raise FieldError("tools", "can only be of the type function")
    fields = {"tool_choice": body.tool_choice, "continues": body.continues}
    effort = body.reasoning_effort or body.reasoning.effort
    if body.reasoning.enabled is not None or body.thinking:
        is_off = body.reasoning.enabled is False or (body.thinking or {}).get("type") == "disabled"
        fields["reasoning"] = "off" if is_off else "on"
    if (
        budget := body.reasoning.max_tokens or (body.thinking or {}).get("budget_tokens")
    ) is not None:
        fields["reasoning_budget"] = budget
    return Chat(read_messages("messages", body.messages), tools, fields, effort)


def read_messages(field: str, given: list[dict[str, Any]]) -> list[Message]:
    for number, message in enumerate(given):
        is_item = field == "input" and message.get("type") not in (None, "message")
        if not is_item and message.get("role") not in _ROLES:
            raise FieldError(field, f"number {number} has no role among {', '.join(_ROLES)}")
    reader = MessageReader("", is_live=True)
    try:
        messages = reader.read(given)
    except InputError as error:
        raise FieldError(field, str(error).strip()) from None
    _check_all_read(reader, field)
    if not messages:
        raise FieldError(field, "has no message")
    return messages


def read_text(field: str, content: object, separator: str = "") -> str:
    reader = MessageReader("")
    try:
        text = reader.text_of(content, separator)
    except InputError as error:
        raise FieldError(field, str(error).strip()) from None
    _check_all_read(reader, field)
    return text


def _check_all_read(reader: MessageReader, field: str) -> None:
    if reader.unread:
        raise FieldError(field, f"has a part of the type {min(reader.unread)}; only text is read")


def _biases_by_id(given: object, model: LoadedModel) -> object:
    """In llama.cpp's list of pairs, a text stands for each of its tokens."""
    if not isinstance(given, list):
        return given
    if len(given) > model.tokenizer.size:
        raise FieldError("logit_bias", "has more pairs than the model has tokens")
    biases: dict[int, object] = {}
    for pair in given:
        match pair:
            case [str(text), bias] if len(text) <= _MAX_BIASED_TEXT:
                tokens = model.tokenizer.encode_inside(text.encode(errors="replace")).tolist()
                biases |= dict.fromkeys(tokens, bias)
            case [int(token), bias]:
                biases[token] = bias
            case _:
                raise FieldError("logit_bias", "has an entry that is no pair of a token and a bias")
    return biases
