"""Backoff: skipping the drafter on steps where it would cost more time than it saves.

After a model's step the processor's caches are cold, and scoring a position takes a few tenths of a
millisecond. That is several per cent of a small model's step. Where only a near-certain draft can
pay off, `auto` therefore runs a cheap check first, and later learns from the skipped tokens in one
batch.

There, even drafts that pay off on average can slow down a short answer. So `auto` risks only the
time that it has already saved, unless a draft is likely to break even.
"""

import numpy as np

from cache_formats.packed import Packed, may_be_sure
from cache_formats.support.jit import kernel
from lookup_cli.base.drafts import Limits
from lookup_cli.spec.auto.layout import (
    CONTEXT_LOG,
    CURSOR_IDLE,
    CURSOR_RUN,
    CURSOR_SIZE,
    HITS,
    Integers,
)
from lookup_cli.spec.auto.logs import Log, bucket_of

MAX_BACKOFF = 16
SLOW_STEP_SECONDS = 0.05
# The tokens that a step should gain from a chain of 1 to 8 guesses, each right half the time.
_EVEN_ODDS_GAIN = 2 - 0.5 ** np.arange(1, 9)
_MAX_VISITS = 8
_LONG_COPY, _SHORT_PAUSE = 8, 4


def is_steep(limits: Limits) -> bool:
    """Whether the cost curve was measured, and is too steep for 50% guesses to pay off."""
    cost = limits.cost[1 : len(_EVEN_ODDS_GAIN) + 1]
    return limits.plain_seconds > 0 and bool(np.all(_EVEN_ODDS_GAIN[: len(cost)] < cost))


@kernel
def should_resume(
    logs: tuple[Log, ...],
    stored: tuple[Packed, Packed],
    trail: Integers,
    num_unlearned: int,
    min_match: int,
) -> bool:
    """Whether a near-certain draft may follow, which ends the backoff.

    That is so if a long copy has only just broken off, if the last `min_match` tokens occurred
    before, or if a stored cache may have a dominant follower for the last two tokens.
    """
    for own in range(0, HITS, CURSOR_SIZE):
        pause = trail[own + CURSOR_IDLE] + num_unlearned
        if trail[own + CURSOR_RUN] >= _LONG_COPY and pause <= _SHORT_PAUSE:
            return True
    context, end = logs[CONTEXT_LOG].tokens, logs[CONTEXT_LOG].size[0] + num_unlearned
    for log in logs:
        at = log.latest[1, bucket_of(context, end, 2)]
        for _ in range(_MAX_VISITS):
            length = 0
            while (
                at
                and length < min_match
                and log.tokens[at - 1 - length] == context[end - 1 - length]
            ):
                length += 1
            if length == min_match:
                return True
            at = log.earlier[at, 1]
    is_sure = False
    for words, layout in stored:
        is_sure |= may_be_sure(words, layout, context[end - 2], context[end - 1])
    return is_sure


_MAX_BALANCE, _MAX_LOSS = 20.0, 3.0  # In plain steps.
_BREAK_EVEN, _BREAK_EVEN_PER_LOSS = 0.5, 0.05
_MATCH_WHEN_AHEAD, _MATCH_WHEN_BEHIND = 3, 4


class RiskBudget:
    def __init__(self) -> None:
        self.balance = 0.0

    def record(self, num_tokens: int, cost: float) -> None:
        """Add a drafted step's tokens to the balance, less its cost in plain steps."""
        self.balance = min(max(self.balance + num_tokens - cost, -_MAX_LOSS), _MAX_BALANCE)

    @property
    def min_break_even(self) -> float:
        """How likely a draft must be to break even, if it can lose more than the balance."""
        return _BREAK_EVEN + _BREAK_EVEN_PER_LOSS * max(0.0, -self.balance)

    @property
    def min_match(self) -> int:
        """How many of the last tokens must have occurred before to end a backoff."""
        return _MATCH_WHEN_AHEAD if self.balance > 0 else _MATCH_WHEN_BEHIND
