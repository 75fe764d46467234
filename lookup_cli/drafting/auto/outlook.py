"""What a draft model should save on the rest of an answer, judged by the answer's recent steps."""

# The past decays slowly, since an answer often opens with new words and then copies.
_MEMORY = 0.95
_PRIOR_TOKENS = 16.0  # The saving starts from so many tokens on which nothing was saved,
_PRIOR_PLAIN_STEPS = 3.0  # and the n-grams' rate from so many steps without a draft.
# An answer is assumed to go on for this many tokens, or for its length so far if that is more.
_PRIOR_REMAINING = 100
# This share of the expected saving on the remaining tokens may be spent on prefill. It is less for
# a window, since the answer to a long prompt draws on text that the draft model will not see.
_PREFILL_SHARE, _WINDOW_PREFILL_SHARE = 0.8, 0.15
# So many tokens show whether an answer copies, and then gains too little to repay a prefill.
_TELLING_TOKENS = 8
# A draft model's usual yield holds up to this rate of the n-grams alone.
_USUAL_RATE = 1.8
_VERIFIED_PER_TOKEN = 2  # About so many nodes are sent for each token that a draft model adds.


class Outlook:
    """Time is counted in plain steps, and a rate in tokens for each of those."""

    def __init__(self) -> None:
        # Decaying sums: what the n-grams' drafts promised and cost, and what asking would have
        # saved.
        self._tokens = self._cost = self._saving = 0.0
        self._prior_weight = 1.0

    def note_draft(self, tokens: float, cost: float) -> None:
        """Begin a step, with the draft of the n-grams alone."""
        self._tokens = _MEMORY * self._tokens + tokens
        self._cost = _MEMORY * self._cost + cost
        self._saving *= _MEMORY
        self._prior_weight *= _MEMORY

    def note_saving(self, saving: float) -> None:
        self._saving += saving

    def token_worth(self, rate: float, node_cost: float) -> float:
        """Return the time that one more accepted token saves, beside a draft of this `rate`.

        That is a token's average time, which is short while the answer copies. Most of it then goes
        to verifying, which the added token needs too.
        """
        prior = self._prior_weight * _PRIOR_PLAIN_STEPS
        rate = max(rate, (self._tokens + prior) / (self._cost + prior))
        verifying = _VERIFIED_PER_TOKEN * node_cost * max(0.0, rate - _USUAL_RATE)
        return max(0.0, 1 - verifying) / rate

    def prefill_budget(self, num_answered: int, num_left: int, *, sees_all: bool) -> float:
        """Return the time that the draft model's prefill may take, for the later steps' sake."""
        if num_answered < _TELLING_TOKENS:
            return 0.0
        share = _PREFILL_SHARE if sees_all else _WINDOW_PREFILL_SHARE
        each = self._saving / (self._tokens + self._prior_weight * _PRIOR_TOKENS)
        return share * each * min(num_left, max(_PRIOR_REMAINING, num_answered))
