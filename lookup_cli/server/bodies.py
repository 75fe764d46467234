"""The fields of a request: OpenAI's, and the commonest of llama-server's and vLLM's.

The fields of the type `Passed` go to the engine's `parse_request`, which checks them.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from lookup_base.errors import FieldError
from lookup_cli.server.errors import ApiError
from lookup_cli.server.limits import (
    MAX_CHOICES,
    MAX_LOGPROBS,
    MAX_MESSAGES,
    MAX_STOP_CHARACTERS,
    MAX_STOPS,
)
from lookup_cli.server.other_fields import ignored_fields

_FOR_THE_ENGINE = object()
Passed = Annotated[Any, _FOR_THE_ENGINE]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


def _named(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool | None = None


class Prediction(_Strict):
    type: Literal["content"] = "content"
    content: str | list[Any]


class Body(_Strict):
    model: str = ""  # The server has one model, whatever a request calls it.
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_progress: Annotated[bool, Field(strict=False)] = False
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Annotated[int | None, Field(ge=-1), _FOR_THE_ENGINE] = _named(
        "max_completion_tokens", "max_tokens", "n_predict"
    )
    stop: Stops = []
    seed: int | None = None
    temperature: Passed = None
    top_p: Passed = None
    top_k: Passed = None
    min_p: Passed = None
    presence_penalty: Passed = None
    frequency_penalty: Passed = None
    repeat_penalty: Passed = _named("repeat_penalty", "repetition_penalty")
    repeat_last_n: Passed = None
    ignore_eos: Passed = None
    logit_bias: Passed = None
    response_format: Passed = None
    json_schema: Passed = None
    cache_salt: Passed = None
    cache_prompt: Passed = None
    priority: Passed = None
    grammar: str = ""
    prediction: Prediction | None = None

    @classmethod
    def read(cls, given: object) -> tuple[Self, list[str]]:
        """Return the body, and the names of its fields that the server ignores."""
        if not isinstance(given, dict):
            raise ApiError("the body is not a JSON object")
        fields = {name: value for name, value in given.items() if value is not None}
        try:
            body = cls.model_validate(fields)
        except ValidationError as error:
            fault = error.errors(include_input=False)[0]
            name, *inner = map(str, fault["loc"] or ["the body"])
            place = f" (at {'.'.join(inner)[:60]})" if inner else ""
            raise FieldError(name, fault["msg"] + place) from None
        known = set(cls.model_fields)
        for field in cls.model_fields.values():
            known.update(getattr(field.validation_alias, "choices", ()))
        return body, ignored_fields(fields, known)

    def engine_fields(self) -> dict[str, Any]:
        fields = type(self).model_fields.items()
        return {name: getattr(self, name) for name, f in fields if _FOR_THE_ENGINE in f.metadata}

    @property
    def num_choices(self) -> int:
        return self.n

    @property
    def num_logprobs(self) -> int | None:
        raise NotImplementedError


class ChatBody(Body):
    messages: Annotated[
        list[dict[str, Any]], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    ]
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True)] = []
    tool_choice: Passed = None
    parallel_tool_calls: Passed = None
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    reasoning_budget: Passed = _named(
        "reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens"
    )

    @property
    def num_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "needs logprobs to be true")
        return self.top_logprobs if self.logprobs else None


def _as_prompts(given: object) -> object:
    is_one = not isinstance(given, list) or not given or isinstance(given[0], int)
    return [given] if is_one else given


class TextBody(Body):
    prompt: Annotated[
        list[str | Annotated[list[int], Field(fail_fast=True)]],
        Field(max_length=MAX_CHOICES),
        BeforeValidator(_as_prompts),
    ]
    suffix: Annotated[str, _FOR_THE_ENGINE] = ""
    echo: bool = False
    best_of: int | None = None
    logprobs: Annotated[
        NumLogprobs | None, BeforeValidator(lambda given: None if given is False else given)
    ] = None

    @property
    def num_choices(self) -> int:
        if self.best_of not in (None, self.n):
            raise FieldError("best_of", "is not supported here, unless it equals n")
        if (count := self.n * len(self.prompt)) > MAX_CHOICES:
            raise FieldError("n", f"times the prompts is past the limit of {MAX_CHOICES}")
        return count

    @property
    def num_logprobs(self) -> int | None:
        if self.echo and self.logprobs is not None:
            raise FieldError("echo", "cannot give the prompt's logprobs")
        return self.logprobs
