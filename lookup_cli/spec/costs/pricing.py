"""One answer's prices: what each of its drafts may hold and would cost, and what they gained."""

import functools
from collections import Counter
from dataclasses import replace

import numpy as np

from lookup_cli.base.drafts import Limits, cost_per_node
from lookup_cli.kv.sequence import SequenceKV, Share
from lookup_cli.llama.exactness import LLAMA_ATTENTION
from lookup_cli.llama.settings import MAX_DRAFT
from lookup_cli.spec.costs.curve import LARGER_STEP, Doubles, linear_cost
from lookup_cli.spec.costs.model import CostModel
from lookup_cli.spec.settings import PLAIN, Speculation

_FREE = linear_cost(0.01)  # The prices in a step that tries a larger draft.


class Pricing:
    def __init__(self, costs: CostModel, speculation: Speculation) -> None:
        self._costs, self.curve, self._speculation = costs, costs.curve, speculation
        self.reads_cost = speculation.method.reads_cost
        # Tokens that are fed again must not take a step past what was asked for and is exact.
        exact = LLAMA_ATTENTION.largest_batch
        self._max_batch = exact if speculation.max_nodes < exact else 2 * MAX_DRAFT
        self._steps: Counter[tuple[int, int, int, int, int]] = Counter()
        self._had_room = False
        self._key: object = None

    def limits(self, kv: SequenceKV, share: Share, max_length: int) -> Limits:
        """Return what the next draft may hold. Now and then the curve needs another size timed."""
        limits = kv.limits(share, self._max_batch, max_length)
        self._had_room |= limits.max_depth > 0
        # A method with a fixed draft is not disturbed, since users compare its counts.
        if not self.reads_cost:
            return limits
        load = len(kv.pending), share.num_decoding, share.num_prefill
        if self._key != (key := (self.curve.version, kv.length // 64, load)):
            self._key, self._prices = key, self._best_prices(kv.length, *load)
        limits.cost, token_cost, limits.plain_seconds = self._prices
        limits.refeed_cost = 0.0 if kv.keeps_branches else token_cost
        if len(kv.pending) == 1 and not share.num_prefill and self.curve.wants_plain_step:
            return replace(limits, max_nodes=0, max_depth=0)
        if load == (1, 1, 0) and self.curve.wants_larger_step:
            most = min(limits.max_nodes, LARGER_STEP - 1)
            return replace(
                limits, cost=_FREE, max_nodes=most, max_depth=min(limits.max_depth, most)
            )
        return limits

    def note(self, kv: SequenceKV, share: Share, num_drafted: int) -> None:
        load = len(kv.pending), share.num_decoding, share.num_prefill
        self._steps[num_drafted, kv.length // 64 * 64 + 32, *load] += 1

    def summarize(self, num_prompt: int) -> tuple[float | None, str | None]:
        """Return the answer's cost in plain steps, and why nothing was drafted, if so.

        The steps are priced again, by the curve as they have corrected it.
        """
        if self._speculation.spec_type == PLAIN.spec_type:
            return None, None
        priced = functools.cache(self._priced)
        cost = sum(count * priced(*key)[size] for (size, *key), count in self._steps.items())
        has_drafted = any(size for size, *_ in self._steps)
        why = self._why_no_draft(num_prompt) if self._steps and not has_drafted else None
        return float(cost) if self._costs.is_known or self.reads_cost else None, why

    def _priced(self, length: int, num_pending: int, *load: int) -> Doubles:
        """Return the cost by the draft's size, if all requests in the step send as much."""
        seconds = self.curve.seconds(length, num_pending + self._max_batch, *load)
        return (seconds / seconds[0])[num_pending - 1 :]

    def _best_prices(
        self, length: int, num_pending: int, num_decoding: int, num_prefill: int
    ) -> tuple[Doubles, float, float]:
        """Return the cost by the draft's size, that of one more token, and a plain step's time.

        Beside others, a draft is cheapest either if all draft alike or if no other does. It is
        planned for the better case, and `joint_drafts` cuts it once the others are known.
        """
        most = num_pending + self._max_batch
        seconds = self.curve.seconds(length, most, num_decoding, num_prefill)
        if num_decoding > 1:
            sizes = range(num_decoding, num_decoding + most)
            alone = self.curve.step_seconds([length], sizes, num_prefill)
            seconds = np.minimum(seconds, seconds[0] + alone - alone[0])
        cost = seconds / seconds[0]
        return cost[num_pending - 1 :], cost_per_node(cost), float(seconds[0]) * self.curve.slowdown

    def _why_no_draft(self, length: int) -> str:
        if not self._had_room:
            return "-n, -b or -c left no room for a guess"
        if (least := self._speculation.draft_n_min or 0) > 1:
            return f"no draft reached the {least} tokens of --draft-min"
        if self.reads_cost:
            extra = self.curve.relative(length)[1] - 1
            return f"no guess was likely enough to pay, at {extra:.0%} of a step for the first"
        return f"{self._speculation.spec_type} found no guess"
