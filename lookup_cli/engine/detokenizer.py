"""Incremental detokenization, and the checks that end an answer: stop strings, EOS and length."""

import codecs
from collections.abc import Sequence

from lookup_cli.chat.splitting import start_of_partial
from lookup_cli.llama.tokenizer import Tokenizer


class Detokenizer:
    """Never gives out half a character, or anything from a stop string on."""

    def __init__(self, tokenizer: Tokenizer, stop_strings: Sequence[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._stop_strings = stop_strings
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stop_string: str | None = None  # The one that has matched.

    def push(self, token: int) -> str:
        """Return the text that is final with this token, and match the stop strings."""
        text = self._held + self._decoder.decode(self._tokenizer.piece(token))
        if matches := [(at, stop) for stop in self._stop_strings if (at := text.find(stop)) >= 0]:
            (start, self.stop_string), self._held = min(matches), ""
            return text[:start]
        settled = start_of_partial(text, self._stop_strings)
        self._held = text[settled:]
        return text[:settled]

    def finish(self) -> str:
        """Return what was held back. A character that was cut off is left out."""
        held, self._held = self._held, ""
        return held


class StopChecker:
    """Sees each real token as it is picked, so nothing past a stop is shown or learned."""

    def __init__(
        self, tokenizer: Tokenizer, stop_strings: Sequence[str], max_tokens: int, room: int
    ) -> None:
        """`room` is the number of tokens that the context has left after the prompt."""
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, stop_strings)
        is_limited = 0 <= max_tokens <= room
        self.remaining = max_tokens if is_limited else room
        self._reason_at_end = "length" if is_limited else "context"
        self.reason: str | None = None if self.remaining else self._reason_at_end
        self._texts: list[str] = []

    @property
    def stop_string(self) -> str | None:
        return self._detokenizer.stop_string

    def is_last(self, token: int) -> bool:
        """Take the next token, and return whether it is the answer's last."""
        self.remaining -= 1
        is_end = self._tokenizer.ends_generation(token)
        text = "" if is_end else self._detokenizer.push(token)
        if is_end or self.stop_string:
            self.reason = "eos" if is_end else "stop"
        elif not self.remaining:
            self.reason = self._reason_at_end
        self._texts.append(text + self._detokenizer.finish() if self.reason else text)
        return self.reason is not None

    def take_texts(self) -> list[str]:
        """Return the text of each token since the last call."""
        texts, self._texts = self._texts, []
        return texts
