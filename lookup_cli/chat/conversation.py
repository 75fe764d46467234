"""A chat's messages, tokenized so that each turn's prompt extends the previous turn's tokens."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cache_formats.tables import Tokens
from lookup_cli.base.drafts import common_prefix
from lookup_cli.chat.messages import Message
from lookup_cli.chat.parsing.splitting import Parts
from lookup_cli.chat.templates.template import NO_OPTIONS, ChatTemplate, Options
from lookup_cli.chat.tools import Tool

_ANSWER_ROOM = 512  # Tokens kept free for an answer that has no limit.


class _Encoded(NamedTuple):
    text: str
    tokens: Tokens


class Turn(NamedTuple):
    prompt: Tokens
    messages: list[Message]  # Those that the prompt holds.
    num_known: int  # How many leading tokens the drafter has learned from in earlier turns.
    num_shown: int  # How many of them an earlier prompt or answer had.


class Conversation:
    """A chat's transcript, and the part of it that fits the context.

    `reserve(n)` makes room for a prompt of n tokens, and returns the context's size.
    """

    def __init__(
        self,
        template: ChatTemplate,
        reserve: Callable[[int], int],
        *,
        system: str | None = None,
        tools: Sequence[Tool] | None = None,
    ) -> None:
        self._template, self._reserve, self._tools = template, reserve, tools
        self._options = NO_OPTIONS
        self.messages: list[Message] = (
            [{"role": "system", "content": system}] if system is not None else []
        )
        # Tokenizing an answer's text does not always give the tokens that the model generated. So
        # the last prompt and answer keep their tokens, or the KV cache could not be reused.
        self._encoded: list[_Encoded] = []
        self._first_seen = 0  # Earlier messages have left the context, but not the transcript.

    def replace(self, messages: Sequence[Message]) -> None:
        self.messages, self._encoded, self._first_seen = list(messages), [], 0

    def reset(self) -> None:
        self.replace(self.system)

    def set_system(self, text: str | None) -> None:
        new = [] if text is None else [{"role": "system", "content": text}]
        self._first_seen = max(0, self._first_seen + len(new) - len(self.system))
        self.messages[: len(self.system)], self._encoded = new, []

    def take_back(self) -> str | None:
        """Remove the last question and its answer, and return the question."""
        for index in reversed(range(len(self.messages))):
            if self.messages[index]["role"] == "user":
                text: str = self.messages[index]["content"]
                del self.messages[index:]
                self._first_seen = min(self._first_seen, index)
                return text
        return None

    def ask(self, text: str, max_tokens: int = -1, options: Options = NO_OPTIONS) -> Turn:
        """Add a user message, and return the prompt for its answer.

        The oldest turns are dropped to make room. If the message still cannot fit, nothing changes.
        """
        self._options = options
        question = {"role": "user", "content": text}
        seen = self.messages[max(self._first_seen, len(self.system)) :]
        messages = [*self.system, *seen, question]
        encoded, size = self._encode(messages), self._reserve(0)
        room = min(max_tokens if max_tokens >= 0 else _ANSWER_ROOM, size // 4)
        num_dropped, is_known = 0, not self._encoded and len(self.messages) > len(self.system)
        if len(encoded.tokens) + room > size:
            # Drop to half of the context, since each drop means prefilling all that is left again.
            messages, num_dropped = self._latest(messages, size // 2)
            encoded = self._encode(messages)
        # After a drop or a /load, the drafter has already learned from all but the new message,
        # though at other positions.
        unasked = [*messages[:-1], {"role": "user", "content": ""}]
        is_known = is_known or num_dropped > 0
        num_known = common_prefix(encoded.tokens, self._encode(unasked).tokens) if is_known else 0
        self._reserve(len(encoded.tokens))
        if num_dropped:
            turns = "turn" if num_dropped == 1 else f"{num_dropped} turns"
            logging.getLogger("lookup").warning(
                f"The context of {size} is full: dropped the oldest {turns}."
            )
        self.messages.append(question)
        self._first_seen = len(self.messages) - len(messages) + len(self.system)
        num_shown = common_prefix(self._encoded[-1].tokens, encoded.tokens) if self._encoded else 0
        self._encoded = [encoded]
        return Turn(encoded.tokens, messages, num_known, num_shown)

    def add_answer(self, parts: Parts, text: str, tokens: Sequence[int]) -> None:
        """Append an answer: its unparsed `text`, and its `tokens` without an end token."""
        message: Message = {"role": "assistant", "content": parts.content}
        message |= {"reasoning_content": parts.reasoning} if parts.reasoning else {}
        message |= {"tool_calls": parts.calls_as_json()} if parts.calls else {}
        self.messages.append(message)
        if self._template.tokenizer.decode(tokens) == text:
            prompt = self._encoded[0]
            joined = np.concatenate([prompt.tokens, np.array(tokens, np.int32)])
            self._encoded.append(_Encoded(prompt.text + text, joined))

    @property
    def system(self) -> list[Message]:
        return [
            message for message in self.messages[:1] if message["role"] in ("system", "developer")
        ]

    def _encode(self, messages: Sequence[Message]) -> _Encoded:
        template = self._template
        text = template.render(messages, self._tools, options=self._options)
        for known in reversed(self._encoded):
            rest = text[len(known.text) :]
            if text.startswith(known.text) and (not rest or template.can_resume(rest)):
                return _Encoded(
                    text, np.concatenate([known.tokens, template.tokenize(rest, opens=False)])
                )
        return _Encoded(text, template.tokenize(text))

    def _latest(self, messages: list[Message], max_tokens: int) -> tuple[list[Message], int]:
        """Return the latest turns that fit (at least one), and the number of turns left out."""
        starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
        low, high = 0, len(starts) - 1
        while low < high:
            middle = (low + high) // 2
            if len(self._encode(self.system + messages[starts[middle] :]).tokens) > max_tokens:
                low = middle + 1
            else:
                high = middle
        return self.system + messages[starts[low] :], low
