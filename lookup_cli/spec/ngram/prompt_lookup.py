"""`prompt-lookup`: vLLM's `ngram` method."""

from cache_formats.support.jit import kernel
from cache_formats.tables import NO_TOKENS, Tokens
from lookup_cli.base.drafts import Draft, Limits, StepLogits, with_room
from lookup_cli.spec.settings import Speculation
from lookup_cli.spec.sources import DraftSources

DEFAULT_MATCH = 5


class PromptLookupDrafter:
    """Copies what followed the longest earlier match of the last tokens, the earliest on a tie."""

    def __init__(self, speculation: Speculation, sources: DraftSources) -> None:
        low, high = speculation.prompt_lookup_min, speculation.prompt_lookup_max
        self._shortest, self._longest = low or high or DEFAULT_MATCH, high or low or DEFAULT_MATCH
        self._max_length = speculation.max_length
        self._draft = Draft(self._max_length)
        self._tokens: Tokens = NO_TOKENS
        self._length = 0

    def sync(self, tokens: Tokens) -> None:
        self._length = 0
        self.commit(tokens, None)

    def propose(self, limits: Limits) -> Draft:
        context, draft = self._tokens[: self._length], self._draft
        start = _after_best_match(context, self._shortest, self._longest)
        draft.size = min(self._max_length, limits.max_nodes, limits.max_depth, len(context) - start)
        draft.tokens[: draft.size] = context[start : start + draft.size]
        return draft

    def commit(self, tokens: Tokens, logits: StepLogits | None) -> None:
        start, self._length = self._length, self._length + len(tokens)
        self._tokens = with_room(self._tokens, self._length)
        self._tokens[start : self._length] = tokens


@kernel
def _after_best_match(tokens: Tokens, shortest: int, longest: int) -> int:
    """Return where the copy starts, or the end of `tokens` if nothing matches."""
    best, best_length = len(tokens), shortest - 1
    for end in range(shortest, len(tokens)):
        length = 0
        while (
            length < min(longest, end)
            and tokens[end - 1 - length] == tokens[len(tokens) - 1 - length]
        ):
            length += 1
        if length == longest:
            return end
        if length > best_length:
            best, best_length = end, length
    return best
