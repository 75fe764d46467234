"""Growing a draft model's tree, and cutting it into the tokens of a model with another tokenizer.

Say that the draft model gives "4" 90%, and the main model's tokens hold up to three digits. Then
"4" may be the main model's next token, or only its beginning. One more pass gives "8" 95% after it,
and so "48" gets 85% and "4" the rest.

Where the text ends within one of the draft model's tokens, the guesses are the rest of those that
fit. A guess that the main model would have joined to its last token is ruled out, and special
tokens are never guessed.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from cache_formats.tables import Tokens
from lookup_cli.base.drafts import ROOT, Draft, Source
from lookup_cli.spec.models.splitter import Translation

if TYPE_CHECKING:
    from lookup_cli.spec.models.runner import DraftPass

Floats = NDArray[np.float32]

_NUM_CHILDREN = 8
_NUM_ANCESTORS = 3  # How many tokens back a token of the draft model's may begin, and reach past.
_MIN_PROB = 0.004
_MAX_EXTRA_PASSES = 3
_WORTH_A_PASS = 0.4  # The probability that a guess is a longer token's beginning.


class JoinRates:
    """How often a guess has turned out to be only the beginning of the main model's token."""

    def __init__(self) -> None:
        self._rates: dict[bytes, float] = {}

    def of(self, text: bytes) -> float:
        shape = _shape_of(text)
        prior = {b"a": 0.05, b"0": 0.5}.get(shape[-1:], 0.5 if shape[-1] >= 128 else 0.25)
        return self._rates.get(shape, prior)

    def note(self, text: bytes, rate: float) -> None:
        self._rates[_shape_of(text)] = 0.85 * self.of(text) + 0.15 * rate


def _shape_of(text: bytes) -> bytes:
    """`b" Oslo"` gives `b" a"`, and `b"48"` gives `b"00"`."""
    return re.sub(rb"\d", b"0", re.sub(rb"[A-Za-z]+", b"a", text))[-3:]


@dataclass(eq=False, slots=True)
class _Node:
    """A node of the draft model's tree. The last three fields are set once it is evaluated."""

    index: int
    children: dict[int, _Node] = field(default_factory=dict)
    likeliest: list[tuple[int, float]] = field(default_factory=list)
    logits: Floats | None = None
    log_total: float = 0.0


@dataclass(slots=True)
class _Guesses:
    """What may follow one of the main model's nodes."""

    previous: bytes  # The node's own bytes.
    probs: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    impossible: float = 0.0  # What would have become part of the node's own token.
    # The guess that is likeliest to be a longer token's beginning: how likely, its parent and
    # token.
    most_open: tuple[float, _Node, int] | None = None


