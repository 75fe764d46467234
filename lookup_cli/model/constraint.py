"""What holds an answer to its structure, token by token."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lookup_cli.drafting.interfaces import ROOT, Draft, Source


class Constraint(Protocol):
    where: str

    def num_allowed(self, tokens: Sequence[int]) -> int:
        """Count how many of these tokens could come next, in a row."""

    def allowed(self, logits: NDArray[np.float32]) -> NDArray[np.bool_]:
        """Tell for every token whether it may come next. This is the slow one."""

    def accept(self, token: int) -> None: ...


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
