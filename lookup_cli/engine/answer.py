"""One answer: its text and its figures, and its reasoning and calls while it streams."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from lookup_cli.chat.parsing.calls import Said
from lookup_cli.chat.parsing.splitting import Form, Parts, Piece, Splitter
from lookup_cli.constraints.structure import Structure, Tools
from lookup_cli.engine.events import Call, Event, Finish, Reasoning, Text, Token
from lookup_cli.llama.exactness import Exactness
from lookup_cli.spec.loop import Figures, Step, ratio


@dataclass
class Answer:
    """What has been generated so far. `stop_reason` is None until it ends by itself."""

    n_prompt: int
    tokens: list[int] = field(default_factory=list)
    stop_reason: str | None = None
    prompt_seconds: float = 0.0
    decode_seconds: float = 0.0
    figures: Figures = field(default_factory=Figures)
    texts: list[str] = field(default_factory=list)
    n_evaluated: int = 0  # Of the prompt's tokens, those that the KV cache did not have.
    structure: Structure | None = None
    form: Form = Form()
    kernels: str | None = None
    seed: int | None = None
    own_source: str = ""  # The name that the method's own guesses go by.
    exactness: Exactness = Exactness(())
    cost: float | None = None  # Of its steps, in plain steps, if the cost curve is known.
    why_no_draft: str | None = None

    def add(self, step: Step, texts: list[str], decode_seconds: float) -> None:
        self.figures.add(step)
        self.tokens += step.tokens
        self.texts += texts
        self.decode_seconds = decode_seconds

    @property
    def text(self) -> str:
        return "".join(self.texts)

    @property
    def parts(self) -> Parts:
        if isinstance(self.structure, Tools):
            return self.form.split(self.text, self.structure.kinds)
        return self.form.split(self.text)

    @property
    def tokens_per_second(self) -> float:
        return ratio(len(self.tokens), self.decode_seconds)

    @property
    def estimated_speedup(self) -> float | None:
        """Over plain decoding: by the steps taken and the cost curve, less our own time."""
        if not self.cost:
            return None
        own_share = ratio(self.figures.draft_seconds, self.decode_seconds)
        return len(self.tokens) / self.cost * (1 - own_share)

    def as_json(self) -> dict[str, Any]:
        parts = self.parts
        result: dict[str, Any] = {
            "text": self.text,
            "content": parts.content,
            "reasoning": parts.reasoning,
            "tokens": self.tokens,
            "stop_reason": self.stop_reason,
            "n_prompt": self.n_prompt,
            "n_predict": len(self.tokens),
            "n_steps": self.figures.num_steps,
            "n_drafted": self.figures.num_drafted,
            "n_accept": self.figures.num_accepted,
            "t_prompt_ms": 1e3 * self.prompt_seconds,
            "t_decode_ms": 1e3 * self.decode_seconds,
            "t_draft_ms": 1e3 * self.figures.draft_seconds,
            "tokens_per_second": self.tokens_per_second,
            "estimated_speedup": self.estimated_speedup,
            "why_no_draft": self.why_no_draft,
            "sources": self.figures.by_source(self.own_source),
            "n_prompt_evaluated": self.n_evaluated,
            "inexact": self.why_inexact,
            "kernels": self.kernels,
            "seed": self.seed,
        }
        if isinstance(self.structure, Tools):
            result["tool_calls"] = parts.calls_as_json()
        if self.structure:
            from lookup_cli.constraints.validation import why_invalid  # Its import takes a while.

            cause = why_invalid(self.structure, parts, self.stop_reason)
            result |= {"valid": cause is None, "invalid": cause}
        return result

    @property
    def why_inexact(self) -> str | None:
        largest = max(self.figures.steps_by_sent) + 1 if self.figures.num_drafted else 1
        return self.exactness.why_inexact(largest)


class OutputParser:
    """It runs on the consumer's thread, so a long tool call costs the other requests nothing."""

    def __init__(self, answer: Answer) -> None:
        self._splitter, tools = Splitter(answer.form), answer.structure
        self._reader = answer.form.call_reader(tools.kinds) if isinstance(tools, Tools) else None
        self.num_reasoning_tokens = self.num_calls = 0
        self._has_content = False

    def parse(self, events: Iterable[Event]) -> Iterator[Event]:
        """Yield `events`, and what their tokens say. A `Finish` stays last."""
        pieces: list[Piece] = []
        finish = None
        for event in events:
            if isinstance(event, Finish):
                finish = event
                continue
            if isinstance(event, Token):
                self.num_reasoning_tokens += self._splitter.is_reasoning
                pieces += self._splitter.push(event.text)
            yield event
        pieces += self._splitter.finish() if finish else []
        reasoning, content, call_text = (
            "".join(piece.text for piece in pieces if piece.kind == kind)
            for kind in ("reasoning", "content", "call")
        )
        self._has_content |= bool(content)
        yield from [Reasoning(reasoning)] if reasoning else []
        yield from [Text(content)] if content else []
        if self._reader and (call_text or finish):
            yield from self._events_of(self._reader.push(call_text, is_last=bool(finish)))
        yield from [finish] if finish else []

    def _events_of(self, said: list[Said]) -> Iterator[Event]:
        for kind, same in itertools.groupby(said, lambda part: part.kind):
            text = "".join(part.text for part in same)
            if kind == "remark":
                yield Text("\n" * self._has_content + text)
                self._has_content = True
            elif kind == "name":
                self.num_calls += 1
                yield Call(self.num_calls - 1, text, "")
            else:
                yield Call(self.num_calls - 1, None, text)
