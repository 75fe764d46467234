"""The grammar mask: which nodes of a tree the constraint forbids, and which tokens it forces."""

from typing import NamedTuple

import numpy as np

from cache_formats.support.jit import subroutine
from cache_formats.tables import Tokens
from lookup_cli.base.drafts import ROOT, Draft, Rules
from lookup_cli.spec.auto.draft_probs import NOT_ASKED, row_after
from lookup_cli.spec.auto.layout import MAX_GUESSES, Integers, Position

FREE, FORBIDDEN = -1, -2  # Any other entry is the token that must follow.
_MAX_ROWS = 256
_FORCED_PROB = 0.97  # The model may spell the same text with other tokens.


class GrammarMask(NamedTuple):
    """One row for each node that was checked against the constraint. Row 0 is the root."""

    size: Integers  # One number.
    parents: Tokens  # [row]: its parent's row,
    nodes: Tokens  # and its own token.
    entries: Tokens


class GrammarMaskBuilder:
    """Fills in the mask during one proposal, for only the nodes that the planner tries."""

    def __init__(self) -> None:
        self.mask = GrammarMask(np.zeros(1, np.int64), *np.zeros((3, _MAX_ROWS), np.int32))
        self._rows: dict[tuple[int, ...], int] = {}

    def clear(self) -> None:
        self._rows.clear()
        self.mask.size[0] = 0

    def update(self, rules: Rules, draft: Draft) -> bool:
        """Check the draft's new nodes. Return whether any is forbidden or has a forced follower."""
        paths: dict[int, tuple[int, ...]] = {ROOT: ()}
        is_news = self._note_forced(rules, ())
        for (parent, token), node in draft.edges().items():
            if parent not in paths:
                continue
            path = (*paths[parent], token)
            if path not in self._rows and rules.num_allowed(path) < len(path):
                self._note(path, FORBIDDEN)
                is_news = True
            else:
                paths[node] = path
                is_news |= self._note_forced(rules, path)
        return is_news

    def _note_forced(self, rules: Rules, path: tuple[int, ...]) -> bool:
        if path in self._rows:
            return False
        forced = rules.forced(path)
        for depth, entry in enumerate(forced or [FREE]):
            self._note((*path, *forced[:depth]), entry)
        return bool(forced)

    def _note(self, path: tuple[int, ...], entry: int) -> None:
        size, parents, nodes, entries = self.mask
        if (row := len(self._rows)) < _MAX_ROWS:
            self._rows[path], entries[row], size[0] = row, entry, row + 1
            if path:
                parents[row], nodes[row] = self._rows[path[:-1]], path[-1]


@subroutine
def apply_mask(mask: GrammarMask, row: int, position: Position, size: int) -> int:
    """Zero the forbidden candidates, favour a forced token, and return the number of candidates."""
    forced, left, place = mask.entries[row], 1.0, min(size, MAX_GUESSES - 1)
    for candidate in range(size):
        child = row_after(mask, row, position.tokens[candidate])
        if child != NOT_ASKED and mask.entries[child] == FORBIDDEN:
            left -= position.probs[candidate]
            position.probs[candidate] = 0
        if position.tokens[candidate] == forced:
            place = candidate
    for candidate in range(size):
        position.probs[candidate] *= (1 if forced < 0 else 1 - _FORCED_PROB) / max(left, 0.1)
    if forced < 0:
        return size
    position.tokens[place], position.probs[place] = forced, _FORCED_PROB
    return max(size, place + 1)
