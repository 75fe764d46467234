"""Incremental detokenization, and the checks that end an answer: stop strings, EOS and length."""

import codecs
import time
from collections.abc import Sequence

from lookup_cli.chat.parsing.scanning import start_of_partial
from lookup_cli.chat.parsing.splitting import Form, Piece, Splitter
from lookup_cli.engine.request import Request
from lookup_cli.llama.tokenizer import Tokenizer


class Detokenizer:
    """Never gives out half a character, or anything from a stop string on."""

    def __init__(self, tokenizer: Tokenizer, stop_strings: Sequence[str], form: Form) -> None:
        """Stop strings are matched only in what `form` makes content: not in reasoning or calls."""
        self._tokenizer, self._stop_strings = tokenizer, stop_strings
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._splitter = Splitter(form)
        self._held = ""  # Text that has not been given out.
        self._content = ""  # The content in it, which may be the beginning of a stop string.
        self.stop_string: str | None = None  # The one that has matched.

    def push(self, token: int) -> str:
        """Return the text that is final with this token, and match the stop strings."""
        text = self._decoder.decode(self._tokenizer.piece(token))
        if not self._stop_strings:
            return text
        self._held += text
        return self._settled(self._splitter.push(text))

    def finish(self) -> str:
        """Return what was held back. A character that was cut off is left out."""
        text = self._settled(self._splitter.finish()) if self._held else ""
        held, self._held = self._held, ""
        return text + held

    def _settled(self, pieces: list[Piece]) -> str:
        content = self._content + "".join(text for kind, text in pieces if kind == "content")
        held, stops = self._held, self._stop_strings
        undecided = self._splitter.undecided
        end = len(held) - len(undecided)
        if matches := [(at, stop) for stop in stops if (at := content.find(stop)) >= 0]:
            (start, self.stop_string), self._held = min(matches), ""
            return held[: max(0, held.rfind(content[start:], 0, end))]
        has_left_the_content = any(kind == "call" for kind, _ in pieces)
        self._content = "" if has_left_the_content else content[start_of_partial(content, stops) :]
        settled = max(0, held.rfind(self._content, 0, end))
        self._held = held[settled:]
        return held[:settled]


class StopChecker:
    """Sees each real token as it is picked, so nothing past a stop is shown or learned."""

    def __init__(self, tokenizer: Tokenizer, request: Request, form: Form, room: int) -> None:
        """`room` is the number of tokens that the context has left after the prompt."""
        self._tokenizer, self._request = tokenizer, request
        # A stop string that names one of the form's own marks is meant for the raw text.
        names_a_mark = any(mark in stop for stop in request.stop for mark in form.marks)
        form = form if request.is_chat and not names_a_mark else Form()
        self._detokenizer = Detokenizer(tokenizer, request.stop, form)
        is_limited = 0 <= request.max_tokens <= room
        self.remaining = request.max_tokens if is_limited else room
        self._reason_at_end = "length" if is_limited else "context"
        self.reason: str | None = None if self.remaining else self._reason_at_end
        self._texts: list[str] = []
        self._indent: int | None = None  # Of a new line that has only white space so far.
        self._started: float | None = None

    @property
    def stop_string(self) -> str | None:
        return self._detokenizer.stop_string

    def is_last(self, token: int) -> bool:
        """Take the next token, and return whether it is the answer's last."""
        self.remaining -= 1
        is_end = self._tokenizer.ends_generation(token)
        text = "" if is_end else self._detokenizer.push(token)
        if is_end or not self.remaining:
            text += self._detokenizer.finish()
        if (end := self._end_of_lines(text)) is not None:
            text, self.reason = text[:end], "length"
        elif self.stop_string or is_end:
            self.reason = "stop" if self.stop_string else "eos"
        elif not self.remaining:
            self.reason = self._reason_at_end
        self._texts.append(text)
        return self.reason is not None

    def take_texts(self) -> list[str]:
        """Return the text of each token since the last call."""
        texts, self._texts = self._texts, []
        return texts

    def _end_of_lines(self, text: str) -> int | None:
        """Return where a code completion ends: at a line too little indented, or too late."""
        request = self._request
        for place, character in enumerate(text if request.min_indent else ""):
            if self._indent is not None and character not in " \t\r\n":
                if self._indent < request.min_indent:
                    return place
                self._indent = None
            elif character == "\n" or self._indent is not None:
                self._indent = 0 if character == "\n" else (self._indent or 0) + 1
        if request.max_milliseconds > 0:
            self._started = self._started or time.monotonic()
            if "\n" in text and 1e3 * (time.monotonic() - self._started) > request.max_milliseconds:
                return len(text)
        return None
