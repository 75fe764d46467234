"""What a draft model's passes cost. No cost is stored, and none stays unchecked for long.

A draft model that seems dear is not asked, so its own passes would never correct a cost from a busy
spell. While it is idle, it is therefore timed again now and then.
"""

import statistics
import time
from collections import deque

from lookup_cli.drafting.knowledge import PassSeconds
from lookup_cli.engine import measuring
from lookup_cli.engine.runner import Pricing, Share
from lookup_cli.llama.gguf_model import GgufModel

_NUM_TIMED = 15
_ALONE = Share(0, 0, 0)
# An idle model is timed again after the first of these seconds of decoding. While its timings agree
# within this factor, the wait doubles up to the second.
_MIN_IDLE, _MAX_IDLE, _AGREEMENT = 1.0, 16.0, 1.3
_LONGEST_STEP = 0.25  # Of a pause between answers, only so many seconds count.


class DraftCosts:
    def __init__(
        self, time_pass: measuring.TimePass, model: GgufModel, max_batch: int, largest: int
    ) -> None:
        """`largest` is the most tokens with logits that one pass takes."""
        self._time_pass, self._model, self._sizes = time_pass, model, (max_batch, largest)
        self.pricing = Pricing(None, max_batch)
        self._wait = self._idle_seconds = self._last_step = 0.0
        self._overheads = deque([0.0] * _NUM_TIMED, _NUM_TIMED)

    def measure(self) -> None:
        """Start again from a few timed passes. The very first ones page the weights in."""
        max_batch, largest = self._sizes
        num_tries, before = (1, self.seconds(0)[0]) if self.pricing.curve else (3, 0.0)
        curve = measuring.quick_curve(self._time_pass, self._model, largest, num_tries)
        self.pricing, self._idle_seconds = Pricing(curve, max_batch), 0.0
        self._overheads.extend([0.0] * _NUM_TIMED)
        agrees = 1 / _AGREEMENT < before / self.seconds(0)[0] < _AGREEMENT
        self._wait = min(2 * self._wait, _MAX_IDLE) if agrees else _MIN_IDLE

    def seconds(self, length: int) -> PassSeconds:
        curve = self.pricing.curve
        _, token_cost, plain = self.pricing.prices(length, 1, _ALONE)
        prefill = curve.prefill_seconds(0, 1) if curve else 0.0
        return PassSeconds(plain + statistics.median(self._overheads), token_cost * plain, prefill)

    def refresh(self) -> None:
        """Note a step that considers the model, and time the model if it has long been idle."""
        now = time.perf_counter()
        self._idle_seconds += min(now - self._last_step, _LONGEST_STEP)
        self._last_step = now
        if self.pricing.curve and self._idle_seconds > self._wait:
            self.measure()

    def note(self, overhead: float) -> None:
        """Record the time spent around a pass, which matters beside a small head's own time."""
        self._overheads.append(overhead)
        self._idle_seconds = 0.0
