"""vLLM's, Baseten's and TensorRT Edge-LLM's settings, as the fields of a Speculation."""

import difflib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cache_formats.errors import InputError, UsageError
from lookup_cli.config.documents import parse_document
from lookup_cli.drafting.settings import check_setting

_WRAPPERS = ("trt_llm", "build", "speculator", "speculative_config", "speculative-config")
_LACKED = "lookup has ngram, draft_model and Baseten's LOOKAHEAD_DECODING"


@dataclass
class Config:
    where: str
    dialect: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class _Fields:
    """A block's fields. Each must be taken, or it is named."""

    def __init__(self, values: dict[str, Any], config: Config) -> None:
        self.left = {name: value for name, value in values.items() if value is not None}
        self.config = config

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.config.where}: {cause}")

    def text(self, name: str) -> str | None:
        value = self.left.pop(name, None)
        if value is not None and not (
            isinstance(value, str) and value.strip() and "\0" not in value
        ):
            raise self.error(f"{name}: {_short(value)} is not a name")
        return value and value.strip()

    def number(self, name: str, setting: str, *, required: bool = True) -> None:
        """Take a whole number, written as 5, 5.0 or "5", as one of our settings."""
        value = self.left.pop(name, None)
        if value is None:
            if required:
                raise self.error(f"{name} is missing")
            return
        if type(value) in (str, float) and re.fullmatch(r"\s*\d{1,9}(\.0*)?\s*", str(value)):
            value = int(float(value))
        try:
            check_setting(setting, value if type(value) is int else _short(value).strip("'"), name)
        except UsageError as error:
            raise self.error(str(error)) from None
        self.config.settings[setting] = value


def _vllm(fields: _Fields) -> None:
    method, model, settings = fields.text("method"), fields.text("model"), fields.config.settings
    if model in ("ngram", "[ngram]"):
        method, model = method or "ngram", None
    if method is None and model is None:
        raise fields.error("method is missing: give ngram, or a draft model as model")
    if method == "ngram":
        if model:
            raise fields.error("model cannot be honoured with method ngram, which has no model")
        settings["spec_type"] = "prompt-lookup"
        fields.number("prompt_lookup_min", "prompt_lookup_min", required=False)
        fields.number("prompt_lookup_max", "prompt_lookup_max", required=False)
        low, high = settings.get("prompt_lookup_min", 0), settings.get("prompt_lookup_max")
        if high and low > high:
            raise fields.error(f"prompt_lookup_min {low} is above prompt_lookup_max {high}")
    elif method in (None, "draft_model"):
        if method is None and (head := re.search("eagle|medusa", model or "", re.IGNORECASE)):
            raise fields.error(
                f"model {model!r} is for the method {head[0]}, which we lack; {_LACKED}"
            )
        # vLLM drafts its full length, however unsure the draft model is.
        settings |= {"spec_type": "draft-model", "draft_p_min": 0.0} | (
            {"draft_model": model} if model else {}
        )
    else:
        raise fields.error(
            "we lack the method "
            f"{method!r}{_suggestion(method, ('ngram', 'draft_model')) or '; ' + _LACKED}"
        )
    fields.number("num_speculative_tokens", "draft_n_max")
    if fields.left.get("draft_tensor_parallel_size") == 1:  # That is what we do anyway.
        del fields.left["draft_tensor_parallel_size"]


def _baseten(fields: _Fields) -> None:
    mode = fields.text("speculative_decoding_mode") or "LOOKAHEAD_DECODING"
    if mode.upper() != "LOOKAHEAD_DECODING":
        hint = _suggestion(mode, ["LOOKAHEAD_DECODING"]) or f"; {_LACKED}"
        raise fields.error(f"we lack the speculative_decoding_mode {mode!r}{hint}")
    adaptive = str(fields.left.pop("enable_b10_lookahead", False)).lower()
    if adaptive not in ("true", "false"):
        raise fields.error(f"enable_b10_lookahead: {adaptive[:40]!r} is neither true nor false")
    for name, setting in _BASETEN_SIZES.items():
        fields.number(name, setting, required=adaptive == "false")
    config = fields.config
    if adaptive == "true" and config.settings:
        unused = ", ".join(
            name for name, setting in _BASETEN_SIZES.items() if setting in config.settings
        )
        config.warnings.append(
            f"enable_b10_lookahead leaves the length to auto, so these have no effect: {unused}"
        )
    config.settings = (
        {"spec_type": "auto"}
        if adaptive == "true"
        else {"spec_type": "lookahead", **config.settings}
    )


