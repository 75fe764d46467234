"""What a draft model sees of a request's text: a window of it, perhaps in tokens of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cache_formats.tables import NO_TOKENS, Tokens
from lookup_cli.base.drafts import HeadInputs, Limits, States, common_prefix, with_room
from lookup_cli.spec.models.byte_tree import ByteTree, JoinRates
from lookup_cli.spec.models.splitter import Translation

if TYPE_CHECKING:
    from lookup_cli.spec.models.runner import DraftPass, DraftRunner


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
    def __init__(self, model: DraftRunner, *, reads_all: bool) -> None:
        self._model, self._reads_all = model, reads_all
        self._window = _HEADS_WINDOW if model.tap else _MODELS_WINDOW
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
        return self._reads_all or bool(self._model.tap) or (fits and not self._start)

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
        return not self._model.tap or len(states) >= self._end - 1 > 0

    def explore(
        self, num_nodes: int, limits: Limits, depth: int = 0
    ) -> AbstractContextManager[DraftPass | None]:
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
        inputs = HeadInputs(limits.states[self._start :], limits.sequence, self._start, depth)
        return self._model.after(seen, inputs)


_OPEN_TOKENS = 4  # At least so many of the last tokens are split again when text is added.
_OWN_NODES = 3  # The most of the draft model's nodes that one of the main model's takes on average.


def view_of(model: DraftRunner, *, reads_all: bool) -> ModelView | ByteView:
    """A draft model with another tokenizer never reads all of a long prompt."""
    if model.translation:
        return ByteView(model, model.translation)
    return ModelView(model, reads_all=reads_all)


class ByteView:
    """It takes the main model's tokens, as a ModelView does, and gives guesses in them too."""

    def __init__(self, model: DraftRunner, translation: Translation) -> None:
        self._view, self._translation = ModelView(model, reads_all=False), translation
        self._rates = JoinRates()
        self._num_settled = 0  # The draft model's tokens that no later text can change.
        self._open = b""  # The text after those.
        self._last_piece = b""  # Of the main model's last token.
        self._held: tuple[int, ...] | None = None

    @property
    def length(self) -> int:
        return self._view.length

    @property
    def num_to_prefill(self) -> int:
        self._split()
        return self._view.num_to_prefill

    @property
    def sees_all(self) -> bool:
        return self._view.sees_all

    def sync(self, tokens: Tokens, own_prompt: Tokens | None) -> None:
        """`own_prompt` is the prompt in the draft model's own tokens, and its own template."""
        assert own_prompt is not None, "the session makes it"
        (main, own), prompt = self._translation, own_prompt.tolist()
        size = len(prompt)
        while size > max(1, len(prompt) - _OPEN_TOKENS) and prompt[size - 1] not in own.special:
            size -= 1
        self._view.sync(np.array(prompt or [0], np.int32), None)
        self._num_settled, self._open, self._held = size or 1, own.join(prompt[size:]), None
        self._last_piece = main.join(tokens[-1:].tolist())

    def extend(self, tokens: Tokens) -> None:
        main = self._translation.main
        self._open, self._held = self._open + main.join(tokens.tolist()), None
        self._last_piece = main.pieces[tokens[-1]]

    def can_explore(self, states: States) -> bool:
        return True

    @contextlib.contextmanager
    def explore(self, num_nodes: int, limits: Limits, depth: int = 0) -> Iterator[ByteTree | None]:
        held, size = self._split(), _OWN_NODES * num_nodes + 1
        with self._view.explore(size, limits) as own:
            yield (
                ByteTree(own, self._translation, self._rates, held, self._last_piece, size)
                if own
                else None
            )

    def _split(self) -> tuple[int, ...]:
        """Show the view all but the text's last token, and return that one.

        The text may end within what is one token to the draft model, which only the logits before
        that last token can tell.
        """
        if self._held is None:
            own = self._translation.own
            tokens = own.split_unfinished(self._open)
            self._view.replace_from(self._num_settled, np.array(tokens[:-1], np.int32))
            self._held, count = tokens[-1:], len(tokens) - _OPEN_TOKENS
            # A cut within a character would leave the tokenizer with broken text.
            while count > 0 and own.pieces[tokens[count]][0] & 0xC0 == 0x80:
                count -= 1
            if count > 0:
                self._num_settled, self._open = self._num_settled + count, own.join(tokens[count:])
        return self._held
