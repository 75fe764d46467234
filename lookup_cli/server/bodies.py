"""The fields of a request: OpenAI's, and the commonest of llama-server's and vLLM's.

The fields of the type `Passed` go to the engine's `parse_request`, which checks them.
"""

from typing import Annotated, Any, ClassVar, Literal, Self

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
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


def _named(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class StreamOptions(Strict):
    include_usage: bool | None = None


class Prediction(Strict):
    type: Literal["content"] = "content"
    content: str | list[Any]


class Fields(Strict):
    """The body of any route."""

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
        known: set[str] = set()
        for name, field in cls.model_fields.items():
            known.update(getattr(field.validation_alias, "choices", [name]))
        if "messages" not in known and "input" not in known:
            known.discard("chat_template_kwargs")
        return body, ignored_fields(fields, known)


class Body(Fields):
    """What a request for answers may have in every API."""

    model: str = ""  # The server has one model, whatever a request calls it.
    stream: bool = False
    seed: int | None = None
    temperature: Passed = None
    top_p: Passed = _named("top_p", "topP")
    top_k: Passed = _named("top_k", "topK")
    min_p: Passed = _named("min_p", "minP")
    presence_penalty: Passed = _named("presence_penalty", "presencePenalty")
    frequency_penalty: Passed = _named("frequency_penalty", "frequencyPenalty")
    repeat_penalty: Passed = _named("repeat_penalty", "repetition_penalty", "repeatPenalty")
    repeat_last_n: Passed = None
    ignore_eos: Passed = None
    cache_salt: Passed = None
    cache_prompt: Passed = None
    priority: Passed = None
    chat_template_kwargs: dict[str, Any] = {}

    # The API's own names for the engine's fields, which errors use.
    NAMES: ClassVar[dict[str, str]] = {}

    def engine_fields(self) -> dict[str, Any]:
        fields = type(self).model_fields.items()
        return {name: getattr(self, name) for name, f in fields if _FOR_THE_ENGINE in f.metadata}

    @property
    def num_choices(self) -> int:
        return 1


class SampledBody(Body):
    """What OpenAI's two completions and llama-server's own routes have in common."""

    stream_options: StreamOptions = StreamOptions()
    return_progress: Annotated[bool, Field(strict=False)] = False
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Annotated[int | None, Field(ge=-1), _FOR_THE_ENGINE] = _named(
        "max_completion_tokens",
        "max_tokens",
        "n_predict",
        "num_predict",
        "max_output_tokens",
        "maxTokens",
    )
    stop: Stops = []
    logit_bias: Any = None
    response_format: Passed = None
    json_schema: Passed = None
    grammar: str = ""
    prediction: Prediction | None = None
    samplers: Annotated[Passed, BeforeValidator(lambda given: given or None)] = None
    min_indent: Passed = _named("n_indent")
    max_milliseconds: Passed = _named("t_max_predict_ms")

    NAMES: ClassVar[dict[str, str]] = {
        "template_kwargs": "chat_template_kwargs",
        "min_indent": "n_indent",
        "max_milliseconds": "t_max_predict_ms",
    }

    @property
    def num_choices(self) -> int:
        return self.n

    @property
    def num_logprobs(self) -> int | None:
        raise NotImplementedError


class ChatReasoning(Strict):
    """As OpenRouter takes it."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None


class ChatBody(SampledBody):
    messages: Annotated[Objects, Field(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    tools: Objects = []
    tool_choice: Any = None
    parallel_tool_calls: Passed = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    reasoning: Annotated[ChatReasoning, BeforeValidator(lambda given: given or {})] = (
        ChatReasoning()
    )
    thinking: Annotated[dict[str, Any] | None, BeforeValidator(lambda given: given or None)] = None
    reasoning_effort: str | None = None
    reasoning_format: Literal["auto", "deepseek", "deepseek-legacy", "none"] = "auto"
    reasoning_budget: Passed = _named(
        "reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens"
    )

    @property
    def continues(self) -> bool | None:
        if self.continue_final_message and self.add_generation_prompt:
            raise FieldError("continue_final_message", "cannot go with add_generation_prompt")
        if self.add_generation_prompt is not None:
            return not self.add_generation_prompt
        return self.continue_final_message

    @property
    def num_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "needs logprobs to be true")
        return self.top_logprobs if self.logprobs else None


def _as_prompts(given: object) -> object:
    is_one = not isinstance(given, list) or not given or isinstance(given[0], int)
    return [given] if is_one else given


class TextBody(SampledBody):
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
        return self.logprobs
