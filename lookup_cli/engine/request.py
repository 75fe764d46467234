"""The one request type. `request_fields.py` makes it from any front end's fields."""

import hashlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cache_formats.support.errors import FieldError
from cache_formats.tables import BREAK, NO_TOKENS, Tokens
from lookup_cli.chat.messages import Message
from lookup_cli.chat.templates.capabilities import preserving_options, reasoning_options
from lookup_cli.constraints.structure import Structure, Tools
from lookup_cli.engine.settings import AnswerSettings
from lookup_cli.llama.settings import Sampling

NUM_SEEDS = 2**32 - 1  # To llama.cpp, the next number asks for a random seed.
Prompt = bytes | Tokens | list[Message]  # Raw text, token ids, or a chat.


@dataclass(frozen=True, kw_only=True, eq=False)
class Request(AnswerSettings):
    """A request without a prompt serves as the defaults for others."""

    prompt: Prompt = field(default_factory=NO_TOKENS.copy)
    suffix: bytes = b""  # The text after the gap, for a model that fills in the middle.
    prediction: bytes | Tokens | None = None  # What the answer is expected to be, to draft from.
    sampling: Sampling = Sampling()
    stop: Sequence[str] = ()
    structure: Structure | None = None
    template_kwargs: Mapping[str, object] = field(default_factory=dict)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    num_logprobs: int | None = None  # Of the likeliest tokens, beside each picked token's own.
    cache_salt: str | None = None  # Only requests with the same salt share prefixes and history.
    tenant: str | None = None  # Likewise, for the digest of a server's API key.
    is_apart: bool = False  # Whether it must learn nothing of others, unless it has their salt.
    cache_prompt: bool = True  # Whether the request may reuse a cached prefix.
    priority: int = 0  # A lower number is scheduled earlier, as in vLLM.
    # Whether a chat's last message is the answer's beginning. None: if it is the assistant's text.
    continues: bool | None = None
    scores_prompt: bool = False  # Whether the prompt's tokens get logprobs too.
    min_indent: int = 0  # A line that is indented less ends the answer,
    max_milliseconds: float = 0  # and so does a line's end after this time.
    # The rest is set when the request is tokenized.
    messages: list[Message] | None = None  # The chat that the prompt was rendered from.
    begun: str = ""  # "reasoning" or "content", if the prompt ends within that part of the answer.
    references: Tokens = field(default_factory=NO_TOKENS.copy)  # Further text to draft from.

    def __post_init__(self) -> None:
        super().__post_init__()
        if "" in self.stop:
            raise FieldError("stop", "is empty, so it would match before any text", "--stop")
        if self.structure and self.sampling.ignore_eos:
            cause = f"leaves no way to end an answer that follows {self.structure.where}"
            raise FieldError("ignore_eos", cause, "--ignore-eos")

    @property
    def is_chat(self) -> bool:
        return self.messages is not None

    @property
    def is_whole_chat(self) -> bool:
        """Whether a template has ended the prompt. Any other can end within a guess at a text."""
        return self.is_chat and not self.begun

    @property
    def scope(self) -> str | None:
        return self.cache_salt if self.tenant is None else f"{self.tenant} {self.cache_salt!a}"

    @property
    def keeps_apart(self) -> bool:
        """Those who know one salt trust each other."""
        return self.is_apart and self.cache_salt is None

    @property
    def fingerprint(self) -> bytes:
        """Two requests with one fingerprint get the same answer, if they have a seed."""
        digest, is_greedy = hashlib.sha256(), self.sampling.is_greedy
        sampling = replace(self.sampling, seed=None) if is_greedy else self.sampling
        for name, value in (vars(self) | {"sampling": sampling, "messages": None}).items():
            spelled = value.tobytes() if isinstance(value, np.ndarray) else ascii(value).encode()
            digest.update(f"{name} {len(spelled)} ".encode() + spelled)
        return digest.digest()

    @property
    def prompt_tokens(self) -> Tokens:
        assert isinstance(self.prompt, np.ndarray), "the request has been tokenized"
        return self.prompt

    @property
    def prediction_tokens(self) -> Tokens | None:
        assert not isinstance(self.prediction, bytes), "the request has been tokenized"
        return self.prediction

    @property
    def expected_tokens(self) -> Tokens | None:
        """All that a drafter may copy from, beyond the prompt."""
        if not len(self.references):
            return self.prediction_tokens
        own = NO_TOKENS if self.prediction_tokens is None else self.prediction_tokens
        return np.hstack([own, BREAK, self.references], dtype=np.int32)

    @property
    def tools(self) -> Tools | None:
        return self.structure if isinstance(self.structure, Tools) else None

    @property
    def offered_tools(self) -> list[dict[str, Any]] | None:
        """The tools for the chat template to show."""
        return self.tools.offered() if self.tools else None

    @property
    def template_options(self) -> dict[str, object]:
        reasons = None if self.reasoning == "auto" else self.reasoning == "on"
        preserving = preserving_options(self.template_kwargs.get("preserve_reasoning"))
        return {**reasoning_options(reasons), **preserving, **self.template_kwargs}

    def seeded(self, default_seed: int | None = None, *, offset: int = 0) -> "Request":
        """Return a copy whose seed is its own, the default or a random one, plus `offset`."""
        seed = self.sampling.seed if self.sampling.has_seed else default_seed
        seed = secrets.randbelow(NUM_SEEDS) if seed is None else seed
        return replace(self, sampling=replace(self.sampling, seed=(seed + offset) % NUM_SEEDS))
