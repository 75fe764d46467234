"""vLLM's, Baseten's and TensorRT's settings, as the fields of a Speculation."""

import difflib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cache_formats.support.errors import InputError
from lookup_cli.config.documents import BLOCKS, all_names, find_block, parse_document
from lookup_cli.llama.heads.kinds import ANY_NAME, ANY_NAME_BUT_MTP, TITLES
from lookup_cli.spec.settings import Speculation


@dataclass
class Config:
    where: str
    dialect: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class Fields:
    """A block's fields. Reading a field removes it from `left`, and the rest get a warning."""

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
            raise self.error(f"{name}: {short(value)} is not a name")
        return value and value.strip()

    def number(self, name: str, setting: str, *, required: bool = True) -> None:
        """Store the field `name`, a whole number written as 5, 5.0 or "5", as our `setting`."""
        value = self.left.pop(name, None)
        if value is None:
            if required:
                raise self.error(f"{name} is missing")
            return
        if type(value) in (str, float) and re.fullmatch(r"\s*\d{1,9}(\.0*)?\s*", str(value)):
            value = int(float(value))
        low, high = Speculation.settings()[setting].bounds or (0, 0)
        if type(value) is not int or not low <= value <= high:
            raise self.error(f"{name}: {short(value)} is not a whole number from {low} to {high}")
        self.config.settings[setting] = value


def suggestion(word: str, choices: Iterable[str]) -> str:
    by_letters = {re.sub("[-_]", "", choice.lower()): choice for choice in choices}
    close = difflib.get_close_matches(re.sub("[-_]", "", word[:100].lower()), by_letters, 1, 0.75)
    return f"; did you mean {by_letters[close[0]]}?" if close else ""


def short(value: object) -> str:
    return f"a {type(value).__name__}" if isinstance(value, dict | list | set) else repr(value)[:60]


_VLLM_NGRAMS = ("ngram", "[ngram]", "ngram_gpu")
_VLLM_METHODS = ("ngram", "ngram_gpu", "suffix", "draft_model", *TITLES)
# These methods need weights that were trained for one main model, or the user's own code.
_HEADS = re.compile(f"eagle|medusa|mlp_speculator|extract_hidden|custom_class|{ANY_NAME}", re.I)
_NAMED_HEAD = re.compile(f"{ANY_NAME_BUT_MTP}|eagle|medusa|(?<=-it-)assistant", re.I)
_LOOKAHEAD, _EXTERNAL = "LOOKAHEAD_DECODING", "DRAFT_TOKENS_EXTERNAL"


def _vllm(fields: Fields) -> None:
    method, model, settings = fields.text("method"), fields.text("model"), fields.config.settings
    if model in (*_VLLM_NGRAMS, "suffix"):
        method, model = method or model, None
    if method is None and model is None:
        raise fields.error("method is missing: give ngram, or a draft model as model")
    if method is None and (head := _NAMED_HEAD.search(model or "")):
        method = head[0].lower().replace("assistant", "mtp")
    if method in (None, "draft_model"):
        _draft_model(fields, model)
    elif _head(fields, method, model):
        method = None
    elif model:
        fields.left["model"] = model
    if method in _VLLM_NGRAMS:
        settings["spec_type"] = "prompt-lookup"
        fields.number("prompt_lookup_min", "prompt_lookup_min", required=False)
        fields.number("prompt_lookup_max", "prompt_lookup_max", required=False)
        low, high = settings.get("prompt_lookup_min", 0), settings.get("prompt_lookup_max")
        if high and low > high:
            raise fields.error(f"prompt_lookup_min {low} is above prompt_lookup_max {high}")
    elif method == "suffix":
        _as_auto(fields, method)
        if "num_speculative_tokens" not in fields.left:
            fields.number("suffix_decoding_max_tree_depth", "draft_n_max", required=False)
    elif method not in (None, "draft_model"):
        _lacked(fields, "method", method, _VLLM_METHODS)
        return
    fields.number("num_speculative_tokens", "draft_n_max", required=method in _VLLM_NGRAMS)
    if fields.left.get("draft_tensor_parallel_size") == 1:  # lookup never uses more.
        del fields.left["draft_tensor_parallel_size"]


