"""The window of a request's text that a draft model sees, and how much of it is prefilled."""

from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from cache_formats.tables import NO_TOKENS, Tokens
from lookup_cli.drafting.growing import with_room
from lookup_cli.drafting.interfaces import Limits, States, common_prefix
from lookup_cli.drafting.knowledge import Asking, DraftModel, ExploringLogits


class _Window(NamedTuple):
    """What is prefilled of a long text: its opening, where the task often is, and its end."""

    opening: int
    end: int
    most: int  # Past this length, attention costs more than the text is worth, and it starts again.

    @property
    def size(self) -> int:
        return self.opening + self.end


# A head's states carry what came before them, and its prefill is cheap.
_MODELS_WINDOW, _HEADS_WINDOW = _Window(48, 208, 2048), _Window(0, 1024, 8192)


class ModelView:
    def __init__(self, model: DraftModel, *, reads_all: bool) -> None:
        self._model, self._reads_all = model, reads_all
        self._window = _HEADS_WINDOW if model.reads_states else _MODELS_WINDOW
        self._tokens: Tokens = NO_TOKENS
        # The model sees the tokens before `_gap`, and those from `_start` to `_end`.
        self._gap = self._start = self._prefilled = self._end = 0

    @property
    def length(self) -> int:
        return self._gap + self._end - self._start

    @property
    def num_to_prefill(self) -> int:
        most = self._model.context_size if self._reads_all else self._window.size
        return min(self._end - self._prefilled, most)

    @property
    def sees_all(self) -> bool:
        """Whether the model would know the whole text, as a head always does from its states."""
        fits = self._end - self._prefilled <= self._window.size
        return self._reads_all or self._model.reads_states or (fits and not self._start)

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
        self, num_nodes: int, limits: Limits, depth: int = 0
    ) -> AbstractContextManager[ExploringLogits | None]:
        """Prefill the draft model, and return it ready to evaluate up to `num_nodes` nodes.

        While a long text is still being prefilled, there is nothing to evaluate with. If the text
        and the nodes overflow the context, the window shrinks to the latest half of that context.
        """
        size, num_unread = self._model.context_size, self._end - self._prefilled
        window = self._window
        if not self._reads_all and (num_unread > window.size or self.length > window.most):
            self._gap, self._start = window.opening, self._end - window.end
        if self.length + min(num_nodes, size // 4) >= size:
            self._gap, self._start = 0, self._end - size // 2
        self._prefilled = self._end
        seen = np.concatenate([self._tokens[: self._gap], self._tokens[self._start : self._end]])
        asking = Asking(limits.states[self._start :], limits.sequence, self._start, depth)
        return self._model.after(seen, asking)
