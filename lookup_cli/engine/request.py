"""What is asked of one answer, besides its prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cache_formats.tables import Tokens
from lookup_base.errors import UsageError
from lookup_cli.constraints.structure import Structure, Tools
from lookup_cli.llama.settings import MAX_CONTEXT, Sampling, check_choice, check_range


@dataclass(frozen=True, kw_only=True)
class Request:
    max_tokens: int = -1  # Any negative number: until the end token or a full context.
    sampling: Sampling = Sampling()
    stop: Sequence[str] = ()
    structure: Structure | None = None
    reasoning: str = "auto"  # As the template has it, or "on", or "off".
    reasoning_budget: int = -1  # In tokens. -1 is no limit.
    template_kwargs: Mapping[str, object] = field(default_factory=dict)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    num_logprobs: int | None = None  # Of the likeliest tokens, beside each picked one's own.
    prediction: Tokens | None = None  # What the answer is expected to be, to draft from.

    def __post_init__(self) -> None:
        check_choice("--reasoning", self.reasoning, ("on", "off", "auto"))
        check_range("--reasoning-budget", self.reasoning_budget, -1, MAX_CONTEXT)
        if "" in self.stop:
            raise UsageError("--stop: is empty, so it would match before any text")
        if self.structure and self.sampling.ignore_eos:
            raise UsageError(
                f"--ignore-eos leaves no way to end an answer that follows {self.structure.where}"
            )

    @property
    def tools(self) -> Tools | None:
        return self.structure if isinstance(self.structure, Tools) else None

    @property
    def offered_tools(self) -> list[dict[str, Any]] | None:
        """The tools for the chat template to show."""
        return self.tools.offered() if self.tools else None

    @property
    def template_options(self) -> dict[str, object]:
        names = () if self.reasoning == "auto" else ("enable_thinking", "thinking")
        return {**dict.fromkeys(names, self.reasoning == "on"), **self.template_kwargs}

    def seeded(self, seed: int) -> "Request":
        """Use `seed` unless there is one already."""
        return (
            self
            if self.sampling.has_seed
            else replace(self, sampling=replace(self.sampling, seed=seed))
        )