def _baseten(fields: Fields) -> None:
    has_sizes = not fields.left.keys().isdisjoint([*_BASETEN_SIZES, "enable_b10_lookahead"])
    mode = fields.text("speculative_decoding_mode") or (_LOOKAHEAD if has_sizes else _EXTERNAL)
    if mode.upper() == _LOOKAHEAD:
        _baseten_lookahead(fields)
    elif mode.upper() == _EXTERNAL:
        _draft_model(fields, _baseten_checkpoint(fields))
        fields.number("num_draft_tokens", "draft_n_max")
    else:
        _lacked(fields, "speculative_decoding_mode", mode, (_LOOKAHEAD, _EXTERNAL))


def _baseten_lookahead(fields: Fields) -> None:
    adaptive = str(fields.left.pop("enable_b10_lookahead", False)).lower()
    if adaptive not in ("true", "false"):
        raise fields.error(f"enable_b10_lookahead: {adaptive[:40]!r} is neither true nor false")
    settings, given = fields.config.settings, dict(fields.left)
    # Truss computes this field from the lookahead sizes, and uses it only to reserve space.
    fields.number("num_draft_tokens", "draft_n_max", required=False)
    settings.clear()
    for name, setting in _BASETEN_SIZES.items():
        fields.number(name, setting, required=False)
    settings["spec_type"] = "lookahead"
    if adaptive == "true":  # Baseten's adaptive mode leaves the length to the engine.
        fields.left |= {name: given[name] for name in _BASETEN_SIZES if name in given}
        fields.config.settings = {"spec_type": "auto"}
    elif missing := [name for name in _BASETEN_SIZES if name not in given]:
        fields.config.warnings.append(f"lookup's defaults are used for {', '.join(missing)}")


def _baseten_checkpoint(fields: Fields) -> str | None:
    build = fields.left.get("build")
    holder = build if isinstance(build, dict) and "checkpoint_repository" in build else fields.left
    checkpoint = holder.get("checkpoint_repository")
    if checkpoint is None:
        return None
    if not isinstance(checkpoint, dict):
        raise fields.error(f"checkpoint_repository: {short(checkpoint)} is not a set of fields")
    inner = Fields(checkpoint, fields.config)
    if (inner.text("source") or "HF").upper() not in ("HF", "LOCAL"):
        return None
    del holder["checkpoint_repository"]
    repo = inner.text("repo")
    fields.left |= {f"checkpoint_repository.{name}": value for name, value in inner.left.items()}
    return repo


def _tensorrt_llm(fields: Fields) -> None:
    kind = fields.text("decoding_type") or ""
    models = ("speculative_model", "speculative_model_dir")
    if kind.lower() == "ngram":
        fields.config.settings |= {"spec_type": "prompt-lookup", "prompt_lookup_min": 1}
        fields.left.setdefault("max_matching_ngram_size", 2)
        fields.number("max_matching_ngram_size", "prompt_lookup_max")
    elif kind.lower() == "drafttarget":
        _draft_model(fields, next(filter(None, map(fields.text, models)), None))
    elif kind.lower() in TITLES:
        _head(fields, kind.lower(), next(filter(None, map(fields.text, models)), None))
    elif kind.lower() == "auto":
        fields.config.settings["spec_type"] = "auto"
    else:
        _lacked(fields, "decoding_type", kind, ("NGram", "DraftTarget", "AUTO"))
        return
    fields.number("max_draft_len", "draft_n_max", required=False)


def _edge_llm(fields: Fields) -> None:
    for name, setting in _EDGE_SIZES.items():
        fields.number(name, setting)
    settings = fields.config.settings
    settings["draft_verify_size"] -= 1  # Edge-LLM counts the tree's root.
    if not settings["draft_verify_size"]:
        fields.config.settings = {"spec_type": "none"}
        fields.config.warnings.append(
            "a verifySize of 1 holds only the root, so nothing is drafted"
        )


def _draft_model(fields: Fields, model: str | None) -> None:
    # These engines draft their full length, however unsure the draft model is.
    fields.config.settings |= {"spec_type": "draft-model", "draft_p_min": 0.0}
    if model:
        fields.config.settings["draft_model"] = model


def _head(fields: Fields, method: str, model: str | None) -> bool:
    """Select a head, and return whether `method` names one.

    vLLM also has a name for each family's MTP, such as deepseek_mtp.
    """
    if found := re.fullmatch(rf"(?:\w+_)?(mtp)|{ANY_NAME}", method):
        fields.config.settings["spec_type"] = f"draft-{found[1] or method}"
        fields.config.settings |= {"draft_model": model} if model else {}
    return bool(found)


