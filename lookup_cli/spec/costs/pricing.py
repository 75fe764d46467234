"""What an answer's steps cost, and so what drafting gained."""

from collections import Counter
from dataclasses import replace

from lookup_cli.base.drafts import Limits
from lookup_cli.kv.sequence import SequenceKV
from lookup_cli.llama.exactness import LLAMA_ATTENTION
from lookup_cli.spec.catalog import MAX_DRAFT
from lookup_cli.spec.costs.curve import LARGER_STEP, CostCurve, linear_cost
from lookup_cli.spec.runner import Pricing, Share
from lookup_cli.spec.settings import PLAIN, Speculation

_FREE = linear_cost(0.01)  # The prices in a step that tries a larger draft.


class StepAccounting:
    def __init__(self, curve: CostCurve | None, speculation: Speculation) -> None:
        self.curve, self._speculation = curve, speculation
        # Tokens that are fed again must not take a step past what was asked for and is exact.
        exact = LLAMA_ATTENTION.largest_batch
        self._pricing = Pricing(curve, exact if speculation.max_nodes < exact else 2 * MAX_DRAFT)
        self._steps: Counter[tuple[int, int, Share, int]] = Counter()
        self._had_room = self._has_drafted = False

    def limits(self, kv: SequenceKV, share: Share, max_length: int) -> Limits:
        """Return what the next draft may hold. Now and then the curve needs another size timed."""
        limits = self._pricing.limits(kv, share, max_length)
        self._had_room |= limits.max_depth > 0
        # A method with a fixed draft is not disturbed, since users compare its counts.
        may_probe = self._speculation.method.reads_cost and len(kv.pending) == 1
        is_alone = share.num_decoding == 1 and not share.num_prefill
        if may_probe and is_alone and self.curve and self.curve.wants_plain_step:
            return replace(limits, max_nodes=0, max_depth=0)
        if may_probe and is_alone and self.curve and self.curve.wants_larger_step:
            most = min(limits.max_nodes, LARGER_STEP - 1)
            return replace(
                limits, cost=_FREE, max_nodes=most, max_depth=min(limits.max_depth, most)
            )
        return limits

    def note(self, kv: SequenceKV, share: Share, num_drafted: int) -> None:
        load = Share(0, 0, 0, share.num_decoding, share.num_prefill)
        self._steps[kv.length // 64 * 64 + 32, len(kv.pending), load, num_drafted] += 1
        self._has_drafted |= num_drafted > 0

    def summarize(self, num_prompt: int) -> tuple[float | None, str | None]:
        """Return the answer's cost in plain steps, and why nothing was drafted, if so.

        The steps are priced again, by the curve as they have corrected it.
        """
        cost = sum(
            count * float(self._pricing.prices(length, num_pending, load)[0][num_drafted])
            for (length, num_pending, load, num_drafted), count in sorted(self._steps.items())
        )
        should_draft = self._steps and self._speculation.spec_type != PLAIN.spec_type
        why = self._why_no_draft(num_prompt) if should_draft and not self._has_drafted else None
        return cost if self.curve else None, why

    def _why_no_draft(self, length: int) -> str:
        if not self._had_room:
            return "-n, -b or -c left no room for a guess"
        if (least := self._speculation.draft_n_min or 0) > 1:
            return f"no draft reached the {least} tokens of --draft-min"
        if self.curve and self._speculation.method.reads_cost:
            extra = self.curve.relative(length)[1] - 1
            return f"no guess was likely enough to pay, at {extra:.0%} of a step for the first"
        return f"{self._speculation.spec_type} found no guess"
