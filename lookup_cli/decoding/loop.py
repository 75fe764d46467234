"""Draft, verify, commit: the one loop behind every drafter and every target."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from lookup_base.jit import clock
from lookup_cli.drafting.interfaces import ROOT, Draft, Drafter, Target


@dataclass(slots=True)
class Step:
    tokens: list[int]  # The accepted tokens, then the target's own unless it stopped first.
    accepted_sources: list[int]
    drafted_sources: list[int]
    num_refed: int
    draft_seconds: float
    is_last: bool
    cost: float = 1.0  # By the target's curve, in plain steps.


def decode(
    drafter: Drafter, target: Target, stops: Callable[[int], bool], *, min_draft: int = 0
) -> Iterator[Step]:
    """Run steps until `stops`, which sees each real token once, says so.

    The drafter and the target must have been synced to the same context.
    """
    is_last = False
    while not is_last:
        limits = target.limits
        started = clock()
        draft = drafter.propose(limits)
        draft_seconds = clock() - started
        target.admit(draft)
        if draft.size < min_draft:
            draft.size = 0

        num_refed = target.num_refed
        logits = target.evaluate(draft)
        path, tokens, is_last = _verify(draft, target, stops)
        target.keep(path, tokens)

        sources = draft.source[: draft.size].tolist()
        started = clock()
        drafter.commit(np.array(tokens, np.int32), logits)
        draft_seconds += clock() - started
        accepted_sources = [sources[node] for node in path]
        yield Step(
            tokens,
            accepted_sources,
            sources,
            num_refed,
            draft_seconds,
            is_last,
            limits.cost[len(sources)],
        )


def _verify(
    draft: Draft, target: Target, stops: Callable[[int], bool]
) -> tuple[list[int], list[int], bool]:
    """Follow the target's own choices down the tree. Return the nodes, the tokens, and any stop."""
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
