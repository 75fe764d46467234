"""What `auto` may risk where one miss costs several steps.

There even good bets can lose a short answer. So it stakes only the time that it has won, unless
a draft is likely to break even.
"""

_MAX_BALANCE, _MAX_LOSS = 20.0, 3.0  # In plain steps.
_BREAK_EVEN, _BREAK_EVEN_PER_LOSS = 0.5, 0.05
_MATCH_WHEN_AHEAD, _MATCH_WHEN_BEHIND = 3, 4


class RiskBudget:
    def __init__(self) -> None:
        self.balance = 0.0

    def record(self, num_tokens: int, cost: float) -> None:
        """Note a step with a draft: the tokens that it gave, and its cost in plain steps."""
        self.balance = min(max(self.balance + num_tokens - cost, -_MAX_LOSS), _MAX_BALANCE)

    @property
    def min_break_even(self) -> float:
        """How likely a draft must be to break even, if it can lose more than the winnings."""
        return _BREAK_EVEN + _BREAK_EVEN_PER_LOSS * max(0.0, -self.balance)

    @property
    def min_match(self) -> int:
        """How many tokens must recur to end a nap."""
        return _MATCH_WHEN_AHEAD if self.balance > 0 else _MATCH_WHEN_BEHIND
