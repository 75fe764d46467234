"""A request's body as the engine takes it: prompts in tokens, and settings."""

import secrets
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import NamedTuple

from cache_formats.tables import Tokens
from lookup_cli.chat.messages import Message, MessageReader
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import Request
from lookup_cli.jobs.arguments import token_ids
from lookup_cli.llama.settings import Sampling
from lookup_cli.llama.tokenizer import Tokenizer
from lookup_cli.server.bodies import Body, ChatBody, TextBody
from lookup_cli.server.errors import ApiError
from lookup_cli.server.limits import MAX_CHOICES
from lookup_cli.server.structures import structure_of

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_NUM_SEEDS = 2**32 - 1


class Order(NamedTuple):
    body: Body
    prompts: list[Tokens]
    request: Request

    def choices(self) -> Iterator[tuple[Tokens, Request]]:
        """Each of a prompt's choices has the next seed."""
        sampling = self.request.seeded(secrets.randbelow(_NUM_SEEDS)).sampling
        for prompt in self.prompts:
            for seed in range(sampling.seed, sampling.seed + self.body.n):
                own = replace(sampling, seed=seed % _NUM_SEEDS)
                yield prompt, replace(self.request, sampling=own)


def num_choices(body: Body) -> int:
    count = body.n * (len(body.prompt) if isinstance(body, TextBody) else 1)
    if count > MAX_CHOICES:
        raise ApiError(f"times the prompts is past the limit of {MAX_CHOICES}", param="n")
    return count


def order_of(body: Body, model: LoadedModel, defaults: Request) -> Order:
    """`defaults` has the settings for what the body leaves out."""
    request = replace(
        defaults,
        max_tokens=defaults.max_tokens if body.max_tokens is None else body.max_tokens,
        sampling=_sampling(body, defaults.sampling),
        stop=list(filter(None, body.stop)),
        structure=structure_of(body),
        logit_bias=_logit_bias(body.logit_bias, model.tokenizer.size),
        num_logprobs=body.num_logprobs,
        prediction=_prediction(body, model),
    )
    if isinstance(body, ChatBody):
        request = _with_chat_settings(request, body, model)
        messages, options = _messages(body), request.template_options
        prompts = [model.template.encode(messages, request.offered_tools, options=options)]
    else:
        assert isinstance(body, TextBody)
        if body.best_of not in (None, body.n):
            raise ApiError("is not supported here, unless it equals n", param="best_of")
        prompts = [_raw_prompt(given, body.suffix, model.tokenizer) for given in body.prompt]
    for prompt in prompts:
        _check_size(prompt, model, "messages" if isinstance(body, ChatBody) else "prompt")
    return Order(body, prompts, request)


def _sampling(body: Body, defaults: Sampling) -> Sampling:
    given = body.model_dump(include={field.name for field in fields(Sampling)}, exclude_none=True)
    if given.get("seed", -1) != -1:
        given["seed"] %= _NUM_SEEDS
    return defaults.overridden(**given)


def _logit_bias(given: dict[str, float], size: int) -> dict[int, float]:
    if not all(key.isdecimal() and len(key) < 10 and int(key) < size for key in given):
        raise ApiError(f"has a key that is no token id below {size}", param="logit_bias")
    return {int(key): bias for key, bias in given.items()}


def _prediction(body: Body, model: LoadedModel) -> Tokens | None:
    if body.prediction is None:
        return None
    reader = MessageReader("prediction:")
    text = reader.text_of(body.prediction.content)
    _check_all_read(reader, "prediction")
    tokens = model.tokenizer.encode_inside(text.encode(errors="replace"))
    _check_size(tokens, model, "prediction")
    return tokens


def _with_chat_settings(request: Request, body: ChatBody, model: LoadedModel) -> Request:
    options, reasoning = dict(body.chat_template_kwargs), request.reasoning
    if isinstance(thinks := options.get("enable_thinking"), bool) and model.forms.can_reason:
        reasoning = "on" if thinks else "off"
    if body.reasoning_effort == "none":
        reasoning = "off"
    elif body.reasoning_effort:
        if not model.forms.template_reads("reasoning_effort"):
            raise ApiError("this model's chat template takes only none", param="reasoning_effort")
        options["reasoning_effort"] = body.reasoning_effort
    budget = request.reasoning_budget if body.reasoning_budget is None else body.reasoning_budget
    return replace(request, template_kwargs=options, reasoning=reasoning, reasoning_budget=budget)


def _messages(body: ChatBody) -> list[Message]:
    for number, message in enumerate(body.messages):
        if message.get("role") not in _ROLES:
            raise ApiError(
                f"number {number} has no role among {', '.join(_ROLES)}", param="messages"
            )
        if message["role"] != "assistant" and message.get("content") is None:
            raise ApiError(f"number {number} has no content", param="messages")
    reader = MessageReader("messages:")
    messages = reader.read(body.messages)
    _check_all_read(reader, "messages")
    return messages


def _check_all_read(reader: MessageReader, field: str) -> None:
    if reader.unread:
        raise ApiError(
            f"has a part of the type {min(reader.unread)}; only text is read", param=field
        )


def _raw_prompt(given: str | list[int], suffix: str, tokenizer: Tokenizer) -> Tokens:
    if suffix:
        texts = (text.encode(errors="replace") for text in (str(given), suffix))
        if isinstance(given, list) or (tokens := tokenizer.encode_around_gap(*texts)) is None:
            raise ApiError(
                "needs a text prompt, and a model that fills in the middle", param="suffix"
            )
    elif isinstance(given, list):
        tokens = token_ids("prompt", given, tokenizer.size)
    else:
        tokens = tokenizer.encode_whole(given.encode(errors="replace"))
    if not len(tokens):
        raise ApiError("is empty", param="prompt")
    return tokens


def _check_size(tokens: Tokens, model: LoadedModel, field: str) -> None:
    if len(tokens) >= (size := model.largest_context):
        raise ApiError(
            f"has {len(tokens)} tokens, and this model's maximum context length is {size} tokens",
            param=field,
            code="context_length_exceeded",
        )
