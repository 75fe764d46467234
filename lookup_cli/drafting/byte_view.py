"""A request's text as a draft model with another tokenizer sees it."""

import contextlib
from collections.abc import Iterator

import numpy as np

from cache_formats.tables import Tokens
from lookup_cli.drafting.byte_tree import ByteTree, JoinRates
from lookup_cli.drafting.interfaces import Limits, States
from lookup_cli.drafting.knowledge import DraftModel, Exploring, Translation
from lookup_cli.drafting.model_view import ModelView

_OPEN_TOKENS = 4  # At least so many of the last tokens are split again when text is added.
_OWN_NODES = 3  # The most of the draft model's nodes that one of the main model's takes on average.


def view_of(model: DraftModel, *, reads_all: bool) -> "ModelView | ByteView":
    """A draft model with another tokenizer never reads all of a long prompt."""
    if model.translation:
        return ByteView(model, model.translation)
    return ModelView(model, reads_all=reads_all)


class ByteView:
    """It takes the main model's tokens, as a ModelView does, and gives guesses in them too."""

    def __init__(self, model: DraftModel, translation: Translation) -> None:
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
    def explore(self, num_nodes: int, limits: Limits, depth: int = 0) -> Iterator[Exploring | None]:
        held, size = self._split(), _OWN_NODES * num_nodes + 1
        with self._view.explore(size, limits) as own:
            yield own and ByteTree(
                own, self._translation, self._rates, held, self._last_piece, size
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
