"""Tokens to text as they come, holding back what may yet turn out otherwise."""

import codecs
from collections.abc import Sequence

from lookup_cli.chat.splitting import start_of_partial
from lookup_cli.llama.tokenizer import Tokenizer


class TextStream:
    """Never gives out half a character, or anything from a stop string on."""

    def __init__(self, tokenizer: Tokenizer, stop_strings: Sequence[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._stop_strings = stop_strings
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        """Return the text that this token settles."""
        text = self._held + self._decoder.decode(self._tokenizer.piece(token))
        found = [at for stop in self._stop_strings if (at := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        settled = start_of_partial(text, self._stop_strings)
        self._held = text[settled:]
        return text[:settled]

    def finish(self) -> str:
        """Return what was held back. A character that was cut off is left out."""
        held, self._held = self._held, ""
        return held