class ByteTree:
    """A `DraftPass` in the main model's tokens, on top of one in the draft model's."""

    def __init__(
        self,
        own: DraftPass,
        translation: Translation,
        rates: JoinRates,
        held: Sequence[int],
        last_piece: bytes,
        size: int,
    ) -> None:
        """`own` lacks the text's last token `held`. It evaluates up to `size` nodes."""
        self._passes, self._rates, (self._main, self._own) = own, rates, translation
        self._draft, self._root = Draft(min(size, own.limits.max_nodes)), _Node(ROOT)
        self._waiting, self._num_branches = [self._root], 1
        self._texts, self._last_pieces = {ROOT: self._own.join(held)}, {ROOT: last_piece}
        self._found: dict[int, _Guesses] = {}
        self.limits = replace(own.limits, max_nodes=max(0, own.limits.max_nodes - len(held)))

    @property
    def seconds(self) -> float:
        return self._passes.seconds

    def evaluate(self, draft: Draft) -> ByteTree:
        """A pass can change the guesses after earlier nodes too."""
        new = range(len(self._texts) - 1 if self._root.logits is not None else ROOT, draft.size)
        for node in new:
            if node != ROOT:
                piece = self._last_pieces[node] = self._main.pieces[draft.tokens[node]]
                self._texts[node] = self._texts[draft.parents[node]] + piece
            place: _Node | None = self._root
            for token in self._own.split_unfinished(self._texts[node]):
                place = place and self._child(place, token)
        for left in range(_MAX_EXTRA_PASSES, -1, -1):
            self._run_pass()
            for node in new if left else ():
                if (found := self._guesses(node).most_open) and found[0] > _WORTH_A_PASS:
                    self._child(*found[1:])
            if not self._waiting:
                break
        return self

    def top(self, nodes: Sequence[int], count: int) -> tuple[Tokens, Floats]:
        tokens, probs = np.zeros((len(nodes), count), np.int32), np.zeros((len(nodes), count), "f4")
        for row, found in enumerate(map(self._guesses, nodes)):
            best = sorted(found.probs.items(), key=lambda pair: -pair[1])[:count]
            for rank, (token, prob) in enumerate(best):
                tokens[row, rank], probs[row, rank] = token, prob / max(1 - found.impossible, 0.2)
        return tokens, np.minimum(probs, 1)

    def _child(self, parent: _Node, token: int) -> _Node | None:
        """Return a node, or None if there is no room. A new one waits for the next pass."""
        if token not in parent.children:
            num_branches, draft = self._num_branches + bool(parent.children), self._draft
            if draft.size == len(draft.tokens) or num_branches > self.limits.max_branches:
                return None
            self._num_branches = num_branches
            parent.children[token] = _Node(draft.add(token, parent.index, Source.DRAFT_MODEL))
            self._waiting.append(parent.children[token])
        return parent.children[token]

    def _run_pass(self) -> None:
        if not self._waiting:
            return
        logits = self._passes.evaluate(self._draft)
        tokens, probs = logits.top([node.index for node in self._waiting], _NUM_CHILDREN)
        for node, own, likely in zip(self._waiting, tokens.tolist(), probs.tolist(), strict=True):
            node.logits = logits.logits(node.index).copy()
            node.log_total = float(node.logits[own[0]]) - math.log(max(likely[0], 1e-9))
            node.likeliest = [
                (token, prob)
                for token, prob in zip(own, likely, strict=True)
                if self._own.pieces[token] and token not in self._own.special
            ]
        self._waiting, self._found = [], {}

    def _guesses(self, node: int) -> _Guesses:
        if node not in self._found:
            found = self._found[node] = _Guesses(self._last_pieces[node])
            for prob, text, parent, token in self._ways_on(self._texts[node]):
                self._cut(found, prob, text, parent, token)
        return self._found[node]

    def _ways_on(self, text: bytes) -> list[tuple[float, bytes, _Node, int]]:
        """Return the draft model's tokens that reach past `text`.

        Each comes with its probability given the text, its bytes beyond the text, and its parent.
        """
        own, path, nodes = self._own, self._own.split_unfinished(text), [self._root]
        for token in path:
            if (child := nodes[-1].children.get(token)) is None or child.logits is None:
                return []
            nodes.append(child)
        ways = [(prob, own.pieces[token], nodes[-1], token) for token, prob in nodes[-1].likeliest]
        weight = total = 1.0
        for depth in reversed(range(len(path))[-_NUM_ANCESTORS:]):
            parent, rest = nodes[depth], own.join(path[depth:])
            assert parent.logits is not None
            weight *= math.exp(min(parent.log_total - float(parent.logits[path[depth]]), 40))
            if len(longer := own.longer_than(rest)):
                probs = weight * np.exp(parent.logits[longer] - parent.log_total, dtype=np.float64)
                total += probs.sum()
                for at in np.flatnonzero(probs > 4 * _MIN_PROB * total).tolist():
                    token = int(longer[at])
                    ways.append((probs[at], own.pieces[token][len(rest) :], parent, token))
        return [(way[0] / total, *way[1:]) for way in ways if way[0] > _MIN_PROB * total]

    def _cut(self, found: _Guesses, prob: float, text: bytes, parent: _Node, token: int) -> None:
        """Give `prob` to the first token of `text`, which ends with `token`, or to longer ones."""
        main, child, joined = self._main, parent.children.get(token), 0.0
        if not len(main.longer_than(text)):
            self._add(found, prob, text)
        elif child and child.logits is not None:
            passed_on = 0.0
            for following, share in child.likeliest:
                longer = text + self._own.pieces[following]
                if prob * share > _MIN_PROB and main.begins_a_token(longer[: len(text) + 1]):
                    passed_on += share
                    joined += share * (len(self._first_piece(longer)) > len(text))
                    self._cut(found, prob * share, longer, child, following)
            self._add(found, prob * (1 - passed_on), text)
            self._rates.note(text, joined)
        else:
            open_prob = prob * self._rates.of(text)
            self._add(found, prob - open_prob, text)
            if not found.most_open or open_prob > found.most_open[0]:
                found.most_open = open_prob, parent, token

    def _first_piece(self, text: bytes) -> bytes:
        main = self._main
        is_whole = text in main.ids and not text[-1:].isspace()
        return text if is_whole else main.join(main.split_unfinished(text)[:1])

    def _add(self, found: _Guesses, prob: float, text: bytes) -> None:
        main, previous = self._main, found.previous
        if not (piece := self._first_piece(text)):
            return
        # After the token "48" no "5" comes, or the main model would have written "485".
        may_join = previous and main.begins_a_token(previous + piece[:1])
        if may_join and len(self._first_piece(previous + piece)) > len(previous):
            found.impossible += prob
        else:
            found.probs[main.ids[piece]] += prob
