"""The fields of a request: OpenAI's, and the commonest of llama-server's and vLLM's."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from lookup_cli.llama.settings import MAX_CONTEXT
from lookup_cli.server.errors import ApiError
from lookup_cli.server.limits import MAX_CHOICES, MAX_LOGPROBS, MAX_STOP_CHARACTERS, MAX_STOPS
from lookup_cli.server.other_fields import ignorable

Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=-1, le=MAX_CONTEXT)]  # -1 is no limit.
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
    model: str = ""  # There is one, whatever it is called.
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Annotated[int, Field(ge=-1)] | None = _named(
        "max_completion_tokens", "max_tokens", "n_predict"
    )
    stop: Stops = []
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Share | None = None
    top_k: Count | None = None
    min_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repeat_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = _named(
        "repeat_penalty", "repetition_penalty"
    )
    repeat_last_n: Count | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: dict[str, Any] = {"type": "text"}
    json_schema: dict[str, Any] | None = None
    grammar: str = ""
    prediction: Prediction | None = None

    @classmethod
    def read(cls, given: object) -> tuple[Self, list[str]]:
        """It comes with the names of the fields that nobody is known to define."""
        if not isinstance(given, dict):
            raise ApiError("the body is not a JSON object")
        fields = {name: value for name, value in given.items() if value is not None}
        try:
            body = cls.model_validate(fields)
        except ValidationError as error:
            fault = error.errors(include_input=False)[0]
            name, *inner = map(str, fault["loc"] or ["the body"])
            place = f" (at {'.'.join(inner)[:60]})" if inner else ""
            raise ApiError(fault["msg"] + place, param=name) from None
        known = set(cls.model_fields)
        for field in cls.model_fields.values():
            known.update(getattr(field.validation_alias, "choices", ()))
        return body, ignorable(fields, known)

    @property
    def num_logprobs(self) -> int | None:
        raise NotImplementedError


class ChatBody(Body):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    reasoning_budget: Count | None = _named(
        "reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens"
    )

    @property
    def num_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("needs logprobs to be true", param="top_logprobs")
        return self.top_logprobs if self.logprobs else None


def _as_prompts(given: object) -> object:
    is_one = not isinstance(given, list) or not given or isinstance(given[0], int)
    return [given] if is_one else given


class TextBody(Body):
    prompt: Annotated[
        list[str | list[int]], Field(max_length=MAX_CHOICES), BeforeValidator(_as_prompts)
    ]
    suffix: str = ""
    echo: bool = False
    best_of: int | None = None
    logprobs: Annotated[
        NumLogprobs | None, BeforeValidator(lambda given: None if given is False else given)
    ] = None

    @property
    def num_logprobs(self) -> int | None:
        if self.echo and self.logprobs is not None:
            raise ApiError("cannot give the prompt's logprobs", param="echo")
        return self.logprobs
