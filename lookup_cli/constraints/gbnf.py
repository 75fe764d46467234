"""GBNF grammars, enforced by llama.cpp's own sampler."""

import ctypes
import re
import weakref
from collections.abc import Sequence

import numpy as np

from lookup_base.errors import InputError
from lookup_cli.constraints.structure import Grammar
from lookup_cli.llama.native import first_error, in_thread, llama, native_stderr
from lookup_cli.llama.sampling import Candidates, Logits
from lookup_cli.llama.tokenizer import Tokenizer

MAX_NESTING = 100
_NOT_BRACKETS = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|#.*|[^()]')


class GbnfConstraint:
    """Accepting a token that the grammar forbids would abort, so each is tested first."""

    def __init__(self, grammar: Grammar, tokenizer: Tokenizer) -> None:
        self.where = grammar.where
        brackets = _NOT_BRACKETS.sub("", grammar.text)
        if np.cumsum([0, *(1 if mark == "(" else -1 for mark in brackets)]).max() > MAX_NESTING:
            raise InputError(
                f"{self.where}: is nested deeper than the limit of {MAX_NESTING} levels"
            )
        if not grammar.text.strip() or "\0" in grammar.text:
            raise InputError(f"{self.where}: is empty, or not text")
        text = grammar.text.encode(errors="replace") + b"\n"
        with native_stderr():  # The parser prints its reason there, and not to the log.
            self._sampler = in_thread(
                lambda: llama.llama_sampler_init_grammar(tokenizer.handle, text, b"root"), 1 << 28
            )
        if not self._sampler:
            raise InputError(f"{self.where}: is not a valid grammar: {first_error()}")
        weakref.finalize(self, llama.llama_sampler_free, self._sampler).atexit = False
        self._tokenizer = tokenizer
        self._candidates = Candidates(tokenizer.size)

    def num_allowed(self, tokens: Sequence[int]) -> int:
        if len(tokens) == 1:
            return int(_allows(self._sampler, tokens[0]))
        trial = llama.llama_sampler_clone(self._sampler)
        try:
            for count, token in enumerate(tokens):
                if not _allows(trial, token):
                    return count
                if self._tokenizer.ends_generation(token):
                    return count + 1
                llama.llama_sampler_accept(trial, token)
            return len(tokens)
        finally:
            llama.llama_sampler_free(trial)

    def forced(self, tokens: Sequence[int]) -> list[int]:
        """llama.cpp's sampler could tell only by trying every token."""
        return []

    def allowed(self, logits: Logits) -> np.typing.NDArray[np.bool_]:
        self._candidates.apply(self._sampler, np.zeros_like(logits))
        return self._candidates.entries["logit"] == 0

    def accept(self, token: int) -> None:
        llama.llama_sampler_accept(self._sampler, token)


def _allows(sampler: object, token: int) -> bool:
    candidate = llama.llama_token_data(token, 0.0, 0.0)
    array = llama.llama_token_data_array(ctypes.pointer(candidate), 1, -1, False)
    llama.llama_sampler_apply(sampler, ctypes.byref(array))
    return bool(candidate.logit == 0)
