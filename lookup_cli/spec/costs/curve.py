"""What a step costs by its size, estimated from real steps.

    seconds(n, length) = noise * (base[n] + length * (per_step + n * per_token))

for a batch of n tokens after `length` others. A Kalman filter tracks the logarithms of all of
these. Neighbouring sizes are taken to be alike, so one step corrects many; `noise` soaks up
whatever else the machine is doing, which slows all sizes alike.

A prefill chunk is such a batch too, with a `base` of its own for each token. So a long prompt shows
what attention costs at its depth, before the first draft.

Only a plain step among drafted ones shows what drafting saves, so the curve asks for one now and
then. When steps keep surprising it, it raises its uncertainty, and asks again at once. A size
that is priced too high would never be sent, so the curve also asks for a larger step now and then.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lookup_cli.spec.catalog import MAX_DRAFT

Doubles = NDArray[np.float64]

NUM_SIZES = 64  # Past these, the cost is taken to grow in proportion.
PER_STEP, PER_TOKEN, PREFILL, NOISE = range(NUM_SIZES, NUM_SIZES + 4)
NUM_PARAMETERS = NOISE + 1

_MAX_SENT = 2 * MAX_DRAFT  # A draft, and the tokens fed again from the one before.
_SIZES = np.arange(1, _MAX_SENT + 2)
_TIMING_VARIANCE = 0.07**2
_NOISE_VARIANCE, _NOISE_MEMORY = 0.15**2, 0.95
_DRIFT_VARIANCE = 1e-6  # Keeps the filter listening after many steps.
_BATCH_TOKENS = 24
_MAX_SURPRISE = 2.0  # In standard deviations. A stall must not bend the curve.
_LEAST_PLAUSIBLE = 0.8  # Of a plain step.
_RENEWED_UNCERTAINTY = 0.4
_STEPS_BETWEEN_PLAIN = 128
LARGER_STEP, _STEPS_BEFORE_LARGER, _STEPS_BETWEEN_LARGER = 4, 24, 128
_NUM_FIRST_STEPS = 3
_FAR_CHEAPER, _LEAST_SLOPE = math.log(0.65), 0.1


def linear_cost(per_token: float) -> Doubles:
    """The cost of a step by the tokens sent with it, where each adds `per_token` plain steps."""
    return 1 + per_token * np.arange(_MAX_SENT + 1, dtype=np.float64)


class CostCurve:
    def __init__(self, logs: Sequence[float], *, uncertainty: float) -> None:
        """`uncertainty` is the standard deviation of the logarithms."""
        self.logs = np.array(logs, np.float64)
        self.version = 0  # Goes up with each correction.
        self._waiting: list[tuple[int, int, float]] = []
        self._num_waiting_tokens = 0
        self._until_plain, self._until_larger = 1, _STEPS_BEFORE_LARGER
        self._last_shocks = {True: 0, False: 0}  # By whether the step was plain.
        distance = np.subtract.outer(*[np.log(_SIZES[:NUM_SIZES])] * 2)
        self._alike = np.exp(-(distance**2)) + 0.2 * np.eye(NUM_SIZES)
        self._covariance = np.diag([*[0.0] * NUM_SIZES, 0.5, 0.5, 0.5, _NOISE_VARIANCE])
        self._covariance[:NUM_SIZES, :NUM_SIZES] = uncertainty**2 * self._alike
        # Both parts of attention grow with the same heads, and a prefill shows only one of them.
        self._covariance[PER_STEP, PER_TOKEN] = self._covariance[PER_TOKEN, PER_STEP] = 0.3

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
        return cls([*np.log([*base, *attention, arithmetic]), 0.0], uncertainty=0.3)

    def seconds(
        self, length: int, max_size: int = NUM_SIZES, num_decoding: int = 1, num_prefill: int = 0
    ) -> Doubles:
        """Return the time of 1 to `max_size` tokens, after `length` others.

        That is one sequence's part of a step in which `num_decoding` sequences send as many tokens
        each, beside `num_prefill` tokens of a prompt, which would have paid for the step anyway.
        More tokens are never priced below fewer.
        """
        values, sizes = np.exp(self.logs), _SIZES[:max_size]

        def base(batch: Any) -> Any:
            return values[np.minimum(batch, NUM_SIZES) - 1] * np.maximum(batch / NUM_SIZES, 1)

        own = base(num_prefill + num_decoding * sizes) / num_decoding
        if num_decoding > 1:  # If the others draft nothing, this one pays for a jump alone.
            alone = base(num_prefill + num_decoding + sizes - 1)
            own = np.maximum(own, own[0] + alone - alone[0])
        if num_prefill:
            least = 0.5 * sizes * base(NUM_SIZES) / NUM_SIZES  # The curve may dip.
            own = np.maximum(own - base(num_prefill) / num_decoding, least)
        total = own + length * values[PER_STEP] + length * values[PER_TOKEN] * sizes
        # A stall only ever adds time, so of two sizes that disagree the cheaper is believed.
        return np.maximum(np.minimum.accumulate(total[::-1])[::-1], total[0])

    @property
    def is_plausible(self) -> bool:
        """False if some batch seems far cheaper than one token, which only a stall explains."""
        return bool(self.logs[1:NUM_SIZES].min() > self.logs[0] + math.log(_LEAST_PLAUSIBLE))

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

    def observe(self, size: int, length: int, seconds: float) -> None:
        """Note a real step. They are taken in several at a time, which is far cheaper."""
        if size <= NUM_SIZES and seconds > 0:
            self._waiting.append((size, length, seconds))
            self._num_waiting_tokens += size
        is_asked_for = self.wants_plain_step if size == 1 else self.wants_larger_step
        is_large = size >= LARGER_STEP or (size > 1 and self.wants_larger_step)
        self._until_larger = _STEPS_BETWEEN_LARGER if is_large else self._until_larger - 1
        self._until_plain = _STEPS_BETWEEN_PLAIN if size == 1 else self._until_plain - 1
        if is_asked_for or self._num_waiting_tokens >= _BATCH_TOKENS:
            self.catch_up()

    def prefill_seconds(self, start: int, end: int) -> float:
        each, attention = np.exp(self.logs[[PREFILL, PER_TOKEN]])
        return float((end - start) * (each + attention * (start + end) / 2))

    def observe_prefill(self, size: int, length: int, seconds: float) -> None:
        """Note a prefill chunk after `length` tokens. A small one says little of arithmetic."""
        if size >= NUM_SIZES and seconds > 0:
            self._correct(PREFILL, size, size, length + size // 2, seconds)
            self.version += 1

    def catch_up(self) -> None:
        for size, same_size in itertools.groupby(self._waiting, lambda step: step[0]):
            _, lengths, times = zip(*same_size, strict=True)
            length, seconds = lengths[len(lengths) // 2], sorted(times)[len(times) // 2]
            surprise, bound = self._correct(size - 1, 1, size, length, seconds)
            if size > 1 and surprise < min(-bound, _FAR_CHEAPER):
                self._lower_to(size, seconds / self.slowdown)
            else:
                self._note_surprise(size, surprise, bound)
        self._waiting, self._num_waiting_tokens = [], 0
        self.version += 1

    def _correct(
        self, base: int, num_bases: int, size: int, length: int, seconds: float
    ) -> tuple[float, float]:
        """Update the filter with a timing. Return its surprise, and the most that was believed."""
        logs, covariance = self.logs, self._covariance
        logs[NOISE] *= _NOISE_MEMORY
        covariance[NOISE] *= _NOISE_MEMORY
        covariance[:, NOISE] *= _NOISE_MEMORY
        covariance[NOISE, NOISE] += (1 - _NOISE_MEMORY**2) * _NOISE_VARIANCE
        covariance[base, base] += _DRIFT_VARIANCE

        involved = [base, PER_STEP, PER_TOKEN, NOISE]
        terms = np.exp(logs[involved]) * (num_bases, length, length * size, 0)
        expected = terms.sum()
        slopes = terms / expected
        slopes[-1] = 1
        spread = covariance[:, involved] @ slopes
        variance = spread[involved] @ slopes + _TIMING_VARIANCE
        bound = _MAX_SURPRISE * math.sqrt(variance)
        surprise = math.log(seconds / expected) - logs[NOISE]
        logs += spread * (min(max(surprise, -bound), bound) / variance)
        covariance -= spread[:, None] * (spread / variance)
        return surprise, bound

    def _lower_to(self, size: int, seconds: float) -> None:
        """No stall explains a step that was far cheaper, so no size stays above the line to it."""
        plain = min(math.exp(self.logs[0]), seconds)
        slope = max((seconds - plain) / (size - 1), _LEAST_SLOPE * plain)
        bases = self.logs[:NUM_SIZES]
        np.minimum(bases, np.log(plain + slope * np.arange(NUM_SIZES)), out=bases)
        self._covariance[:NUM_SIZES, :NUM_SIZES] += _RENEWED_UNCERTAINTY**2 * self._alike
        self._until_plain = min(self._until_plain, 2)

    def _note_surprise(self, size: int, surprise: float, bound: float) -> None:
        """One shock may be a stall. A second of its kind is taken for a wrong curve."""
        shock = int(math.copysign(1, surprise)) if abs(surprise) > bound else 0
        kind = size == 1
        if shock and shock == self._last_shocks[kind]:
            self._covariance[:NUM_SIZES, :NUM_SIZES] += _RENEWED_UNCERTAINTY**2 * self._alike
            self._until_plain, self._last_shocks[kind] = min(self._until_plain, 2), 0
            return
        self._last_shocks[kind] = shock
        if shock and size == 1:
            self._until_plain = 1


class UnmeasuredCurve(CostCurve):
    """A guess that knows no time yet. An answer's first plain steps set its level."""

    def __init__(self, logs: Sequence[float], *, uncertainty: float) -> None:
        super().__init__(logs, uncertainty=uncertainty)
        self.num_drafted_steps = 0
        self._first_ratios: list[float] = []  # Of real times to guessed ones.

    @property
    def wants_plain_step(self) -> bool:
        return not self._has_level or super().wants_plain_step

    def observe(self, size: int, length: int, seconds: float) -> None:
        if self._has_level:
            self.num_drafted_steps += size > 1
            super().observe(size, length, seconds)
        elif seconds > 0:
            self._first_ratios.append(seconds / self.seconds(length, min(size, NUM_SIZES))[-1])
            if self._has_level:
                self.logs[:NOISE] += math.log(min(self._first_ratios))
                self.version += 1

    def observe_prefill(self, size: int, length: int, seconds: float) -> None:
        if self._has_level:
            super().observe_prefill(size, length, seconds)

    @property
    def _has_level(self) -> bool:
        return len(self._first_ratios) == _NUM_FIRST_STEPS
