"""The window of a request's text that a draft model sees, and how much of it is prefilled."""

from contextlib import AbstractContextManager

import numpy as np

from cache_formats.tables import NO_TOKENS, Tokens
from lookup_cli.drafting.growing import with_room
from lookup_cli.drafting.interfaces import States, common_prefix
from lookup_cli.drafting.knowledge import DraftModel, Exploring


class ModelView:
    def __init__(self, model: DraftModel) -> None:
        self._model = model
        self._tokens: Tokens = NO_TOKENS
        self._start = self._prefilled = self._end = 0

    @property
    def length(self) -> int:
        return self._end - self._start

    @property
    def num_to_prefill(self) -> int:
        return min(self._end - self._prefilled, self._model.context_size)

    def sync(self, tokens: Tokens) -> None:
        """Start a request, keeping any prefix that is prefilled already, as in a chat."""
        self._prefilled = common_prefix(self._tokens[: self._prefilled], tokens[:-1])
        if self._prefilled <= self._start:
            self._start = self._prefilled = 0
        self._end = 0
        self.extend(tokens)

    def extend(self, tokens: Tokens) -> None:
        start, self._end = self._end, self._end + len(tokens)
        self._tokens = with_room(self._tokens, self._end)
        # The draft model's vocabulary may lack the main model's padding tokens.
        self._tokens[start : self._end] = np.where(tokens < self._model.vocabulary_size, tokens, 0)

    def can_explore(self, states: States) -> bool:
        return not self._model.reads_states or len(states) >= self._end - 1 > 0

    def explore(self, num_nodes: int, states: States) -> AbstractContextManager[Exploring | None]:
        """Prefill the draft model, and return it ready to evaluate up to `num_nodes` nodes.

        While a long text is still being prefilled, there is nothing to evaluate with. If the text
        and the nodes overflow the context, the window shrinks to the latest half of that context.
        """
        size = self._model.context_size
        if self.length + min(num_nodes, size // 4) >= size:
            self._start = self._end - size // 2
        self._prefilled = self._end
        return self._model.after(self._tokens[self._start : self._end], states[self._start :])
