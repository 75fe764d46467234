"""Keeping what a constraint forbids out of a draft."""

import numpy as np

from lookup_cli.drafting.interfaces import ROOT, Draft, Source
from lookup_cli.llama.sampling import Constraint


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
