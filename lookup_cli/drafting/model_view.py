"""The window of a request's text that a draft model sees, and how much of it is prefilled."""

from contextlib import AbstractContextManager

import numpy as np

from cache_formats.tables import NO_TOKENS, Tokens
from lookup_cli.drafting.growing import with_room
from lookup_cli.drafting.interfaces import Limits, States, common_prefix
from lookup_cli.drafting.knowledge import DraftModel, ExploringLogits

# Of a long text, a draft model prefills only the opening, where the task often is, and the end.
_OPENING, _END = 48, 208
_MAX_LENGTH = 2048  # Past this, its attention costs more than the text is worth.


class ModelView:
    def __init__(self, model: DraftModel, *, reads_all: bool) -> None:
        self._model, self._reads_all = model, reads_all or model.reads_states
        self._tokens: Tokens = NO_TOKENS
        # The model sees the tokens before `_gap`, and those from `_start` to `_end`.
        self._gap = self._start = self._prefilled = self._end = 0

    @property
    def length(self) -> int:
        return self._gap + self._end - self._start

    @property
    def num_to_prefill(self) -> int:
        most = self._model.context_size if self._reads_all else _OPENING + _END
        return min(self._end - self._prefilled, most)

    @property
    def sees_all(self) -> bool:
        """Whether the model would see the whole text, and not only a window."""
        return self._reads_all or (
            not self._start and self._end - self._prefilled <= _OPENING + _END
        )

    def sync(self, tokens: Tokens, own_prompt: Tokens | None) -> None:
        """Start a request, keeping any prefix that is prefilled already, as in a chat."""
        self._prefilled = common_prefix(self._tokens[: self._prefilled], tokens[:-1])
        if self._prefilled <= self._start:
            self._gap = self._start = self._prefilled = 0
        self._end = 0
        self.extend(tokens)

    def extend(self, tokens: Tokens) -> None:
        start, self._end = self._end, self._end + len(tokens)
        self._tokens = with_room(self._tokens, self._end)
        # The draft model's vocabulary may lack the main model's padding tokens.
        self._tokens[start : self._end] = np.where(tokens < self._model.vocabulary_size, tokens, 0)

    def replace_from(self, place: int, tokens: Tokens) -> None:
        self._end = place
        self.extend(tokens)

    def can_explore(self, states: States) -> bool:
        return not self._model.reads_states or len(states) >= self._end - 1 > 0

    def explore(
        self, num_nodes: int, limits: Limits
    ) -> AbstractContextManager[ExploringLogits | None]:
        """Prefill the draft model, and return it ready to evaluate up to `num_nodes` nodes.

        While a long text is still being prefilled, there is nothing to evaluate with. If the text
        and the nodes overflow the context, the window shrinks to the latest half of that context.
        """
        size, num_unread = self._model.context_size, self._end - self._prefilled
        if not self._reads_all and (num_unread > _OPENING + _END or self.length > _MAX_LENGTH):
            self._gap, self._start = _OPENING, self._end - _END
        if self.length + min(num_nodes, size // 4) >= size:
            self._gap, self._start = 0, self._end - size // 2
        self._prefilled = self._end
        seen = np.concatenate([self._tokens[: self._gap], self._tokens[self._start : self._end]])
        return self._model.after(seen, limits.states[self._start :])