def _lacked(fields: Fields, name: str, method: str, ours: Iterable[str]) -> None:
    if not _HEADS.search(method):
        hint = suggestion(method, ours) or f"; lookup has {', '.join(ours)}"
        raise fields.error(f"unknown {name} {short(method)}{hint}")
    _as_auto(fields, method)


def _as_auto(fields: Fields, method: str) -> None:
    fields.config.settings["spec_type"] = "auto"
    fields.config.warnings.append(
        f"lookup lacks the method {short(method)}, so auto runs in its place"
    )


class _Dialect(NamedTuple):
    read: Callable[[Fields], None]
    fields: list[str]  # All of the engine's fields, including those with no effect here.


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
    draft_tensor_parallel_size tensor_parallel_size quantization max_model_len revision
    code_revision enforce_eager moe_backend attention_backend kv_cache_dtype disable_by_batch_size
    disable_logprobs disable_padded_drafter_batch disable_mqa_scorer disable_log_stats
    speculative_token_tree use_local_argmax_reduction use_heterogeneous_vocab parallel_drafting
    num_speculative_tokens_per_batch_size enable_adaptive_verification enable_chunked_prefill
    suffix_decoding_max_tree_depth suffix_decoding_max_cached_requests
    suffix_decoding_max_spec_factor suffix_decoding_min_token_prob draft_load_config
    rejection_sample_method draft_sample_method synthetic_acceptance_rate synthetic_acceptance_rates
    synthetic_acceptance_length acceptance_method posterior_threshold posterior_alpha
    target_model_config target_parallel_config draft_model_config draft_parallel_config"""
_BASETEN_FIELDS = """speculative_decoding_mode enable_b10_lookahead num_draft_tokens
    checkpoint_repository runtime build"""
_TENSORRT_FIELDS = """decoding_type max_draft_len max_matching_ngram_size speculative_model
    speculative_model_dir is_keep_all is_use_oldest is_public_pool max_concurrency eagle3_one_model
    num_nextn_predict_layers use_relaxed_acceptance_for_thinking relaxed_topk relaxed_delta"""
_DIALECTS = {
    "vLLM": _Dialect(_vllm, _VLLM_FIELDS.split()),
    "Baseten": _Dialect(_baseten, [*_BASETEN_FIELDS.split(), *_BASETEN_SIZES]),
    "TensorRT-LLM": _Dialect(_tensorrt_llm, _TENSORRT_FIELDS.split()),
    "TensorRT Edge-LLM": _Dialect(_edge_llm, list(_EDGE_SIZES)),
}
_KNOWN = {name: dialect for dialect, (_, names) in _DIALECTS.items() for name in names}
_DEPLOYMENT_FIELDS = {"trt_llm", "docker_server", "model_name", "model_metadata", "resources"}


def read_config(text: str, where: str) -> Config:
    config = Config(where)
    values = _speculation_block(parse_document(text, where), config)
    for name in values:
        if name not in _KNOWN:
            hint = (
                suggestion(name, _KNOWN)
                or "; it is in none of vLLM's, Baseten's and TensorRT's speculation settings"
            )
            raise InputError(f"{where}: unknown field {short(name)}{hint}")
    by_dialect = {_KNOWN[name]: name for name in values}
    if len(by_dialect) != 1:
        mixed = " and ".join(f"{name} is {dialect}'s" for dialect, name in by_dialect.items())
        raise InputError(f"{where}: mixes dialects: {mixed}" if mixed else f"{where}: is empty")
    (config.dialect,) = by_dialect
    fields = Fields(values, config)
    _DIALECTS[config.dialect].read(fields)
    if fields.left:
        config.warnings.append(f"these have no effect here: {', '.join(fields.left)}")
    return config


def _speculation_block(document: Any, config: Config) -> dict[str, Any]:
    if not isinstance(document, dict):
        cause = "empty" if document is None else "not a set of fields"
        raise InputError(f"{config.where}: it is {cause}")
    block, others = find_block(document, config.where) or (document, [])
    if block is document and not _DEPLOYMENT_FIELDS.isdisjoint(document):
        near = (name for name in all_names(document)[:1000] if suggestion(name, BLOCKS))
        raise InputError(
            f"{config.where}: has no trt_llm.build.speculator, and no command with "
            "--speculative-config" + next((f"; is {name!r} misspelt?" for name in near), "")
        )
    if others:
        config.warnings.append(
            f"these are not about speculation, and have no effect: {', '.join(others)}"
        )
    return {str(name): value for name, value in block.items()}
