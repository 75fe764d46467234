"""The requests that the dynamic cache (-lcd) does not have yet."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cache_formats.learned import History, Run
from cache_formats.tables import Tokens
from lookup_cli.drafting.recent_texts import RecentTexts
from lookup_cli.engine.output_queue import OutputQueue


@dataclass
class _Entry:
    prompt: Tokens
    generated: list[int]  # The step thread appends to it.
    outputs: OutputQueue
    num_saved: int  # Of the prompt and the answer together.


class UnsavedHistory:
    """Saving needs nothing from the step thread, so it never delays a step or waits for one."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._recent = RecentTexts()

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add(self, prompt: Tokens, generated: list[int], outputs: OutputQueue, known: int) -> None:
        """`known` leading tokens of the prompt are in the dynamic cache already."""
        self._entries.append(_Entry(prompt, generated, outputs, known))

    def save(self, write: Callable[[History], None]) -> None:
        """Pass all that is new to `write`. If that fails, the next call passes it again."""
        entries, recent = list(self._entries), self._recent.copy()
        runs, unfinished = [], []
        for entry in entries:
            has_ended, prompt = entry.outputs.is_closed, entry.prompt
            text = np.concatenate([prompt, np.array(entry.generated[:], np.int32)])
            start = max(entry.num_saved, min(recent.add(text), len(prompt)))
            runs.append(Run(prompt[start:], text[max(start, len(prompt)) :]))
            if not has_ended:
                unfinished.append(_Entry(prompt, entry.generated, entry.outputs, len(text)))
        write(History.of(runs))
        self._entries[: len(entries)], self._recent = unfinished, recent
