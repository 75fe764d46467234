"""A slot, who reads a text into it, and how much of another reader's text it may reuse.

Counts and times show how much of a prompt was reused. A reader that could reuse any prefix could
so guess another's text token by token. Readers that are *apart* therefore reuse only whole blocks,
whole turns, and whole earlier prompts and answers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from cache_formats.tables import NO_TOKENS, Tokens
from lookup_cli.base.drafts import common_prefix, with_room
from lookup_cli.kv.entries import Entry
from lookup_cli.llama.head_context import Tap
from lookup_cli.llama.logits import Floats

BLOCK = 64  # Tokens.
# What else a slot's content depends on: the head whose hidden states it keeps, or in a head's own
# cache, the text's first token. A request with None may reuse any slot.
Variant = Tap | int | None


@dataclass(eq=False)
class Reader:
    scope: str | None = None  # Only readers of one scope share prefixes.
    shares: bool = True
    is_apart: bool = False
    end_tokens: Sequence[int] = ()
    is_chat: bool = False  # Whether a template has ended its prompt, and not a client's own text.
    # Its prompt, and once that has been answered, the prompt with the answer.
    whole_texts: list[Tokens] = field(default_factory=list)
    is_paused: bool = False  # Whether it was preempted, and will go on.
    parked: dict[bytes, Entry] = field(default_factory=dict)  # What its pause has cost it in cells.

    @property
    def shows_its_end(self) -> bool:
        """Whether others may reuse its text to the end. Where a pause cuts it is theirs to time."""
        return not self.is_paused and (not self.is_apart or len(self.whole_texts) > 1)

    def end(self, whole_text: Tokens | None) -> None:
        """There is no whole text after an abort or a failure."""
        self.is_paused, self.parked = False, {}
        if whole_text is not None:
            has_end_token = len(whole_text) and whole_text[-1] in self.end_tokens
            self.whole_texts.append(whole_text[:-1] if has_end_token else whole_text)

    def shares_with(self, other: "Reader") -> bool:
        return other is self or (self.shares and other.shares and self.scope == other.scope)

    def reusable(self, other: "Reader", others_tokens: Tokens, tokens: Tokens) -> int:
        """Return how many of `tokens` it may take from the other reader. It must run the last."""
        length = common_prefix(others_tokens, tokens)
        if self.is_apart and other is not self:
            held = (len(it) for it in other.whole_texts if np.array_equal(it, tokens[: len(it)]))
            length = min(length, max([self._whole_pieces(tokens[:length]), *held]))
        return min(length, len(tokens) - 1)

    def may_take_over(self, other: "Reader", tokens: Tokens, length: int) -> bool:
        """The other could tell that its slot is gone, and so that this text goes on from its own.

        A raw prompt can end in the middle of a guess, so its slot is only copied.
        """
        if other is self or not (self.is_apart or other.is_paused):
            return True
        is_public = length in (self._whole_pieces(tokens[:length]), len(tokens) - 1)
        return not other.is_paused and (other.is_chat or is_public)

    def _whole_pieces(self, tokens: Tokens) -> int:
        """Return the length of the whole blocks and turns among these tokens."""
        start = len(tokens) // BLOCK * BLOCK
        rest = tokens[start:].tolist()
        return start + max((n for n, it in enumerate(rest, 1) if it in self.end_tokens), default=0)


@dataclass(eq=False)
class Slot:
    """One of llama.cpp's sequence ids, and the tokens that the cache holds for it."""

    id: int
    length: int = 0
    unfed: list[int] = field(default_factory=list)  # What was to follow when it was released.
    # Slots can share the cells of a prefix. Each segment is a lease, and the position from which
    # that lease wrote the cells.
    segments: list[tuple[int, int]] = field(default_factory=list)
    variant: Variant = None
    reader: Reader = field(default_factory=Reader)  # Who leased it last.
    states: list[Floats] = field(default_factory=list)  # For a head, after each token.
    _tokens: Tokens = field(default_factory=NO_TOKENS.copy)

    @property
    def tokens(self) -> Tokens:
        return self._tokens[: self.length]

    def segments_before(self, length: int) -> list[tuple[int, int]]:
        return [segment for segment in self.segments if segment[1] < length]

    def extend(self, tokens: Sequence[int] | Tokens) -> None:
        start, self.length = self.length, self.length + len(tokens)
        self._tokens = with_room(self._tokens, self.length)
        self._tokens[start : self.length] = tokens
