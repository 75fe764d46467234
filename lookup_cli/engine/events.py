"""What the engine tells a front end about a request, in no protocol's terms.

A request's events are some `Progress`, then a `Token` for each token, and last one `Finish` or one
`Failure`. `OutputParser` adds `Reasoning`, `Text` and `Call` for front ends that serve a chat.
"""

from dataclasses import dataclass

from lookup_cli.llama.logits import Logprobs


@dataclass(frozen=True, slots=True)
class Progress:
    """How far the prefill is. The last of these events has `num_done == num_prompt`."""

    num_prompt: int
    num_cached: int  # The tokens that the KV cache had already. They count as done.
    num_done: int
    seconds: float
    seconds_left: float | None = None  # An estimate, once a chunk has been timed.

    def __str__(self) -> str:
        left = "" if self.seconds_left is None else f", {self.seconds_left:.0f} s left"
        return f"Reading the prompt: {self.num_done:,} of {self.num_prompt:,} tokens{left}"


@dataclass(frozen=True, slots=True)
class PromptLogprobs:
    """On request, for the prompt's next tokens. Its very first token has none."""

    scores: list[Logprobs]


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    text: str  # Empty while a character is incomplete, or a stop string may be starting.
    source: str | None  # Where the token was drafted from. None if the model produced it alone.
    logprobs: Logprobs | None


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Call:
    """More of a tool call's arguments, as JSON text. Only a call's first event has its name."""

    number: int
    name: str | None
    arguments: str


@dataclass(frozen=True, slots=True)
class Finish:
    reason: str  # "eos", "stop", "length" or "context".
    stop_string: str | None = None
    cost: float | None = None  # Of the answer's steps, in plain steps, if the cost curve is known.
    why_no_draft: str | None = None


@dataclass(frozen=True, slots=True)
class Failure:
    """An InputError is the request's fault, unless it is an EngineError. Any other is ours."""

    error: BaseException


Event = Progress | PromptLogprobs | Token | Reasoning | Text | Call | Finish | Failure
