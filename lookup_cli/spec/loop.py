"""Draft, verify, commit: the two halves of a step, for every drafter and every target.

A live model evaluates the draft between `propose` and `verify`.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cache_formats.support.jit import clock
from lookup_cli.base.drafts import ROOT, Draft, Drafter, Limits, Source, StepLogits, Target


class Proposal(NamedTuple):
    draft: Draft
    num_refed: int
    seconds: float


@dataclass(slots=True)
class Step:
    tokens: list[int]  # The accepted tokens, then the bonus token unless generation stopped.
    accepted_sources: list[int]
    drafted_sources: list[int]
    num_refed: int
    draft_seconds: float
    is_last: bool


def propose(drafter: Drafter, target: Target, limits: Limits, min_draft: int) -> Proposal:
    started = clock()
    draft = drafter.propose(limits)
    seconds = clock() - started
    target.prune(draft)
    if draft.size < min_draft:
        draft.size = 0
    return Proposal(draft, target.num_refed, seconds)


def verify(
    drafter: Drafter,
    target: Target,
    proposal: Proposal,
    logits: StepLogits | None,
    stops: Callable[[int], bool],
) -> Step:
    """Accept the nodes that match the target's tokens, commit them, and return the step.

    `stops` is called once for each real token, and returns whether that token is the last.
    """
    draft, num_refed, seconds = proposal
    path, tokens, is_last = _follow_target(draft, target, stops)
    target.keep(path, tokens)
    sources = draft.source[: draft.size].tolist()
    started = clock()
    drafter.commit(np.array(tokens, np.int32), logits)
    seconds += clock() - started
    return Step(tokens, [sources[node] for node in path], sources, num_refed, seconds, is_last)


def _follow_target(
    draft: Draft, target: Target, stops: Callable[[int], bool]
) -> tuple[list[int], list[int], bool]:
    """Return the accepted nodes, the target's tokens, and whether generation stopped."""
    edges = draft.edges() if draft.size else {}
    path: list[int] = []
    tokens: list[int] = []
    node: int | None = ROOT
    while node is not None:
        tokens.append(target.pick(node))
        node = edges.get((node, tokens[-1]))
        if node is not None:
            path.append(node)
        if stops(tokens[-1]):
            return path, tokens, True
    return path, tokens, False


@dataclass
class Figures:
    num_predicted: int = 0
    num_refed: int = 0
    draft_seconds: float = 0.0
    drafted_by_source: Counter[int] = field(default_factory=Counter)
    accepted_by_source: Counter[int] = field(default_factory=Counter)
    steps_by_accepted: Counter[int] = field(default_factory=Counter)
    steps_by_sent: Counter[int] = field(default_factory=Counter)

    def add(self, step: Step) -> None:
        self.num_predicted += len(step.tokens)
        self.num_refed += step.num_refed
        self.draft_seconds += step.draft_seconds
        self.steps_by_accepted[len(step.accepted_sources)] += 1
        self.steps_by_sent[len(step.drafted_sources) + step.num_refed] += 1
        if step.drafted_sources:
            self.drafted_by_source.update(step.drafted_sources)
            self.accepted_by_source.update(step.accepted_sources)

    @property
    def num_steps(self) -> int:
        return self.steps_by_accepted.total()

    @property
    def num_drafted(self) -> int:
        """Tokens sent beyond a plain step's single token: all branches, and tokens fed again."""
        return self.drafted_by_source.total() + self.num_refed

    @property
    def num_accepted(self) -> int:
        return self.accepted_by_source.total()

    @property
    def accept_percent(self) -> float:
        return ratio(100 * self.num_accepted, self.num_drafted)

    @property
    def tokens_per_step(self) -> float:
        return ratio(self.num_predicted, self.num_steps)

    def by_source(self, own_name: str) -> dict[str, dict[str, int]]:
        return {
            Source(source).label(own_name): {
                "n_drafted": num_drafted,
                "n_accept": self.accepted_by_source[source],
            }
            for source, num_drafted in sorted(self.drafted_by_source.items())
            if num_drafted
        }

    def accepted_lengths(self) -> list[int]:
        """Return how many steps accepted 0, 1, 2, ... tokens."""
        longest = max(+self.steps_by_accepted, default=0)
        return [self.steps_by_accepted[length] for length in range(longest + 1)]


def ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else 0.0
