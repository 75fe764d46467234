"""What a pass costs by its size, estimated from real passes.

    seconds(n, length) = noise * (base[n] + length * (per_step + n * per_token))

for a batch of n tokens after `length` others. A Kalman filter tracks the logarithms of all of
these. Neighbouring sizes are taken to be alike, so one step corrects many. `noise` soaks up
whatever else the machine is doing, which slows all sizes alike. A curve starts as a mere shape: the
first timing moves all of it.

A prefill chunk is such a batch too, with a `base` of its own for each token. So a long prompt shows
what attention costs at its depth, before the first draft.

Only a plain step among drafted ones shows what drafting saves, so the curve asks for one now and
then. A size that is priced too high would never be sent, so it asks for a larger step too.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lookup_cli.llama.settings import MAX_DRAFT

Doubles = NDArray[np.float64]

NUM_SIZES = 64  # Past these, the cost is taken to grow in proportion.
PER_STEP, PER_TOKEN, PREFILL, NOISE = range(NUM_SIZES, NUM_SIZES + 4)
NUM_PARAMETERS = NOISE + 1

_MAX_SENT = 2 * MAX_DRAFT  # A draft, and the tokens fed again from the one before.
_USUAL_SECONDS = 0.05, 0.1  # For steps of one token and of eight. Only their ratio lasts.
_GUESS_UNCERTAINTY, _TIMING_VARIANCE = 0.3, 0.07**2
_NOISE_VARIANCE, _NOISE_MEMORY = 0.15**2, 0.95
_MAX_SURPRISE = 2.0  # In standard deviations.
# A busy spell's beginning or end explains a smaller shock, and two stalls in a row a larger one.
_LEAST_SHOCK, _MOST_SLOW_SHOCK = math.log(1.4), math.log(2)
_BATCH_TOKENS, _LEAST_PREFILL = 24, 16
_STEPS_BETWEEN_PROBES = 128
LARGER_STEP, _STEPS_BEFORE_LARGER = 4, 24
_DISTANCES = np.subtract.outer(*[np.log(np.arange(1, NUM_SIZES + 1))] * 2)
_ALIKE = np.exp(-(_DISTANCES**2)) + 0.2 * np.eye(NUM_SIZES)
# The kernels take tokens in tiles, so costs jump between those. One token has a path of its own.
_TILES = np.append(-1, np.arange(1, NUM_SIZES) // 8)
_SAME_TILE = np.equal.outer(_TILES, _TILES)


def linear_cost(per_token: float) -> Doubles:
    """The cost of a step by the tokens sent with it, where each adds `per_token` plain steps."""
    return 1 + per_token * np.arange(_MAX_SENT + 1, dtype=np.float64)


class CostCurve:
    def __init__(self, logs: Sequence[float], *, uncertainty: float) -> None:
        """`uncertainty` is the standard deviation of the logarithms."""
        self.logs = np.array(logs, np.float64)
        self.version = 0  # Goes up with each correction.
        self._waiting: list[tuple[int, bool, int, float]] = []
        self._num_waiting_tokens = 0
        self._until_plain, self._until_larger = 1, _STEPS_BEFORE_LARGER
        self._last_surprises = {True: 0.0, False: 0.0}  # By whether the step was plain.
        self._covariance = np.diag([*[0.0] * NUM_SIZES, 0.5, 0.5, 0.05, _NOISE_VARIANCE])
        self._covariance[:NUM_SIZES, :NUM_SIZES] = uncertainty**2 * _ALIKE
        # Both parts of attention grow with the same heads, and a prefill shows only one of them.
        self._covariance[PER_STEP, PER_TOKEN] = self._covariance[PER_TOKEN, PER_STEP] = 0.3
        self._covariance[:NOISE, :NOISE] += 100.0

    @classmethod
    def guess(cls, one_token: float, eight_tokens: float, even_depth: float = 8000) -> Self:
        """Start from a straight line through two timings.

        At `even_depth`, a token's attention is expected to cost as much as the rest of the token.
        """
        per_token = max(eight_tokens - one_token, 0.02 * one_token) / 7
        base = one_token + per_token * np.arange(NUM_SIZES)
        # Up to about eight tokens a step waits for memory, so its slope understates arithmetic.
        arithmetic = max(per_token, eight_tokens / 10)
        attention = [arithmetic / even_depth, arithmetic / even_depth]
        curve = cls([*np.log([*base, *attention, arithmetic]), 0.0], uncertainty=_GUESS_UNCERTAINTY)
        # A line is also wrong by whole tiles, and by the speed of arithmetic. That is most of a
        # large step, and a prefill shows it.
        shares = np.zeros(NUM_PARAMETERS)
        shares[:NUM_SIZES], shares[PREFILL] = 1 - base[0] / base, 1
        curve._covariance[:NUM_SIZES, :NUM_SIZES] += _GUESS_UNCERTAINTY**2 * _SAME_TILE
        curve._covariance += (2 * _GUESS_UNCERTAINTY) ** 2 * np.outer(shares, shares)
        return curve

    @classmethod
    def usual(cls, even_depth: float = 8000) -> Self:
        """The guess for a CPU of which nothing is known. Arithmetic binds its large steps."""
        curve = cls.guess(*_USUAL_SECONDS, even_depth)
        bound = curve.logs[PREFILL] + np.log(np.arange(1, NUM_SIZES + 1))
        curve.logs[:NUM_SIZES] = np.maximum(curve.logs[:NUM_SIZES], bound)
        return curve

    def seconds(
        self, length: int, max_size: int = NUM_SIZES, num_decoding: int = 1, num_prefill: int = 0
    ) -> Doubles:
        """Return the time of 1 to `max_size` tokens, after `length` others.

        That is one sequence's part of a step in which `num_decoding` sequences send as many tokens
        each, beside `num_prefill` tokens of a prompt, which would have paid for the step anyway.
        More tokens are never priced below fewer.
        """
        return self._seconds(length, np.arange(1, max_size + 1), num_decoding, num_prefill)

    def step_seconds(self, lengths: Sequence[int], sizes: range, num_prefill: int) -> Doubles:
        """Return the time of a whole step of each size, for texts of these lengths."""
        usual = sum(lengths) // len(lengths)
        others = (sum(lengths) - usual) * math.exp(self.logs[PER_STEP])
        return self._seconds(usual, np.arange(sizes.start, sizes.stop), 1, num_prefill) + others

    def _seconds(self, length: int, sizes: Any, num_decoding: int, num_prefill: int) -> Doubles:
        values = np.exp(self.logs)

        def base(batch: Any) -> Any:
            return values[np.minimum(batch, NUM_SIZES) - 1] * np.maximum(batch / NUM_SIZES, 1)

        own = base(num_prefill + num_decoding * sizes) / num_decoding
        if num_prefill:
            least = 0.5 * sizes * base(NUM_SIZES) / NUM_SIZES  # The curve may dip.
            own = np.maximum(own - base(num_prefill) / num_decoding, least)
        total = own + length * values[PER_STEP] + length * values[PER_TOKEN] * sizes
        # A stall only ever adds time, so of two sizes that disagree the cheaper is believed.
        return np.maximum(np.minimum.accumulate(total[::-1])[::-1], total[0])

    def common_length(self, parts: Sequence[tuple[int, int]]) -> int:
        """Of one text whose attention would cost as much as that of these (size, length)."""
        if len(parts) == 1:
            return parts[0][1]
        per_step, per_token = np.exp(self.logs[[PER_STEP, PER_TOKEN]]).tolist()
        total = sum(length * (per_step + size * per_token) for size, length in parts)
        return round(total / (per_step + per_token * sum(size for size, _ in parts)))

    def relative(self, length: int) -> Doubles:
        """Return the cost of a step by the tokens sent with it, in plain steps."""
        seconds = self.seconds(length, _MAX_SENT + 1)
        return seconds / seconds[0]

    @property
    def wants_plain_step(self) -> bool:
        return self._until_plain <= 0

    @property
    def wants_larger_step(self) -> bool:
        return self._until_larger <= 0

    @property
    def slowdown(self) -> float:
        """How much longer than `seconds` all steps take just now."""
        return math.exp(self.logs[NOISE])

    def observe(self, size: int, length: int, seconds: float, num_texts: int = 1) -> None:
        """Note a real step. They are taken in several at a time, which is far cheaper."""
        is_plain = size == num_texts
        if size <= NUM_SIZES and seconds > 0:
            self._waiting.append((size, is_plain, length, seconds))
            self._num_waiting_tokens += size
        is_asked_for = self.wants_plain_step if is_plain else self.wants_larger_step
        is_large = size >= LARGER_STEP or (size > 1 and self.wants_larger_step)
        self._until_larger = _STEPS_BETWEEN_PROBES if is_large else self._until_larger - 1
        # A request with a fixed draft can keep a batch from ever being plain.
        is_answered = is_plain or (num_texts > 1 and self.wants_plain_step)
        self._until_plain = _STEPS_BETWEEN_PROBES if is_answered else self._until_plain - num_texts
        if is_asked_for or self._num_waiting_tokens >= _BATCH_TOKENS:
            self.catch_up()

    def prefill_seconds(self, start: int, end: int) -> float:
        each, attention = np.exp(self.logs[[PREFILL, PER_TOKEN]]) * self.slowdown
        return float((end - start) * (each + attention * (start + end) / 2))

    def observe_prefill(self, size: int, length: int, seconds: float) -> None:
        """Note a prefill chunk after `length` tokens. A small one says little of arithmetic."""
        if size >= _LEAST_PREFILL and seconds > 0:
            self._correct(PREFILL, size, length + size // 2, seconds, is_plain=False)

    def catch_up(self) -> None:
        for (size, is_plain), alike in itertools.groupby(self._waiting, lambda step: step[:2]):
            *_, lengths, times = zip(*alike, strict=True)
            length, seconds = lengths[len(lengths) // 2], sorted(times)[len(times) // 2]
            self._correct(size - 1, size, length, seconds, is_plain=is_plain)
        self._waiting, self._num_waiting_tokens = [], 0

    def _correct(
        self, base: int, size: int, length: int, seconds: float, *, is_plain: bool
    ) -> None:
        """Update the filter with a timing."""
        logs, covariance, involved = self.logs, self._covariance, [base, PER_STEP, PER_TOKEN, NOISE]
        logs[NOISE] *= _NOISE_MEMORY
        covariance[NOISE] *= _NOISE_MEMORY
        covariance[:, NOISE] *= _NOISE_MEMORY
        covariance[NOISE, NOISE] += (1 - _NOISE_MEMORY**2) * _NOISE_VARIANCE
        terms = np.exp(logs[involved]) * (size if base == PREFILL else 1, length, length * size, 0)
        slopes = np.array([*terms[:-1] / terms.sum(), 1])
        surprise = math.log(seconds / terms.sum()) - logs[NOISE]

        def variance() -> float:
            return float(
                slopes @ covariance[np.ix_(involved, involved)] @ slopes + _TIMING_VARIANCE
            )

        # A stall only adds time, and seldom twice in a row. Any other shock means a wrong curve.
        bound = _MAX_SURPRISE * math.sqrt(variance())
        earlier, self._last_surprises[is_plain] = self._last_surprises[is_plain], surprise
        surprise = min(surprise, max(bound, min(earlier, _MOST_SLOW_SHOCK)))
        if abs(surprise) > max(bound, _LEAST_SHOCK):
            covariance[:NUM_SIZES, :NUM_SIZES] += surprise**2 * (_ALIKE + _SAME_TILE)
            covariance[:NOISE, :NOISE] += surprise**2
            self._until_plain, self._last_surprises[is_plain] = min(self._until_plain, 2), 0.0
        elif is_plain and surprise == bound:  # The next plain step tells whether it was a stall.
            self._until_plain = 1
        spread, total = covariance[:, involved] @ slopes, variance()
        logs += spread * (surprise / total)
        covariance -= spread[:, None] * (spread / total)
        self.version += 1
