"""What a draft model with another tokenizer needs: both vocabularies, and its own prompt."""

import contextlib
from dataclasses import replace
from functools import partial

import numpy as np

from cache_formats.support.errors import InputError
from cache_formats.tables import Tokens
from lookup_cli.engine.prompts import chat_text
from lookup_cli.engine.request import Request
from lookup_cli.engine.structured_outputs import Forms
from lookup_cli.llama.tokenizer import Tokenizer
from lookup_cli.spec.sources import Translation
from lookup_cli.spec.splitter import Splitter


class Translator:
    def __init__(self, main: Tokenizer, own: Tokenizer) -> None:
        self._main, self._own, self._forms = main, own, Forms(own, None)
        self.translation = Translation(splitter_of(main), splitter_of(own))

    def prompt_for(self, request: Request) -> Tokens:
        """Render a chat by the draft model's own template. Without one, it gets the same text."""
        if request.messages is not None and self._own.model.has_chat_template:
            with contextlib.suppress(InputError):
                chat = replace(request, prompt=request.messages, structure=None)
                return self._forms.template.tokenize(chat_text(chat, self._forms).text)
        tokens, opening = request.prompt_tokens, self._main.opening
        tokens = (
            tokens[len(opening) :] if np.array_equal(tokens[: len(opening)], opening) else tokens
        )
        text = self.translation.main.join(tokens.tolist())
        with contextlib.suppress(InputError):  # A run that is too long to tokenize.
            return np.concatenate([self._own.opening, self._own.encode(text)])
        return self._own.opening


def splitter_of(tokenizer: Tokenizer) -> Splitter:
    encode = partial(tokenizer.encode_inside, parse_special=False)
    return Splitter(tokenizer.pieces, tokenizer.control_tokens, encode)
