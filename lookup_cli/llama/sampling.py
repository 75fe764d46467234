"""Picking a token from logits, with llama.cpp's samplers in llama.cpp's order."""

import contextlib
import ctypes
import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from cache_formats.support.errors import InputError, UsageError
from lookup_cli.base.drafts import Rules
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.native import llama
from lookup_cli.llama.settings import Sampling
from lookup_cli.llama.tokenizer import Tokenizer

Logits = NDArray[np.float32]

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])

# llama.cpp's samplers, in its usual order. Each is made from the settings and the tokenizer.
# A request may list those that are None, but cannot turn them on.
_USUAL: dict[str, Callable[[Any, Tokenizer], object] | None] = {
    "penalties": lambda it, tokenizer: llama.llama_sampler_init_penalties(
        tokenizer.size, it.repeat_last_n, *_penalties(it)
    ),
    "dry": None,
    "top_n_sigma": None,
    "top_k": lambda it, _: llama.llama_sampler_init_top_k(it.top_k),
    "typ_p": None,
    "top_p": lambda it, _: llama.llama_sampler_init_top_p(it.top_p, 0),
    "min_p": lambda it, _: llama.llama_sampler_init_min_p(it.min_p, 0),
    "xtc": None,
    "temperature": lambda it, _: llama.llama_sampler_init_temp(it.temperature),
}
SAMPLERS = _USUAL | {
    "typical_p": _USUAL["typ_p"],
    "infill": lambda _, tokenizer: llama.llama_sampler_init_infill(tokenizer.handle),
}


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
        order: Sequence[str] | None = None,
    ) -> None:
        self.constraint, self.size, settings = constraint, tokenizer.size, sampling.values
        banned = tokenizer.suppressed_tokens + (tokenizer.end_tokens if settings.ignore_eos else [])
        bias = {**(bias or {}), **dict.fromkeys(banned, -np.inf)}
        self._biased, self._bias = np.array(list(bias)), np.array(list(bias.values()), np.float32)
        self._candidates = Candidates(tokenizer.size)
        if settings.repeat_last_n < 0:
            settings.repeat_last_n = context_size
        penalizes = settings.repeat_last_n > 0 and _penalties(settings) != (1, 0, 0)
        is_greedy = settings.temperature <= 0 and order is None
        self._is_argmax = is_greedy and not penalizes
        order = ("penalties",) if is_greedy else list(_USUAL) if order is None else order
        makers = (SAMPLERS[name] for name in order if penalizes or name != "penalties")
        stages = [make(settings, tokenizer) for make in makers if make]
        if settings.temperature <= 0:
            stages.append(llama.llama_sampler_init_greedy())
        else:
            stages.append(llama.llama_sampler_init_dist(settings.seed & llama.LLAMA_DEFAULT_SEED))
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


_NOT_OURS = ("sequence", "xtc_probability", "mirostat")


def recommended_by(model: GgufModel) -> Sampling:
    """Return the settings that a model's file recommends."""
    sampling = Sampling()
    for name, entry in Sampling.settings().items():
        with contextlib.suppress(ValueError, UsageError):  # It is missing, or out of range.
            value: Any = float(model.metadata(f"general.sampling.{entry.gguf_key}") or "")
            sampling = replace(sampling, **{name: value})
    keys = (f"general.sampling.{key}" for key in _NOT_OURS)
    if lacking := [key for key in keys if (model.metadata(key) or "").strip("0.")]:
        logging.getLogger("lookup").warning(
            f"{model.name} recommends {', '.join(lacking)}, which lookup does not apply."
        )
    return sampling
