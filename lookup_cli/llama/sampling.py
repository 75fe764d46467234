"""Picking a token from logits, with llama.cpp's samplers in llama.cpp's order."""

import ctypes
import logging
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from cache_formats.support.errors import InputError, UsageError
from cache_formats.tables import NO_TOKENS, Tokens
from lookup_cli.base.drafts import Rules
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.lifetimes import using_models
from lookup_cli.llama.native import llama
from lookup_cli.llama.settings import Sampling
from lookup_cli.llama.tokenizer import Tokenizer

Logits = NDArray[np.float32]

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])

_MIROSTAT_TOKENS = 100  # From so many, its first version estimates how probabilities fall.


def _dry(it: SimpleNamespace, tokenizer: Tokenizer) -> object:
    """Unlike the penalties, it sees the prompt."""
    texts = [text.encode(errors="replace") for text in it.dry_sequence_breakers if text != "none"]
    numbers = it.dry_multiplier, it.dry_base, it.dry_allowed_length, it.dry_penalty_last_n
    breakers = (ctypes.c_char_p * len(texts))(*texts)
    sampler = llama.llama_sampler_init_dry(tokenizer.handle, *numbers, breakers, len(texts))
    for token in it.prompt[-it.dry_penalty_last_n :].tolist():
        llama.llama_sampler_accept(sampler, token)
    return sampler


# llama.cpp's samplers. Each is made from the settings and the tokenizer, or is false if it is off.
_MAKERS: dict[str, Callable[[Any, Tokenizer], object]] = {
    "penalties": lambda it, tokenizer: (
        it.repeat_last_n
        and _penalties(it) != (1, 0, 0)
        and llama.llama_sampler_init_penalties(tokenizer.size, it.repeat_last_n, *_penalties(it))
    ),
    "dry": lambda it, tokenizer: (
        it.dry_multiplier and it.dry_penalty_last_n and _dry(it, tokenizer)
    ),
    "top_n_sigma": lambda it, _: (
        it.top_n_sigma > 0 and llama.llama_sampler_init_top_n_sigma(it.top_n_sigma)
    ),
    "top_k": lambda it, _: llama.llama_sampler_init_top_k(it.top_k),
    "typ_p": lambda it, _: (
        it.typical_p < 1 and llama.llama_sampler_init_typical(it.typical_p, it.min_keep)
    ),
    "top_p": lambda it, _: llama.llama_sampler_init_top_p(it.top_p, it.min_keep),
    "min_p": lambda it, _: llama.llama_sampler_init_min_p(it.min_p, it.min_keep),
    "xtc": lambda it, _: (
        it.xtc_probability
        and llama.llama_sampler_init_xtc(it.xtc_probability, it.xtc_threshold, it.min_keep, it.seed)
    ),
    "temperature": lambda it, _: llama.llama_sampler_init_temp_ext(
        it.temperature, it.dynatemp_range, it.dynatemp_exponent
    ),
    "infill": lambda _, tokenizer: llama.llama_sampler_init_infill(tokenizer.handle),
}


def _stages(it: SimpleNamespace, tokenizer: Tokenizer) -> list[object]:
    """Return the samplers in order. The last selects a token. With none, the likeliest is taken."""
    if it.mirostat:
        aim = it.seed, it.mirostat_tau, it.mirostat_eta
        if it.mirostat == 1:
            last = llama.llama_sampler_init_mirostat(tokenizer.size, *aim, _MIROSTAT_TOKENS)
        else:
            last = llama.llama_sampler_init_mirostat_v2(*aim)
        return [llama.llama_sampler_init_temp(it.temperature), last]
    is_greedy = it.temperature <= 0 and not it.dynatemp_range and "temperature" in it.samplers
    # The other samplers never remove the likeliest token, so a greedy chain can do without them.
    is_plain = is_greedy and it.has_usual_order and it.typical_p == 1 and not it.xtc_probability
    names = ("penalties", "dry") if is_plain else it.samplers
    made = (_MAKERS[name](it, tokenizer) for name in names if name != "adaptive_p")
    stages = list(filter(None, made))
    if "adaptive_p" in names:
        aim = it.adaptive_target, it.adaptive_decay, it.seed
        return [*stages, llama.llama_sampler_init_adaptive_p(*aim)]
    if is_greedy:
        return [*stages, llama.llama_sampler_init_greedy()] if stages else []
    return [*stages, llama.llama_sampler_init_dist(it.seed)]


