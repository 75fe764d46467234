"""The live target: a GGUF model that verifies a draft in one batch."""

import time
from collections.abc import Sequence

import numpy as np

from cache_formats.tables import Tokens
from lookup_base.errors import InputError
from lookup_cli.constraints.pruning import prune
from lookup_cli.decoding.cost_curve import CostCurve, Doubles, linear_cost
from lookup_cli.drafting.interfaces import ROOT, Draft, Limits, common_prefix, num_in_place
from lookup_cli.drafting.settings import MAX_DRAFT
from lookup_cli.llama.context import Context, State
from lookup_cli.llama.exactness import LLAMA_ATTENTION
from lookup_cli.llama.logits import NodeLogits
from lookup_cli.llama.sampling import Logits, Sampler

_FREE = linear_cost(0)  # Until there is a curve.
_MAX_CARRIED = 8  # So few tokens ride along with the next step more cheaply than alone.


class LiveTarget:
    """The context is `_cached`, which is in the KV cache, then `_pending`, which is not yet.

    `sync` restores that from any state, so an interrupt may land anywhere.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        self.sampler: Sampler
        self.end = context.size  # No draft reaches past this length.
        self.max_batch = context.max_batch
        self.curve: CostCurve | None = None  # Every step corrects it.
        self._priced: object = None
        self.is_drafter = False  # A draft model's step starts empty, and grows.
        self.num_reused = 0  # By the last `sync`.
        self._rewinds = context.model.is_recurrent
        self._keeps_branches = context.exactness.keeps_branches and not self._rewinds
        self._cached: list[int] = []
        self._pending: list[int] = []
        self._num_accepted_pending = 0
        self._checkpoint: State | None = None
        self._rows: NodeLogits
        self._branches: _Branches | None = None

    @property
    def limits(self) -> Limits:
        length = len(self._cached) + len(self._pending)
        max_nodes = min(
            min(self.max_batch, self.context.max_batch) - len(self._pending),
            self.context.size - length,
        )
        if self._rewinds and len(self._pending) > _MAX_CARRIED:
            max_nodes = 0  # A step without a draft cannot fail, so it clears the backlog.
        max_nodes = max(0, min(max_nodes, MAX_DRAFT))
        max_depth = max(0, min(max_nodes, self.end - length - 1))
        cost, refeed_cost, plain_seconds = self._prices()
        return Limits(
            max_nodes,
            max_depth,
            self.context.num_sequences,
            cost,
            0.0 if self._keeps_branches else refeed_cost,
            self._rewinds,
            plain_seconds,
        )

    def _prices(self) -> tuple[Doubles, float, float]:
        if self.curve is None:
            return _FREE, 0.0, 0.0
        key = (
            self.curve,
            self.curve.version,
            len(self._cached) // 64,
            len(self._pending),
            self.max_batch,
        )
        if key != self._priced:
            seconds = self.curve.seconds(
                len(self._cached), len(self._pending) + max(self.max_batch, 8)
            )
            cost = seconds / seconds[0]
            self._priced = key
            self._last_prices = (
                cost[max(len(self._pending) - 1, 0) :],
                float(cost[8] - 1) / 8,
                float(seconds[0]),
            )
        return self._last_prices

    @property
    def num_refed(self) -> int:
        return self._num_accepted_pending

    def sync(self, tokens: Tokens) -> None:
        context = self.context
        # The last token is always fed again, for its logits.
        known = common_prefix(np.array(self._cached + self._pending, np.int32), tokens[:-1])
        del self._cached[known:]
        self._close_step()
        if not context.truncate(len(self._cached)) or context.length != len(self._cached):
            self._cached, known = [], 0
            context.clear()
        self.num_reused = len(self._cached)
        self._pending = tokens[len(self._cached) :].tolist()
        self._num_accepted_pending = 0
        if len(self._pending) > min(_MAX_CARRIED, (context.max_batch + 1) // 2):
            if context.exactness.limits:
                # Large batches round by where they are cut. So the new tokens start one of their
                # own, however much of the last answer was still pending.
                exact = min(LLAMA_ATTENTION.largest_batch, context.prompt_batch)
                self._feed(known - len(self._cached), exact)
            self._feed(len(self._pending) - 1, context.prompt_batch)

    def _feed(self, num_tokens: int, batch_size: int) -> None:
        for start in range(0, num_tokens, batch_size):
            batch, length = self._pending[: min(batch_size, num_tokens - start)], len(self._cached)
            self.context.decode(batch, range(length, length + len(batch)), 0)
            self._cached, self._pending = self._cached + batch, self._pending[len(batch) :]

    def admit(self, draft: Draft) -> None:
        if (
            draft.size
            and (token := draft.tokens[: draft.size].max()) >= self.context.vocabulary_size
        ):
            raise InputError(
                f"a cache gave token id {token}, which the model lacks; "
                "test it with `lookup inspect --check`"
            )
        if draft.size and self.sampler.constraint:
            prune(draft, self.sampler.constraint)

    def evaluate(self, draft: Draft) -> NodeLogits:
        started = time.perf_counter()
        tokens: list[int] = []
        positions: list[int] = []
        if self._branches is None:
            if self._rewinds and (draft.size or self.is_drafter) and self._cached:
                self._checkpoint = self.context.save_state()
            tokens += self._pending
            positions += range(len(self._cached), len(self._cached) + len(tokens))
            self._branches = _Branches(self.context, positions[-1])
        num_pending, first_node = len(tokens), self._branches.size
        tokens += draft.tokens[first_node : draft.size].tolist()
        new_positions, sequences = self._branches.grow(draft, num_pending)
        first_node = ROOT if num_pending else first_node
        logits = self.context.decode(
            tokens, positions + new_positions, draft.size - first_node, sequences
        )
        if self.curve:
            self.curve.observe(len(tokens), len(self._cached), time.perf_counter() - started)
        self._rows = NodeLogits(logits, first_node)
        return self._rows

    def pick(self, node: int) -> int:
        return self.sampler.pick(self._rows.logits(node))

    def root_logits(self) -> Logits:
        return self._rows.logits(ROOT)

    def keep(self, path: Sequence[int], tokens: Sequence[int]) -> None:
        num_nodes = self._branches.size if self._branches else 0
        checkpoint = self._checkpoint
        # Where attention sums in cell order, only the first branch can stay and remain exact.
        in_place = num_in_place(path)
        if self._branches and in_place < len(path) and self._keeps_branches:
            shared = len(self._cached) + len(self._pending) + in_place
            self.context.adopt(self._branches.sequence_of[path[-1]], shared)
            in_place = len(path)
        self._close_step()
        if self._rewinds and in_place < num_nodes:
            if checkpoint is None:
                self.context.clear()
            else:
                self.context.restore_state(checkpoint)
            self._pending += tokens
        else:
            self._cached += [*self._pending, *tokens[:in_place]]
            self._pending = list(tokens[in_place:])
        if in_place < num_nodes and not self.context.truncate(len(self._cached)):
            raise InputError(f"{self.context.model.path}: cannot roll back; use --spec-type none")
        self._num_accepted_pending = max(0, len(self._pending) - 1)

    def _close_step(self) -> None:
        if self._branches and self._branches.num_sequences > 1:
            self.context.drop_forks()
        self._branches = self._checkpoint = None


class _Branches:
    """Gives each branch of a tree a sequence of its own. The first keeps sequence 0."""

    def __init__(self, context: Context, root_position: int) -> None:
        self._context = context
        self._positions = {ROOT: root_position}
        self.sequence_of = {ROOT: 0}
        self._has_child: set[int] = set()
        self.num_sequences = 1
        self.size = 0

    def grow(self, draft: Draft, num_pending: int) -> tuple[list[int], list[list[int]] | None]:
        """Place the draft's new nodes. Return their positions, and the whole batch's sequences."""
        first, parents = self.size, draft.parents[: draft.size].tolist()
        shared = [0]
        members: dict[int, list[int]] = {}
        for node in range(first, draft.size):
            parent = parents[node]
            self._positions[node] = self._positions[parent] + 1
            sequence = self.sequence_of[parent]
            if parent in self._has_child:
                sequence = self.num_sequences
                self.num_sequences += 1
                # Ancestors in this batch carry the new id. Earlier ones are in the KV cache.
                while parent >= first:
                    members[parent].append(sequence)
                    parent = parents[parent]
                shared.append(sequence)
                length = self._positions[parent] + 1 - num_pending
                self._context.fork(self.sequence_of[parent], sequence, length)
            self._has_child.add(parents[node])
            self.sequence_of[node], members[node] = sequence, [sequence]
        self.size = draft.size
        positions = [self._positions[node] for node in members]
        if self.num_sequences == 1:
            return positions, None
        return positions, [shared] * num_pending + list(members.values())
