"""Printing a generated answer and its figures, to a terminal or a pipe."""

import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

from lookup_cli.cli.report.terminal import colour_is_welcome, note, printable
from lookup_cli.spec.catalog import METHODS, source_name

SOURCE_COLOURS = {
    "context": 36,
    "dynamic": 35,
    "static": 33,
    "history": 32,
    "reference": 34,
    "logits": 95,
    "common": 93,
    "constraint": 94,
    **{source_name(name): method.colour for name, method in METHODS.items() if method.colour},
}
_SOURCE_MEANINGS = {
    "context": "the prompt, or the answer so far",
    "dynamic": "n-gram counts in the dynamic cache (-lcd)",
    "static": "n-gram counts in the static cache (-lcs)",
    "history": "earlier prompts and answers",
    "reference": "a reference file, or a predicted output",
    "logits": "the model's own top tokens where the same text came before",
    "common": "ordinary text that ships with lookup, or a frequent token",
    "constraint": "text that a schema or a tool call's syntax forces",
    "draft_model": "the draft model or head (-md)",
    "lookahead": "the n-gram pool of lookahead decoding",
}
DIM = "2"
TRY_CHAT = "A prompt is raw text to continue; to ask it as a question, add --chat."
_STOPS = {
    "length": "stopped at -n",
    "context": "stopped at a full context (-c)",
    None: "interrupted",
}


def wants_colour(choice: str) -> bool:
    return colour_is_welcome(sys.stdout) if choice == "auto" else choice == "on"


def style_of(source: str | None) -> str | None:
    return str(SOURCE_COLOURS.get(source, 1)) if source else None


def styled(text: str, style: str | None) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if style and text else text


def legend(*, colour: bool) -> list[str]:
    """Return lines that explain each source of drafted tokens, by the name that /stats uses."""
    return [
        "Drafted tokens come from these sources:",
        *(
            styled(f"{name:19}", style_of(name) if colour else None)
            + _SOURCE_MEANINGS.get(name, "the --spec-type of that name")
            for name in SOURCE_COLOURS
        ),
    ]


class AnswerPrinter:
    """Writes an answer as UTF-8. A pipe gets it unchanged, and a terminal gets controls escaped."""

    def __init__(self, colour: bool) -> None:
        self._colour = colour
        self._is_terminal = sys.stdout.isatty()
        self._ends_line = True

    def write(self, text: str, style: str | None = None) -> None:
        if not text:
            return
        self._ends_line = text.endswith("\n")
        if self._is_terminal or self._colour:
            text = printable(text, keep="\n\t")
        sys.stdout.buffer.write((styled(text, style) if self._colour else text).encode())
        sys.stdout.buffer.flush()

    def end_line(self, *, even_in_a_pipe: bool = False) -> None:
        if not self._ends_line and (self._is_terminal or even_in_a_pipe):
            self.write("\n")
        elif not self._ends_line:
            note("")  # If stdout and stderr share a log, the summary gets its own line.


def summary_of(result: Mapping[str, Any]) -> str:
    count = result["n_predict"]
    parts = [f"{count} token{'s' * (count != 1)}", f"{result['tokens_per_second']:.1f} tokens/s"]
    if num_drafted := result["n_drafted"]:
        num_accepted = result["n_accept"]
        parts.append(f"accepted {num_accepted} of {num_drafted} ({num_accepted / num_drafted:.0%})")
    if result["sources"].get("draft_model", {}).get("n_drafted"):
        parts.append(f"{result['sources']['draft_model']['n_accept']} from the draft model")
    if num_drafted and result["estimated_speedup"]:
        parts.append(f"about {result['estimated_speedup']:.2f}x plain")
    if cause := result.get("why_no_draft"):
        parts.append(f"nothing drafted ({cause})")
    if reason := _STOPS.get(result["stop_reason"]):
        parts.append(reason)
    return ", ".join(parts)


def is_empty(result: Mapping[str, Any]) -> bool:
    """Whether the model stopped at once, as a chat model may when given a raw question."""
    return result.get("stop_reason") == "eos" and not result["text"]


def differs(result: Mapping[str, Any]) -> bool:
    """Whether --check has found a difference from plain decoding."""
    return "check" in result and not result["check"]["identical"]


def check_line(check: Mapping[str, Any]) -> str:
    if check["identical"]:
        return "check: identical to plain decoding"
    return (
        f"check: differs at token {check['position']}: {check['text']!r} where plain decoding has "
        f"{check['plain_text']!r}, with a logit gap of {check['logit_gap']:.4f}"
    )


class ChatTotals:
    def __init__(self) -> None:
        self._sums: Counter[str] = Counter()
        self._accepted: Counter[str] = Counter()
        self._context = self._evaluated = 0

    def add(self, result: Mapping[str, Any]) -> None:
        self._sums.update(
            {key: result[key] for key in ("n_predict", "n_steps", "n_drafted", "t_decode_ms")},
            turns=1,
        )
        self._accepted.update(
            {name: counts["n_accept"] for name, counts in result["sources"].items()}
        )
        self._context = result["n_prompt"] + result["n_predict"]
        self._evaluated = result["n_prompt_evaluated"]

    def lines(self, spec_type: str, context_size: int) -> list[str]:
        sums = self._sums
        if not sums["n_steps"]:
            return [f"No answers yet. Drafting with {spec_type}."]
        speed = 1e3 * sums["n_predict"] / sums["t_decode_ms"]
        sources = ", ".join(
            f"{count} from {name}" for name, count in (+self._accepted).most_common()
        )
        return [
            f"answers   {sums['turns']}, with {sums['n_predict']} tokens at {speed:.1f} tokens/s",
            f"drafting  {spec_type}, {sums['n_predict'] / sums['n_steps']:.2f} tokens a step",
            f"accepted  {self._accepted.total()} of {sums['n_drafted']} drafted tokens",
            *([f"sources   {sources} (/help explains the sources)"] if sources else []),
            f"context   {self._context} of {context_size} tokens",
            f"last turn {self._evaluated} new prompt tokens evaluated",
        ]