class Constraint(Rules, Protocol):
    """What holds an answer to its structure, token by token."""

    where: str

    def allowed(self, logits: NDArray[np.float32]) -> NDArray[np.bool_]:
        """Tell for every token whether it may come next. This is the slow one."""

    def accept(self, token: int) -> None: ...


class Candidates:
    """The array that llama.cpp's samplers work on."""

    def __init__(self, size: int) -> None:
        self._ids = np.arange(size, dtype=np.int32)
        self.entries = np.zeros(size, _CANDIDATE)

    def apply(self, sampler: object, logits: Logits) -> int:
        """Run a sampler over all tokens. Return the one that it selected, or -1."""
        self.entries["id"], self.entries["logit"] = self._ids, logits
        pointer = self.entries.ctypes.data_as(llama.llama_token_data_p)
        array = llama.llama_token_data_array(pointer, len(self.entries), -1, False)
        llama.llama_sampler_apply(sampler, ctypes.byref(array))
        return int(array.data[array.selected].id) if array.selected >= 0 else -1


class Sampler:
    """Its state depends only on the tokens picked, so drafting cannot change its choices."""

    def __init__(
        self,
        sampling: Sampling,
        tokenizer: Tokenizer,
        context_size: int,
        constraint: Constraint | None = None,
        bias: Mapping[int, float] | None = None,
        prompt: Tokens = NO_TOKENS,
    ) -> None:
        self.constraint, self.size, settings = constraint, tokenizer.size, sampling.values
        banned = tokenizer.suppressed_tokens + (tokenizer.end_tokens if settings.ignore_eos else [])
        bias = {**(bias or {}), **dict.fromkeys(banned, -np.inf)}
        self._biased, self._bias = np.array(list(bias)), np.array(list(bias.values()), np.float32)
        self._candidates = Candidates(tokenizer.size)
        for name in ("repeat_last_n", "dry_penalty_last_n"):
            count = getattr(settings, name)
            setattr(settings, name, context_size if count < 0 else min(count, context_size))
        settings.seed &= llama.LLAMA_DEFAULT_SEED
        settings.prompt, settings.has_usual_order = prompt, sampling.samplers is None
        with using_models():
            stages = _stages(settings, tokenizer)
        self._is_argmax = not stages
        self._chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        weakref.finalize(self, llama.llama_sampler_free, self._chain).atexit = False
        for stage in stages:
            llama.llama_sampler_chain_add(self._chain, stage)

    def pick(self, logits: Logits) -> int:
        if len(self._biased):
            logits = logits.copy()
            logits[self._biased] += self._bias
        token = self._choose(logits)
        if constraint := self.constraint:
            # Testing one token is far cheaper than testing all, and it usually passes.
            if not constraint.num_allowed([token]):
                allowed = constraint.allowed(logits)
                if not allowed.any():
                    raise InputError(
                        f"{constraint.where}: allows no token of this model to come next"
                    )
                token = self._choose(
                    np.where(allowed, np.nan_to_num(logits, neginf=-1e30), -np.inf)
                )
            constraint.accept(token)
        if not self._is_argmax:
            llama.llama_sampler_accept(self._chain, token)
        return token

    def _choose(self, logits: Logits) -> int:
        if self._is_argmax:
            return int(logits.argmax())
        return self._candidates.apply(self._chain, logits)


def _penalties(settings: SimpleNamespace) -> tuple[float, float, float]:
    return settings.repeat_penalty, settings.frequency_penalty, settings.presence_penalty


def recommended_by(model: GgufModel) -> Sampling:
    """Return the settings that a model's file recommends."""
    sampling = Sampling()
    for name, entry in Sampling.settings().items():
        if text := model.metadata(f"general.sampling.{entry.gguf_key}"):
            try:
                value: Any = float(text) if entry.kind in (int, float) else text
                sampling = replace(sampling, **{name: value})
            except (ValueError, UsageError):
                logging.getLogger("lookup").warning(
                    f"{model.name} recommends {entry.flag} {text:.60}, which lookup cannot apply."
                )
    return sampling
