"""The time that `auto` may risk on hardware where one rejected draft costs several steps.

There, even drafts that pay off on average can slow down a short answer. So `auto` risks only the
time that it has already saved, unless a draft is likely to break even.
"""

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
