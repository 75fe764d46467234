"""A constraint on the step thread: it is timed, since all wait for it, and it prunes drafts."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from lookup_cli.base.drafts import ROOT, Draft, Source
from lookup_cli.base.limits import check_time, deadline
from lookup_cli.llama.sampling import Constraint

Argument = TypeVar("Argument")
Result = TypeVar("Result")

MAX_GRAMMAR_SECONDS = 2.0  # In one step.


class MeteredConstraint:
    """It counts the processor's time, so a busy machine gets no request refused."""

    def __init__(self, inner: Constraint) -> None:
        self._inner, self.where = inner, inner.where
        self._seconds = 0.0
        limit = f"the limit of {MAX_GRAMMAR_SECONDS:g} seconds for one step"
        self._too_slow = f"{self.where}: is past {limit}; make it smaller or less ambiguous"

    def take_seconds(self) -> float:
        """Return the time spent since the last call, which is made once in each step."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def num_allowed(self, tokens: Sequence[int]) -> int:
        return self._timed(self._inner.num_allowed, tokens)

    def forced(self, tokens: Sequence[int]) -> list[int]:
        return self._timed(self._inner.forced, tokens)

    def allowed(self, logits: NDArray[np.float32]) -> NDArray[np.bool_]:
        return self._timed(self._inner.allowed, logits)

    def accept(self, token: int) -> None:
        self._timed(self._inner.accept, token)

    def _timed(self, method: Callable[[Argument], Result], argument: Argument) -> Result:
        started = time.thread_time()
        with deadline(MAX_GRAMMAR_SECONDS - self._seconds, self._too_slow):
            result = method(argument)
            check_time()  # llguidance bounds its own work, and never calls this.
        self._seconds += time.thread_time() - started
        return result


def prune(draft: Draft, constraint: Constraint) -> None:
    """Remove each node that the constraint forbids, with all below it."""
    paths: dict[int, list[int]] = {ROOT: []}
    for (parent, _), node in draft.edges().items():
        paths[node] = [*paths[parent], node]
    kept = set(np.flatnonzero(draft.source[: draft.size] == Source.PROBE).tolist())
    seen: set[int] = set()
    for node, path in reversed(paths.items()):  # Leaves first, so each branch is tried once.
        if path and node not in seen:
            seen.update(path)
            kept.update(path[: constraint.num_allowed(draft.tokens[path].tolist())])
    if len(kept) < draft.size:
        draft.rearrange(sorted(kept))
