"""The fields that the APIs have in common, and those that they define and lookup does not act on.

The fields of a `Passed` type go to `parse_request` as they are.
"""

import difflib
import json
import math
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    TypeAdapter,
    ValidationError,
    create_model,
)
from pydantic.alias_generators import to_camel

from cache_formats.support.errors import FieldError
from lookup_cli.base.settings import Setting
from lookup_cli.constraints.structure import MAX_STRUCTURE_BYTES
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import NUM_SEEDS, Request
from lookup_cli.engine.request_fields import parse_request, read_text
from lookup_cli.llama.settings import Sampling
from lookup_cli.protocol.errors import ApiError
from lookup_cli.protocol.host import (
    MAX_CHOICES,
    MAX_LISTED,
    MAX_LOGPROBS,
    MAX_STOP_CHARACTERS,
    MAX_STOPS,
    Host,
)

# These leave the answer as it is. They are listed as ignored.
_HARMLESS = frozenset(
    """user metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention
    id_slot timings_per_token request_id n_keep
    client_metadata prompt_cache_options stream_options cache_control
    context_management inference_geo speed diagnostics n_cache_reuse access_programs
    background_options image storage_routing betas billing_policy fallbacks fallback_credit_token
    server_timeout_minutes user_profile_id workspace_id keep_alive""".split()  # noqa: SIM905
)
# These change it, unless they are empty, zero or false,
_OFF_WHEN_EMPTY = """
    audio functions function_call web_search_options reasoning thinking messages prompt tools
    tool_choice top_logprobs suffix echo chat_template chat_template_kwargs reasoning_effort
    top_a n_probs n_indent lora grammar_lazy grammar_triggers t_max_predict_ms post_sampling_probs
    image_data use_beam_search min_tokens stop_token_ids include_stop_str_in_output bad_words
    allowed_token_ids prompt_logprobs truncate_prompt_tokens continue_final_message documents
    logits_processors guided_json guided_regex guided_choice guided_grammar structured_outputs
    prompt_embeds max_tool_calls mcp_servers container stop logit_bias grammar response_format
    compaction moderation think enable_thinking json_schema prediction stop_sequences system
"""
# or have one of these values.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(_OFF_WHEN_EMPTY.split(), (0, "", [], {})),
    **dict.fromkeys(("tfs_z", "length_penalty", "best_of"), (1,)),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens", "include_reasoning"), (True,)),
    "thread": ({"type": "create"},),
    "resumption": ({"type": "disabled"}, {"type": "enabled"}),
    "n": (1,),
    "logprobs": (False,),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "reasoning_format": ("auto", "deepseek", "none"),
}
_UNKEPT = ("thread", "resumption")  # They ask for state that no later request can use.


def ignored_fields(fields: Mapping[str, Any], known: Collection[str]) -> list[str]:
    """Return the fields that are ignored. Refuse misspellings, and what would change the answer."""
    harmless: list[str] = []
    unknown: list[str] = []
    for name in (name for name in fields if name not in known):
        if name == "model":  # A router chooses by it, on any route.
            continue
        if name in _HARMLESS:
            harmless += [] if fields[name] is False else [name]
        elif name in _NEUTRAL:
            if fields[name] not in _NEUTRAL[name]:
                raise ApiError("is not supported here", param=name, code="unsupported_parameter")
            harmless += [name] if name in _UNKEPT else []
        elif close := difflib.get_close_matches(name[:64].lower(), known, 1, 0.85):
            raise ApiError(f"is no field; did you mean {close[0]}?", param=name[:64])
        elif len(unknown) == MAX_LISTED:
            raise ApiError(f"the body has over {MAX_LISTED} unknown fields")
        else:
            unknown.append(name[:64])
    return harmless + unknown


_FOR_THE_ENGINE = object()
_MAX_BIASED_TEXT = 256
Kind = TypeVar("Kind")
Passed = Annotated[Kind | None, _FOR_THE_ENGINE]
Switch = Annotated[bool, Field(strict=False)]  # Some clients send 0 and 1.
_Bias = Annotated[float, Field(ge=-100, le=100)] | Literal[False]
_BIASES = TypeAdapter(dict[Annotated[int, Field(ge=0)], _Bias])
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


