"""What an answer's steps cost, and so what drafting gained."""

from collections import Counter
from dataclasses import replace

from lookup_cli.drafting.interfaces import Limits
from lookup_cli.drafting.settings import PLAIN, Speculation
from lookup_cli.engine.answer import Answer
from lookup_cli.engine.runner import Pricing, Share
from lookup_cli.engine.sequence_kv import SequenceKV


class StepAccounting:
    def __init__(self, pricing: Pricing, speculation: Speculation) -> None:
        self.curve, self._pricing, self._speculation = pricing.curve, pricing, speculation
        self._steps: Counter[tuple[int, int, Share, int]] = Counter()
        self._had_room = False

    def limits(self, kv: SequenceKV, share: Share, end: int) -> Limits:
        limits = self._pricing.limits(kv, share, end)
        self._had_room |= limits.max_depth > 0
        # A method with a fixed draft is not disturbed, since users compare its counts.
        may_probe = self._speculation.method.reads_cost and len(kv.pending) == 1
        is_alone = share.num_decoding == 1 and not share.num_prefill
        if may_probe and is_alone and self.curve and self.curve.wants_plain_step:
            return replace(limits, max_nodes=0, max_depth=0)
        return limits

    def note(self, kv: SequenceKV, share: Share, num_drafted: int) -> None:
        load = Share(0, 0, 0, share.num_decoding, share.num_prefill)
        self._steps[kv.length // 64 * 64 + 32, len(kv.pending), load, num_drafted] += 1

    def close(self, answer: Answer) -> None:
        """Price the steps again, by the curve as they have corrected it."""
        if self.curve:
            answer.cost = 0.0
            for (length, num_pending, load, num_drafted), count in sorted(self._steps.items()):
                cost = self._pricing.prices(length, num_pending, load)[0][num_drafted]
                # A curve from a busy machine may hold a draft to be cheaper than none.
                answer.cost += count * max(1.0, float(cost))
        drafts = self._speculation.spec_type != PLAIN.spec_type
        if drafts and answer.tokens and not answer.figures.num_drafted:
            answer.why_no_draft = self._why_no_draft(answer.n_prompt)

    def _why_no_draft(self, length: int) -> str:
        if not self._had_room:
            return "-n, -b or -c left no room for a guess"
        if (least := self._speculation.draft_n_min or 0) > 1:
            return f"no draft reached the {least} tokens of --draft-min"
        if self.curve and self._speculation.method.reads_cost:
            extra = max(0, self.curve.relative(length)[1] - 1)
            return f"no guess was likely enough to pay, at {extra:.0%} of a step for the first"
        return f"{self._speculation.spec_type} found no guess"
