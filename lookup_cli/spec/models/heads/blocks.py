"""Block heads: DFlash, DFlash2 and DSpark, which guess several tokens in one pass.

Their KV cache is written from the main model's states. A block is the last real token and some mask
tokens, and it gives a distribution for each place. So every node of a tree has guesses, by its
depth.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from cache_formats.support.errors import UsageError
from cache_formats.tables import Tokens
from lookup_cli.base.drafts import ROOT, Draft, HeadInputs, Limits
from lookup_cli.kv.sequence import SequenceKV
from lookup_cli.llama.head_context import BlockContext
from lookup_cli.llama.logits import Floats, NodeLogits
from lookup_cli.llama.settings import MAX_DRAFT
from lookup_cli.spec.models.heads.base import HeadRunner, HeadSetup
from lookup_cli.spec.models.runner import DraftPass

_ANY_TREE = Limits(MAX_DRAFT, MAX_DRAFT, MAX_DRAFT)
_OFF_PATH = 0.5  # What is left of DSpark's probabilities after another token than its own guess.


class PlaceGuesses:
    """One pass's guesses. DFlash's for a place do not depend on the token before."""

    def __init__(self, context: BlockContext, logits: Floats) -> None:
        self.logits = logits[context.facts.first_place :]
        self._tops: dict[tuple[int, int], tuple[Tokens, Floats]] = {}

    def top(self, place: int, previous: int, count: int) -> tuple[Tokens, Floats]:
        if (place, count) not in self._tops:
            tokens, probs = NodeLogits(self.logits, 0).top([place], count)
            self._tops[place, count] = tokens[0], probs[0]
        return self._tops[place, count]


class MarkovGuesses(PlaceGuesses):
    """DSpark's logits follow from its own best guess before. It may also say how sure it is."""

    def __init__(self, context: BlockContext, logits: Floats) -> None:
        super().__init__(context, logits)
        has_confidence = context.facts.has_confidence
        self._confidence = context.outputs(len(self.logits))[:, 0] if has_confidence else None

    def top(self, place: int, previous: int, count: int) -> tuple[Tokens, Floats]:
        tokens, probs = super().top(place, previous, count)
        if self._confidence is not None:
            sure = self._confidence[place]
            others = probs[1:] * ((1 - sure) / max(1 - probs[0], 1e-3))
            probs = np.array([sure, *np.minimum(others, sure)], np.float32)
        is_on_path = not place or previous == super().top(place - 1, previous, count)[0][0]
        return tokens, probs if is_on_path else probs * np.float32(_OFF_PATH)


class LatticeGuesses(PlaceGuesses):
    """DFlash2 has a few candidates for each place, and a score for each pair of neighbours."""

    def __init__(self, context: BlockContext, logits: Floats) -> None:
        super().__init__(context, logits)
        width, rows = context.lattice_width, context.outputs(len(self.logits))
        self._candidates = rows[:, :width].astype(np.int32)
        self._scores = rows[:, width : width * (width + 1)].reshape(-1, width, width)

    def top(self, place: int, previous: int, count: int) -> tuple[Tokens, Floats]:
        before = np.flatnonzero(self._candidates[place - 1] == previous) if place else [0]
        if not len(before):
            return super().top(place, previous, count)
        ranks, probs = NodeLogits(self._scores[place], 0).top([int(before[0])], count)
        return self._candidates[place, ranks[0]], probs[0]


class BlockRunner(HeadRunner):
    context: BlockContext
    block = PlaceGuesses

    def __init__(self, setup: HeadSetup) -> None:
        context = BlockContext(setup.weights, setup.context_size, setup.num_ids)
        # llama.cpp cannot split a block.
        self.max_block = min(
            context.facts.max_length, context.prompt_batch - context.facts.first_place
        )
        if self.max_block < 1:
            raise UsageError(f"{context.model.path}: a block needs a batch of 2 tokens or more")
        super().__init__(setup, context)

    @contextlib.contextmanager
    def after(self, tokens: Tokens, inputs: HeadInputs) -> Iterator[DraftPass | None]:
        with self._caught_up(tokens, inputs.states, None, 1) as kv:
            yield _BlockPass(self, kv, inputs.depth) if kv else None


class DSparkRunner(BlockRunner):
    block = MarkovGuesses


class DFlash2Runner(BlockRunner):
    block = LatticeGuesses


class _BlockPass(DraftPass):
    def __init__(self, head: BlockRunner, kv: SequenceKV, depth: int) -> None:
        super().__init__(head, _ANY_TREE, kv.length)
        self._draft, first = Draft(0), head.context.facts.first_place
        size = min(first + min(depth, head.max_block), head.kv.num_spare_cells)
        self._head, self._kv, self._size = head, kv, size if size > first else 0
        self._block: PlaceGuesses | None = None
        self._depths = {ROOT: 0}

    def evaluate(self, draft: Draft) -> "_BlockPass":
        """Only the first call runs the head. The block's cells go when the slot is released."""
        head, kv, self._draft = self._head, self._kv, draft
        if self._block is None and self._size:
            masks = Draft(self._size - 1)
            masks.tokens[:], masks.size = head.context.mask, self._size - 1
            self._charge(self._size)
            (logits,) = head.runner.run([kv.stage(masks)])
            self._block = head.block(head.context, logits.rows)
        for node in range(len(self._depths) - 1, draft.size):
            self._depths[node] = self._depths[draft.parents[node]] + 1
        return self

    def logits(self, node: int) -> Floats:
        assert self._block, "there was room for a block"
        row: Floats = self._block.logits[self._depths[node]]
        return row

    def top(self, nodes: Sequence[int], count: int) -> tuple[Tokens, Floats]:
        tokens, probs = np.zeros((len(nodes), count), np.int32), np.zeros((len(nodes), count), "f4")
        for at, node in enumerate(nodes):
            if self._block and (place := self._depths[node]) < len(self._block.logits):
                previous = self._kv.pending[0] if node == ROOT else self._draft.tokens[node]
                tokens[at], probs[at] = self._block.top(place, int(previous), count)
        return tokens, probs
