"""Letting a model reason, within a budget, before the answer's own constraint starts."""

import codecs
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lookup_cli.chat.parsing.syntaxes import Thinking
from lookup_cli.llama.sampling import Constraint, Logits
from lookup_cli.llama.tokenizer import Tokenizer

_MAX_GAP = 4  # Bytes of white space before the reasoning, and after it.


class _Phase(Enum):
    OPENING = auto()  # `text` may yet become the mark that starts the reasoning.
    REASONING = auto()  # `text` is its last bytes.
    CLOSING = auto()  # The budget is spent, and `text` must come.
    GAP = auto()  # `text` is the white space so far.
    LEAD = auto()  # `text` must come before the content.
    CONTENT = auto()


class _State(NamedTuple):
    phase: _Phase
    text: bytes = b""
    num_reasoned: int = 0


_CONTENT = _State(_Phase.CONTENT)


class AfterReasoning:
    """A token can straddle a mark, so its rest is passed on as tokens of its own."""

    def __init__(
        self,
        inner: Constraint | None,
        tokenizer: Tokenizer,
        thinking: Thinking,
        *,
        is_open: bool,
        budget: int,
        message: str = "",
    ) -> None:
        """`message` ends reasoning that has spent its budget."""
        self._message = message.encode(errors="replace")
        self._inner, self._tokenizer, self._budget = inner, tokenizer, budget
        self._start, self._end, self._lead = (mark.encode() for mark in thinking[:3])
        self._spacing = [space.encode() for space in thinking.spacing]
        self._state = (
            self._within_budget(self._spacing[0], 0) if is_open else _State(_Phase.OPENING)
        )
        self.where = inner.where if inner else "--reasoning-budget"

    def num_allowed(self, tokens: Sequence[int]) -> int:
        _, passed, ends = self._follow(tokens)
        num_fitting = self._inner.num_allowed(passed) if self._inner and passed else len(passed)
        return sum(end <= num_fitting for end in ends)

    def forced(self, tokens: Sequence[int]) -> list[int]:
        state, passed, _ = self._follow(tokens)
        if state.phase in (_Phase.CLOSING, _Phase.LEAD):
            return self._tokenizer.encode_inside(state.text).tolist()
        return self._inner.forced(passed) if self._inner and state is _CONTENT else []

    def accept(self, token: int) -> None:
        self._state, passed, _ = self._follow([token])
        self._pass_on(passed)

    def allowed(self, logits: Logits) -> NDArray[np.bool_]:
        phase, text, _ = self._state
        if phase is _Phase.REASONING:
            mask = np.array([self._end not in (text + p)[:-1] for p in self._tokenizer.pieces])
            mask[self._tokenizer.end_tokens] = False
            return mask
        if phase in (_Phase.OPENING, _Phase.GAP):
            # The sampled token fits neither the reasoning's tag nor the answer, so enforce one.
            begun = text.lstrip()
            after, passed = self._content_from(begun) or (None, [])
            if after is None or (self._inner and self._inner.num_allowed(passed) < len(passed)):
                return self._only(self._start[len(begun) :], len(logits))
            self._state = after
            self._pass_on(passed)
        if self._state.phase is not _Phase.CONTENT:
            return self._only(self._state.text, len(logits))
        return self._inner.allowed(logits) if self._inner else np.ones(len(logits), bool)

    def _only(self, text: bytes, size: int) -> NDArray[np.bool_]:
        mask: NDArray[np.bool_] = np.arange(size) == self._tokenizer.encode_inside(text)[0]
        return mask

    def _pass_on(self, tokens: list[int]) -> None:
        if self._inner:
            for token in tokens:
                self._inner.accept(token)

    def _follow(self, tokens: Sequence[int]) -> tuple[_State, list[int], list[int]]:
        """Return the last state, the inner constraint's tokens, and their count after each."""
        state, passed, ends = self._state, [], []
        for token in tokens:
            if (step := self._step(state, token)) is None:
                break
            state = step[0]
            passed += step[1]
            ends.append(len(passed))
        return state, passed, ends

    def _step(self, state: _State, token: int) -> tuple[_State, list[int]] | None:
        phase, text, num_reasoned = state
        if phase is _Phase.CONTENT:
            return state, [token]
        if self._tokenizer.ends_generation(token):
            is_between = phase in (_Phase.OPENING, _Phase.GAP) and not (text.strip() or self._lead)
            is_free = not self._inner and phase is not _Phase.CLOSING
            return (_CONTENT, [token]) if is_between or is_free else None
        piece = self._tokenizer.piece(token)
        if phase is _Phase.CLOSING:
            # Only the usual tokens will do, or the next turn's prompt would not match the cache.
            rest = text.removeprefix(piece)
            is_usual = rest != text and token == self._tokenizer.encode_inside(text)[0]
            return (_State(phase if rest else _Phase.GAP, rest), []) if is_usual else None
        if phase is _Phase.LEAD:
            return self._content_from(self._lead.removesuffix(text) + piece)
        text += piece
        if phase is _Phase.OPENING and text.lstrip().startswith(self._start):
            phase, text, num_reasoned = _Phase.REASONING, text.lstrip()[len(self._start) :], -1
        if phase is _Phase.REASONING:
            _, end, rest = text.partition(self._end)
            if not end:
                return self._within_budget(text[-len(self._end) :], num_reasoned + 1), []
            phase, text = _Phase.GAP, rest
        begun = text.lstrip()
        may_go_on = self._start.startswith(begun) if phase is _Phase.OPENING else not begun
        if may_go_on and len(text) - len(begun) <= _MAX_GAP:
            return _State(phase, text), []
        if text == piece == begun and not self._lead:
            return _CONTENT, [token]
        # A space is part of some calls' first mark.
        return self._content_from(text.lstrip(b"\r\n")) if begun or not self._inner else None

    def _within_budget(self, tail: bytes, num_reasoned: int) -> _State:
        is_mid_character = codecs.utf_8_decode(tail, "ignore", False)[1] < len(tail)
        if is_mid_character or not 0 <= self._budget <= num_reasoned:
            return _State(_Phase.REASONING, tail, num_reasoned)
        # Models derail after a bare mark, so it comes with the white space that they have learned.
        after_start, before_end, after_end = self._spacing
        if not num_reasoned:
            closing = (
                (after_start + self._message + before_end).removeprefix(tail)
                + self._end
                + after_end
            )
            return _State(_Phase.CLOSING, closing)
        if self._message:
            return _State(_Phase.CLOSING, self._message + before_end + self._end + after_end)
        ways = before_end + self._end, self._end
        begun = (
            (size, way) for way in ways for size in range(1, len(way)) if tail.endswith(way[:size])
        )
        size, way = max(begun, default=(0, ways[0]))
        return _State(_Phase.CLOSING, way[size:] + after_end)

    def _content_from(self, text: bytes) -> tuple[_State, list[int]] | None:
        if text.startswith(self._lead):
            return _CONTENT, self._tokenizer.encode_inside(text[len(self._lead) :]).tolist()
        if self._lead.startswith(text):
            return _State(_Phase.LEAD, self._lead[len(text) :]), []
        return None
