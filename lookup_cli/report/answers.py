"""A generated answer on its way to a terminal or a pipe."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from lookup_cli.report.terminal import note, printable

SOURCE_COLOURS = {
    "context": 36,
    "dynamic": 35,
    "static": 33,
    "history": 32,
    "reference": 34,
    "logits": 95,
    "draft_model": 92,
    "lookahead": 96,
}
_STOPS = {
    "length": "stopped at -n",
    "context": "stopped at a full context (-c)",
    None: "interrupted",
}


def wants_colour(choice: str) -> bool:
    if choice != "auto":
        return choice == "on"
    return (
        sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )


def coloured(text: str, source: str | None) -> str:
    return f"\x1b[{SOURCE_COLOURS[source]}m{text}\x1b[0m" if source and text else text


class AnswerPrinter:
    """A pipe gets the text alone, as UTF-8. A terminal gets no control code from the model."""

    def __init__(self, colour: bool) -> None:
        self._colour = colour
        self._is_terminal = sys.stdout.isatty()
        self._ends_line = True

    def write(self, text: str, source: str | None = None) -> None:
        if not text:
            return
        self._ends_line = text.endswith("\n")
        if self._is_terminal or self._colour:
            text = printable(text, keep="\n\t")
        sys.stdout.buffer.write((coloured(text, source) if self._colour else text).encode())
        sys.stdout.buffer.flush()

    def end_line(self, *, even_in_a_pipe: bool = False) -> None:
        if not self._ends_line and (self._is_terminal or even_in_a_pipe):
            self.write("\n")
        elif not self._ends_line:
            note("")  # In a joined log, the summary gets a line of its own.


def summary_of(result: Mapping[str, Any]) -> str:
    parts = [f"{result['n_predict']} tokens", f"{result['tokens_per_second']:.1f} tokens/s"]
    if num_drafted := result["n_drafted"]:
        num_accepted = result["n_accept"]
        parts.append(f"accepted {num_accepted} of {num_drafted} ({num_accepted / num_drafted:.0%})")
    if num_drafted and result["estimated_speedup"]:
        parts.append(f"about {result['estimated_speedup']:.2f}x plain")
    if reason := _STOPS.get(result["stop_reason"]):
        parts.append(reason)
    return ", ".join(parts)
