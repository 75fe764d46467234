"""Draft, verify, commit: the two halves of a step, for every drafter and every target.

A live model evaluates the draft between `propose` and `verify`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lookup_base.jit import clock
from lookup_cli.drafting.interfaces import ROOT, Draft, Drafter, Limits, StepLogits, Target


class Proposal(NamedTuple):
    draft: Draft
    num_refed: int
    seconds: float
    cost: float


@dataclass(slots=True)
class Step:
    tokens: list[int]  # The accepted tokens, then the bonus token unless generation stopped.
    accepted_sources: list[int]
    drafted_sources: list[int]
    num_refed: int
    draft_seconds: float
    is_last: bool
    cost: float = 1.0  # In plain steps, by the target's cost curve.


def propose(drafter: Drafter, target: Target, limits: Limits, min_draft: int) -> Proposal:
    started = clock()
    draft = drafter.propose(limits)
    seconds = clock() - started
    target.prune(draft)
    if draft.size < min_draft:
        draft.size = 0
    return Proposal(draft, target.num_refed, seconds, limits.cost[draft.size])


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
    draft, num_refed, seconds, cost = proposal
    path, tokens, is_last = _follow_target(draft, target, stops)
    target.keep(path, tokens)
    sources = draft.source[: draft.size].tolist()
    started = clock()
    drafter.commit(np.array(tokens, np.int32), logits)
    seconds += clock() - started
    return Step(
        tokens, [sources[node] for node in path], sources, num_refed, seconds, is_last, cost
    )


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
