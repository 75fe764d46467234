"""What `auto` may risk where one miss costs several steps.

There even good bets can lose a short answer. So it stakes only the time that it has won, unless
a draft is likely to break even.
"""

_MAX_WINNINGS, _MAX_LOSS = 20.0, 3.0  # In plain steps.
_SAFETY, _SAFETY_PER_LOSS = 0.5, 0.05
_MATCH_WHEN_AHEAD, _MATCH_WHEN_BEHIND = 3, 4


class Stakes:
    def __init__(self) -> None:
        self.winnings = 0.0

    def settle(self, num_tokens: int, cost: float) -> None:
        """Note a step with a draft: the tokens that it gave, and its cost in plain steps."""
        self.winnings = min(max(self.winnings + num_tokens - cost, -_MAX_LOSS), _MAX_WINNINGS)

    @property
    def min_safety(self) -> float:
        """How likely a draft must be to break even, if it can lose more than the winnings."""
        return _SAFETY + _SAFETY_PER_LOSS * max(0.0, -self.winnings)

    @property
    def min_match(self) -> int:
        """How many tokens must recur to end a nap."""
        return _MATCH_WHEN_AHEAD if self.winnings > 0 else _MATCH_WHEN_BEHIND
