"""JSON schemas and tool calls, enforced by llguidance as far as it can."""

import ctypes
import functools
import logging
from collections.abc import Callable, Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from cache_formats.tables import Tokens
from lookup_base.errors import InputError
from lookup_cli.chat.syntaxes import HERMES, Syntax
from lookup_cli.constraints.call_grammar import call_grammar
from lookup_cli.constraints.lark import Lark, json_rule
from lookup_cli.constraints.loosening import loosen
from lookup_cli.constraints.structure import Schema, Tools
from lookup_cli.llama.native import llama
from lookup_cli.llama.tokenizer import Tokenizer

_LIMITS = LLParserLimits(verbose_errors=False)
_NUM_KEPT = 8
_SPECIAL_MARK = b"\xff"
_VALUE_STARTS = b'"{[-0123456789tfn'


class SchemaCompiler:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer  # llguidance borrows its vocabulary.
        special = {*tokenizer.control_tokens, *tokenizer.end_tokens}
        self._vocabulary: LLTokenizer = LLTokenizer.from_llamacpp(  # type: ignore[attr-defined]
            tokens=[
                _SPECIAL_MARK * (token in special) + piece
                for token, piece in enumerate(tokenizer.pieces)
            ],
            vocab_ptr=tokenizer.handle,
            tokenize_fptr=ctypes.cast(llama.llama_tokenize, ctypes.c_void_p).value,
            eos_token=sorted(tokenizer.end_tokens, key=lambda token: token != tokenizer.eos),
            slices=None,
        )
        inner = set(tokenizer.control_tokens) - set(tokenizer.end_tokens)
        self._controls = {tokenizer.decode([t]): t for t in sorted(inner) if tokenizer.piece(t)}
        self._spell = functools.cache(tokenizer.encode_inside)  # For marks, in mid-draft.
        self._compiled: dict[str, LLMatcher] = {}  # It is replaced, so that threads can share it.

    def constraint(self, structure: Schema | Tools, syntax: Syntax = HERMES) -> "SchemaConstraint":
        if (matcher := self._compiled.get(key := repr((structure, syntax)))) is None:
            grammar, unenforced = self._grammar(structure, syntax)
            matcher = self._matcher(grammar)
            if fault := _fault_of(matcher):
                raise InputError(f"{structure.where}: cannot be enforced: {fault}")
            if unenforced:
                logging.getLogger("lookup.request").warning(
                    f"{structure.where}: cannot enforce {', '.join(sorted(unenforced))}, "
                    "so each answer is checked afterwards."
                )
            self._compiled = dict([*self._compiled.items(), (key, matcher)][-_NUM_KEPT:])
        return SchemaConstraint(matcher.deep_copy(), structure.where, self._tokenizer, self._spell)

    def fault(self, schema: object) -> str | None:
        return _fault_of(self._matcher(f"start: {json_rule(schema)}"))

    def allows(self, schema: object, start: bytes) -> bool:
        matcher = self._matcher(f"start: {json_rule(schema)}")
        tokens = self._vocabulary.tokenize_bytes(start)
        return not matcher.is_error() and matcher.validate_tokens(tokens) == len(tokens)

    def _grammar(self, structure: Schema | Tools, syntax: Syntax) -> tuple[str, set[str]]:
        """It comes with the keywords that it does not enforce."""
        if isinstance(structure, Schema):
            schema, unenforced = loosen(structure, self)
            return f"start: {json_rule(schema)}", unenforced
        loosened = {name: loosen(schema, self) for name, schema in structure.schemas().items()}
        schemas = {name: found.schema for name, found in loosened.items()}
        other, lost = loosen(structure.otherwise, self) if structure.otherwise else (None, set())
        grammar, unenforced = call_grammar(Lark(self._controls), syntax, structure, schemas, other)
        return grammar, unenforced.union(lost, *(found.unenforced for found in loosened.values()))

    def _matcher(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._vocabulary, grammar, log_level=0, limits=_LIMITS)


def _fault_of(matcher: LLMatcher) -> str | None:
    fault = matcher.get_error() or " ".join(matcher.get_grammar_warnings())
    return fault.split("\n")[0].rpartition("JSON schema: ")[2][:300] or None


class SchemaConstraint:
    def __init__(
        self, matcher: LLMatcher, where: str, tokenizer: Tokenizer, spell: Callable[[bytes], Tokens]
    ) -> None:
        self._matcher, self._tokenizer, self._spell = matcher, tokenizer, spell
        self._key_end = spell(b'":').tolist()
        self._last: list[int] = []
        self.where = where

    def num_allowed(self, tokens: Sequence[int]) -> int:
        return self._matcher.validate_tokens(list(tokens))

    def forced(self, tokens: Sequence[int]) -> list[int]:
        matcher, found = self._matcher, []
        num_taken = matcher.try_consume_tokens(list(tokens))
        if num_taken == len(tokens) and not matcher.is_stopped():
            found = matcher.compute_ff_tokens()
            num_taken += matcher.try_consume_tokens(found)
            # A key's quote is held back, since it shares a token with the colon that is to come.
            if not matcher.is_stopped() and matcher.compute_ff_bytes() == b'"':
                found += self._key_end[: matcher.validate_tokens(self._key_end)]
            elif not found and self._ends_a_line([*self._last, *tokens]):
                found = self._closing_bracket()
        if num_taken:
            matcher.rollback(num_taken)
        return found

    def _ends_a_line(self, tokens: list[int]) -> bool:
        return bool(tokens) and self._tokenizer.piece(tokens[-1]).endswith(b"\n")

    def _closing_bracket(self) -> list[int]:
        """Where only that or more white space can follow. No grammar forces it, but it comes."""

        def allows(mark: int) -> list[int]:
            tokens = self._spell(bytes([mark])).tolist()
            return tokens if self.num_allowed(tokens) == len(tokens) else []

        bracket = allows(ord("}")) or allows(ord("]"))
        return [] if not bracket or any(map(allows, _VALUE_STARTS + b",")) else bracket

    def allowed(self, logits: NDArray[np.float32]) -> NDArray[np.bool_]:
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)] > 0
        self._check()
        return mask

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._last = [token]
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().split("\n")[0][:300]
            raise InputError(f"{self.where}: cannot be followed any further: {cause}")
