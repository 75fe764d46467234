"""Holding an answer to a GBNF grammar. It allows the same tokens as llama.cpp's sampler."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lookup_base.time_limits import check_time
from lookup_cli.constraints.automaton import DEAD, Automaton
from lookup_cli.constraints.gbnf import TokenRule, parse_gbnf
from lookup_cli.constraints.structure import Grammar
from lookup_cli.llama.tokenizer import Tokenizer

Mask = NDArray[np.bool_]


class GrammarCompiler:
    """It lays the vocabulary out in columns, so that all tokens advance by one byte at a time."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        lengths = np.array([len(piece) for piece in tokenizer.pieces])
        self._longest_first = order = np.argsort(-lengths, kind="stable")[
            : np.count_nonzero(lengths)
        ]
        spellings = np.frombuffer(b"".join(tokenizer.pieces), np.uint8)
        starts, lengths = (np.cumsum(lengths) - lengths)[order], lengths[order]
        self._columns = [spellings[starts[lengths > at] + at] for at in range(lengths[0] + 1)]

    def constraint(self, grammar: Grammar) -> "GrammarConstraint":
        return GrammarConstraint(grammar, self)

    def text_mask(self, automaton: Automaton, state: int) -> Mask:
        """Tell for each token whether its text can follow in `state`."""
        mask, order = np.zeros(self.tokenizer.size, bool), self._longest_first
        alive, states = np.arange(len(order)), np.full(len(order), state, np.int32)
        for column in self._columns:
            num_longer = np.searchsorted(alive, len(column))
            mask[order[alive[num_longer:]]] = True
            if not num_longer:
                break
            alive = alive[:num_longer]
            states = automaton.after_one_byte(states[:num_longer], column[alive])
            alive, states = alive[states != DEAD], states[states != DEAD]
        return mask


class GrammarConstraint:
    """A token that a token rule names never matches as text. An end token needs a complete text."""

    def __init__(self, grammar: Grammar, compiler: GrammarCompiler) -> None:
        self.where, self._compiler, self._tokenizer = grammar.where, compiler, compiler.tokenizer
        rules = parse_gbnf(grammar, self._tokenizer)
        self._automaton = Automaton(rules, self.where)
        self._state = self._automaton.start
        self._is_named = np.zeros(self._tokenizer.size, bool)
        for terminal in rules.terminals:
            for first, last in terminal.ids if isinstance(terminal, TokenRule) else ():
                self._is_named[first : last + 1] = True

    def num_allowed(self, tokens: Sequence[int]) -> int:
        state = self._state
        for count, token in enumerate(tokens):
            if self._tokenizer.ends_generation(token):
                return count + self._automaton.is_complete(state)
            if (state := self._after(state, token)) == DEAD:
                return count
        return len(tokens)

    def forced(self, tokens: Sequence[int]) -> list[int]:
        """A grammar fixes text, but not how the model splits it into tokens."""
        return []

    def allowed(self, logits: NDArray[np.float32]) -> Mask:
        mask = self._compiler.text_mask(self._automaton, self._state) & ~self._is_named
        for rule in self._automaton.token_rules(self._state):
            check_time()
            is_listed = np.zeros_like(mask)
            for first, last in rule.ids:
                is_listed[first : last + 1] = True
            mask |= is_listed != rule.is_negated
        mask[self._tokenizer.end_tokens] = self._automaton.is_complete(self._state)
        return mask

    def accept(self, token: int) -> None:
        self._state = self._automaton.trimmed(self._after(self._state, token))

    def _after(self, state: int, token: int) -> int:
        piece = b"" if self._is_named[token] else self._tokenizer.pieces[token]
        as_text = self._automaton.after_bytes(state, piece) if piece else DEAD
        return self._automaton.after_token(state, token, as_text)