def _edge_llm(fields: _Fields) -> None:
    for name, setting in _EDGE_SIZES.items():
        fields.number(name, setting)


class _Dialect(NamedTuple):
    read: Callable[[_Fields], None]
    fields: list[str]  # All that the engine has, whether or not we can honour them.


_BASETEN_SIZES = {
    "lookahead_windows_size": "lookahead_window",
    "lookahead_ngram_size": "lookahead_ngram",
    "lookahead_verification_set_size": "lookahead_verify",
}
_EDGE_SIZES = {
    "draftingTopK": "draft_top_k",
    "draftingStep": "draft_steps",
    "verifySize": "draft_verify_size",
}
_VLLM_FIELDS = """method model num_speculative_tokens prompt_lookup_min prompt_lookup_max
    draft_tensor_parallel_size quantization max_model_len revision code_revision enforce_eager
    disable_by_batch_size disable_logprobs disable_padded_drafter_batch speculative_token_tree"""
_BASETEN_FIELDS = (
    "speculative_decoding_mode enable_b10_lookahead num_draft_tokens checkpoint_repository runtime"
)
_DIALECTS = {
    "vLLM": _Dialect(_vllm, _VLLM_FIELDS.split()),
    "Baseten": _Dialect(_baseten, [*_BASETEN_FIELDS.split(), *_BASETEN_SIZES]),
    "TensorRT Edge-LLM": _Dialect(_edge_llm, list(_EDGE_SIZES)),
}


def read_config(text: str, where: str) -> Config:
    config = Config(where)
    values = _speculation_block(parse_document(text, where), config)
    known = {name: dialect for dialect, (_, names) in _DIALECTS.items() for name in names}
    for name in values:
        if name not in known:
            hint = (
                _suggestion(name, known)
                or "; it is in none of vLLM's, Baseten's and Edge-LLM's speculation settings"
            )
            raise InputError(f"{where}: unknown field {_short(name)}{hint}")
    by_dialect = {known[name]: name for name in values}
    if len(by_dialect) != 1:
        mixed = " and ".join(f"{name} is {dialect}'s" for dialect, name in by_dialect.items())
        raise InputError(f"{where}: mixes dialects: {mixed}" if mixed else f"{where}: is empty")
    (config.dialect,) = by_dialect
    fields = _Fields(values, config)
    _DIALECTS[config.dialect].read(fields)
    if fields.left:
        raise fields.error(f"cannot honour {', '.join(fields.left)}; remove it")
    return config


def _speculation_block(values: Any, config: Config) -> dict[str, Any]:
    """Step into a whole deployment's file, and name what is passed over on the way."""
    path, others = "", []
    for wrapper in _WRAPPERS:
        if isinstance(values, dict) and wrapper in values:
            others += [f"{path}{name}" for name in values if name != wrapper]
            path, values = f"{path}{wrapper}.", values[wrapper]
            values = parse_document(values, config.where) if isinstance(values, str) else values
    if not isinstance(values, dict):
        raise InputError(
            f"{config.where}: {path[:-1] or 'it'} is "
            f"{'empty' if values is None else 'not a set of fields'}"
        )
    if path in ("trt_llm.", "trt_llm.build.", "build."):
        near = next(
            (f"; is {name!r} misspelt?" for name in values if _suggestion(str(name), _WRAPPERS)), ""
        )
        raise InputError(f"{config.where}: has no trt_llm.build.speculator{near}")
    if others:
        config.warnings.append(
            f"these are not about speculation, and have no effect: {', '.join(others)}"
        )
    return {str(name): value for name, value in values.items()}


def _suggestion(word: str, choices: Iterable[str]) -> str:
    by_letters = {re.sub("[-_]", "", choice.lower()): choice for choice in choices}
    close = difflib.get_close_matches(re.sub("[-_]", "", word[:100].lower()), by_letters, 1, 0.75)
    return f"; did you mean {by_letters[close[0]]}?" if close else ""


def _short(value: object) -> str:
    return f"a {type(value).__name__}" if isinstance(value, dict | list | set) else repr(value)[:60]
