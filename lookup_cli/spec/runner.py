"""One forward pass for the parts of all sequences, and what a sequence may add to it."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from lookup_cli.base.drafts import Limits, cost_per_node
from lookup_cli.kv.sequence import MAX_CARRIED, BatchPart, SequenceKV
from lookup_cli.kv.slots import Slots
from lookup_cli.kv.store import MIN_SAVED, KVStore
from lookup_cli.llama.context import Context
from lookup_cli.llama.logits import NodeLogits
from lookup_cli.spec.catalog import MAX_DRAFT
from lookup_cli.spec.costs.curve import CostCurve, Doubles, linear_cost

_FREE = linear_cost(0), 0.0, 0.0  # Until there is a curve.


class Share(NamedTuple):
    """One sequence's part of a step."""

    num_tokens: int  # In the batch, counting its pending tokens.
    num_cells: int  # Likewise in the KV cache.
    num_branches: int
    num_decoding: int = 1  # Sequences that verify in this step.
    num_prefill: int = 0  # Prefill tokens in the same batch.


class Runner:
    def __init__(self, context: Context, store: KVStore | None = None) -> None:
        self.context, self.slots = context, Slots(context, store)

    def share(self, num_decoding: int = 1, num_prefill: int = 0, num_promised: int = 0) -> Share:
        """`num_promised` cells are kept for the rest of the prompts that are being prefilled."""
        return Share(
            (self.context.max_batch - num_prefill) // num_decoding,
            (self.slots.num_spare_cells - num_promised) // num_decoding,
            1 if self.context.is_recurrent else 1 + self.slots.num_spare_ids // num_decoding,
            num_decoding,
            num_prefill,
        )

    def run(self, parts: Sequence[BatchPart], curve: CostCurve | None = None) -> list[NodeLogits]:
        """The logits last until the next run. The pass corrects `curve`."""
        self.slots.make_room(sum(part.num_cells for part in parts))
        tokens: list[int] = []
        positions, sequences, is_wanted, tapped = [], [], [], []
        for part in parts:
            if (kv := part.tapped) and (tap := kv.tap):
                tap.prepare(self.context)
                tapped.append((kv, tap, slice(len(tokens), len(tokens) + len(part.tokens))))
            tokens += part.tokens
            positions += part.positions
            sequences += part.sequences
            is_wanted += [False] * (len(part.tokens) - part.num_outputs) + [True] * part.num_outputs
        started = time.perf_counter()
        rows = self.context.decode(tokens, positions, is_wanted, sequences)
        seconds, store = time.perf_counter() - started, self.slots.store
        if curve:
            _note_time(curve, parts, seconds)
        if store and (len(tokens) >= MIN_SAVED or not store.token_seconds):
            store.token_seconds = seconds / len(tokens)
        for kv, tap, place in tapped:
            kv.latest_states = tap.states(self.context, place)
        found = []
        for part in parts:
            found.append(NodeLogits(rows[: part.num_outputs], part.first_node))
            rows = rows[part.num_outputs :]
        return found

    def prefill(self, kv: SequenceKV) -> None:
        """Prefill a sequence's whole prompt, with no other sequence in the batch."""
        while kv.is_restoring:
            kv.restore()
        while kv.is_prefilling:
            self.run([chunk := kv.next_chunk(self.context.prompt_batch)])
            kv.note_prefilled(chunk)


def _note_time(curve: CostCurve, parts: Sequence[BatchPart], seconds: float) -> None:
    """A step that mixes prefills with decodes is left out."""
    sizes = [(len(part.tokens), part.length) for part in parts]
    if all(part.num_outputs for part in parts):
        curve.observe(sum(size for size, _ in sizes), curve.common_length(sizes), seconds)
    elif len(parts) == 1:
        curve.observe_prefill(*sizes[0], seconds)


class Pricing:
    """Turns a sequence's share into limits for its drafter. Prices are kept while they hold."""

    def __init__(self, curve: CostCurve | None, max_batch: int) -> None:
        self.curve, self._max_batch = curve, max_batch
        self._key: object = None
        self._prices: tuple[Doubles, float, float] = _FREE

    def limits(self, kv: SequenceKV, share: Share, end: int) -> Limits:
        """No draft reaches past the length `end`."""
        num_pending = len(kv.pending)
        max_nodes = min(self._max_batch, share.num_tokens, share.num_cells) - num_pending
        if kv.rewinds and num_pending > MAX_CARRIED:
            max_nodes = 0  # A step without a draft cannot fail, so it clears the backlog.
        max_nodes = max(0, min(max_nodes, MAX_DRAFT))
        cost, token_cost, plain_seconds = self.prices(kv.length, num_pending, share)
        return Limits(
            max_nodes,
            max(0, min(max_nodes, end - kv.length - 1)),
            share.num_branches,
            cost,
            0.0 if kv.keeps_branches else token_cost,
            kv.max_undone,
            plain_seconds,
            end - kv.length,
            states=kv.states,
            sequence=kv.sequence,
        )

    def prices(self, length: int, num_pending: int, share: Share) -> tuple[Doubles, float, float]:
        """Return the cost by the draft's size, that of one more token, and a plain step's time."""
        curve, load = self.curve, (share.num_decoding, share.num_prefill)
        if curve and self._key != (key := (curve.version, length // 64, num_pending, load)):
            seconds = curve.seconds(length, num_pending + max(self._max_batch, 8), *load)
            cost = seconds / seconds[0]
            self._key = key
            plain_seconds = float(seconds[0]) * curve.slowdown
            self._prices = cost[num_pending - 1 :], cost_per_node(cost), plain_seconds
        return self._prices
