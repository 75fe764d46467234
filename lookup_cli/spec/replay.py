"""Replay: a recording plays the target, to show what a drafter would gain on it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cache_formats.support.jit import clock
from cache_formats.tables import NO_TOKENS, Tokens
from lookup_cli.base.drafts import (
    Draft,
    Drafter,
    Limits,
    Predicting,
    Source,
    cost_per_node,
    num_in_place,
)
from lookup_cli.llama.settings import MAX_DRAFT
from lookup_cli.spec.loop import Figures, Step, propose, verify
from lookup_cli.spec.ngram.ngram_cache import NgramCacheDrafter


class Recording(NamedTuple):
    prompt: Tokens
    completion: Tokens
    references: Tokens = NO_TOKENS  # As a live request would have them.


class ReplayTarget:
    """Takes the real tokens from a recording. Its limits do not reveal where the recording ends."""

    def __init__(self, completion: Tokens, limits: Limits) -> None:
        self.limits = limits
        self.num_refed = 0
        self._upcoming = completion.tolist()[::-1]

    def is_used_up(self, _token: int) -> bool:
        return not self._upcoming

    def prune(self, draft: Draft) -> None:
        """A recording can hold any token."""

    def pick(self, node: int) -> int:
        token: int = self._upcoming.pop()
        return token

    def keep(self, path: Sequence[int], tokens: Sequence[int]) -> None:
        self.num_refed = len(path) - num_in_place(path)


def decode(drafter: Drafter, target: ReplayTarget, min_draft: int = 0) -> Iterator[Step]:
    """Yield steps until the recording ends. The drafter must be synced to the prompt already."""
    is_last = False
    while not is_last:
        proposal = propose(drafter, target, target.limits, min_draft)
        yield (step := verify(drafter, target, proposal, None, target.is_used_up))
        is_last = step.is_last


def replay_limits(cost: NDArray[np.float64]) -> Limits:
    most = MAX_DRAFT
    return Limits(most, most, most, cost, refeed_cost=cost_per_node(cost))


class Replay:
    """One drafter on one request after another. It may learn from the earlier ones."""

    def __init__(
        self, drafter: Drafter, limits: Limits, *, min_draft: int = 0, compiled: bool = True
    ) -> None:
        self._drafter, self._limits, self._min_draft = drafter, limits, min_draft
        self._compiled, self._last = compiled, Recording(NO_TOKENS, NO_TOKENS)
        self.figures = Figures()

    def add(self, recording: Recording) -> None:
        (prompt, completion, references), drafter, figures = recording, self._drafter, self.figures
        if not self._goes_on(prompt):
            drafter.sync(NO_TOKENS)  # Untimed, like llama.cpp's merge into its dynamic cache.
        self._last = recording
        if len(completion) and not len(prompt):
            # An empty context gives no draft, so the first token takes a plain step.
            prompt, completion = completion[:1], completion[1:]
            figures.add(Step(prompt.tolist(), [], [], 0, 0.0, is_last=False))
        started = clock()
        if len(references) and isinstance(drafter, Predicting):
            drafter.expect(references)
        drafter.sync(prompt)
        figures.draft_seconds += clock() - started
        if self._compiled and isinstance(drafter, NgramCacheDrafter):
            _replay_compiled(drafter, completion, self._min_draft, figures)
        elif len(completion):
            for step in decode(drafter, ReplayTarget(completion, self._limits), self._min_draft):
                figures.add(step)

    def _goes_on(self, prompt: Tokens) -> bool:
        """A chat's next turn keeps the drafter's context, as a live one does."""
        before, answer, _ = self._last
        return bool(len(before)) and (
            np.array_equal(prompt[len(before) : len(before) + len(answer)], answer)
            and np.array_equal(prompt[: len(before)], before)
        )


def replay(
    drafter: Drafter,
    recordings: Iterable[Recording],
    limits: Limits,
    *,
    min_draft: int = 0,
    compiled: bool = True,
) -> Figures:
    running = Replay(drafter, limits, min_draft=min_draft, compiled=compiled)
    for recording in recordings:
        running.add(recording)
    return running.figures


def _replay_compiled(
    drafter: NgramCacheDrafter, completion: Tokens, min_draft: int, figures: Figures
) -> None:
    by_source = np.zeros((2, len(Source)), np.int64)
    by_accepted, by_sent = np.zeros((2, MAX_DRAFT + 1), np.int64)
    started = clock()
    drafter.replay(completion, min_draft, by_source, by_accepted, by_sent)
    figures.draft_seconds += clock() - started
    figures.num_predicted += len(completion)
    for counter, counts in (
        (figures.drafted_by_source, by_source[0]),
        (figures.accepted_by_source, by_source[1]),
        (figures.steps_by_accepted, by_accepted),
        (figures.steps_by_sent, by_sent),
    ):
        counter.update({int(key): int(counts[key]) for key in np.flatnonzero(counts)})