def named(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class Nested(Strict):
    """An object within a body. Its other fields are listed as ignored."""

    model_config = ConfigDict(extra="allow")


class StreamOptions(Nested):
    include_usage: bool | None = None


class Prediction(Nested):
    type: Literal["content"] = "content"
    content: str | list[Any]


class Fields(Strict):
    """The body of any route."""

    _ignored: dict[str, None] = PrivateAttr(default_factory=dict)

    @classmethod
    def names(cls) -> set[str]:
        fields = cls.model_fields.items()
        return {n for name, f in fields for n in getattr(f.validation_alias, "choices", [name])}

    @classmethod
    def read(cls, given: object) -> Self:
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
        body.ignore(*ignored_fields(fields, cls.names()))
        for name, value in body:
            if alias := getattr(cls.model_fields[name].validation_alias, "choices", None):
                first, *others = [other for other in alias if other in fields] or [name]
                body.ignore(*(other for other in others if fields[other] != fields[first]))
            for member in value if isinstance(value, list) else [value]:
                if isinstance(member, Nested):
                    body.ignore_keys(name, member.model_extra)
        return body

    def ignore(self, *names: str) -> None:
        """List what the request holds, and the model does not get."""
        for name in names[: MAX_LISTED - len(self._ignored)]:
            self._ignored[name[:80]] = None

    def ignore_keys(self, where: str, given: object, *read: str) -> None:
        """List an object's keys that have a value, but for those that were `read`."""
        for key, value in given.items() if isinstance(given, dict) else ():
            if key not in read and value not in (None, False, "", [], {}):
                self.ignore(f"{where}.{key}")

    @property
    def ignored(self) -> list[str]:
        return list(self._ignored)

    @property
    def caveats(self) -> dict[str, Any]:
        return {"ignored_fields": self.ignored} if self._ignored else {}


def _field_for(name: str, entry: Setting) -> Any:
    """`Sampling` checks the value. Some clients spell its name in camel case."""
    return Annotated[Any, _FOR_THE_ENGINE], named(
        *dict.fromkeys([name, *entry.api_names, to_camel(name)])
    )


if TYPE_CHECKING:
    _SamplingFields = Fields
else:
    _fields = {name: _field_for(name, entry) for name, entry in Sampling.settings().items()}
    _SamplingFields = create_model("_SamplingFields", __base__=Fields, **_fields)


class Body(_SamplingFields):
    """What a request for answers may have in every API."""

    model: str = ""  # A router has chosen by it. One model answers to any name.
    stream: bool = False
    seed: int | None = None
    cache_salt: Passed[str] = None
    cache_prompt: Passed[Switch] = None
    priority: Passed[int] = None
    # The API's own names for the engine's fields, which errors use.
    NAMES: ClassVar[dict[str, str]] = {}

    @property
    def num_choices(self) -> int:
        return 1

    def requests(self, host: Host) -> list[Request]:
        """Return one for each prompt, not yet tokenized."""
        raise NotImplementedError

    def engine_fields(self, host: Host) -> dict[str, Any]:
        fields = type(self).model_fields.items()
        passed = {name: getattr(self, name) for name, f in fields if _FOR_THE_ENGINE in f.metadata}
        is_random = self.seed is None or self.seed == -1
        return passed | {"seed": self.seed if is_random else (self.seed or 0) % NUM_SEEDS}

    def request(self, host: Host, more: dict[str, Any]) -> Request:
        """Return the host's defaults with the body's settings, and with `more`."""
        fields = self.engine_fields(host) | more
        for name in ("response_format", "json_schema", "grammar"):
            checked_size(self.NAMES.get(name, name), fields.get(name))
        if isinstance(form := fields.get("response_format"), dict):
            where = self.NAMES.get("response_format", "response_format")
            # Schemas are always strict, and a name only tells them apart.
            for level in (form, form.get("json_schema")):
                self.ignore_keys(where, level, "type", "json_schema", "schema", "name", "strict")
        return parse_request(fields, host.defaults, self.NAMES).seeded()


class SampledBody(Body):
    """What OpenAI's two completions and llama-server's own routes have in common."""

    stream_options: StreamOptions = StreamOptions()
    return_progress: Switch = False
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Annotated[int | None, Field(ge=-1), _FOR_THE_ENGINE] = named(
        "max_completion_tokens",
        "max_tokens",
        "n_predict",
        "num_predict",
        "max_output_tokens",
        "maxTokens",
    )
    stop: Stops | None = None
    logit_bias: Any = None
    response_format: Passed[Any] = None
    json_schema: Passed[Any] = None
    grammar: str = ""
    prediction: Prediction | None = None
    min_indent: Passed[int] = named("n_indent")
    max_milliseconds: Passed[float] = named("t_max_predict_ms")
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

    def engine_fields(self, host: Host) -> dict[str, Any]:
        predicted = self.prediction.content if self.prediction else None
        for part in predicted if isinstance(predicted, list) else ():
            self.ignore_keys("prediction", part, "type", "text")
        return super().engine_fields(host) | {
            "stop": self.stop and list(filter(None, self.stop)),
            "grammar": self.grammar or None,
            "num_logprobs": self.num_logprobs,
            "prediction": None if predicted is None else read_text("prediction", predicted),
            "logit_bias": None if self.logit_bias is None else _biases(self.logit_bias, host.model),
        }


def checked_size(field: str, value: object, before: int = 0) -> int:
    """Add the fewest bytes in which a client can have sent a schema, a grammar or tools."""
    if not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    if (size := before + len(value.encode(errors="replace"))) > MAX_STRUCTURE_BYTES:
        raise FieldError(field, f"is past the limit of {MAX_STRUCTURE_BYTES:,} bytes")
    return size


def _biases(given: object, model: LoadedModel) -> dict[int, float]:
    try:
        biases = _BIASES.validate_python(_biases_by_id(given, model))
    except ValidationError:
        cause = "must give each token id a bias that is false, or a number from -100 to 100"
        raise FieldError("logit_bias", cause) from None
    return {token: -math.inf if bias is False else bias for token, bias in biases.items()}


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
