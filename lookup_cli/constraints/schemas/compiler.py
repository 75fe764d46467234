"""JSON schemas and tool calls, enforced token by token by llguidance, whose work is bounded."""

import functools
import logging
import re
from collections.abc import Callable, Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from cache_formats.support.errors import InputError
from cache_formats.tables import Tokens
from lookup_cli.base.limits import check_time
from lookup_cli.base.threads import in_thread
from lookup_cli.chat.parsing.syntaxes import HERMES, Syntax
from lookup_cli.constraints.schemas.call_grammar import Lark, call_grammar, json_rule
from lookup_cli.constraints.schemas.loosening import loosen
from lookup_cli.constraints.structure import Schema, Tools
from lookup_cli.llama.tokenizer import Tokenizer

_LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=200_000, verbose_errors=False)
_HARMLESS_LENGTH = 512
_SPECIAL_MARK = b"\xff"
_VALUE_STARTS = b'"{[-0123456789tfn'


def index_vocabulary(tokenizer: Tokenizer) -> LLTokenizer:
    special = {*tokenizer.control_tokens, *tokenizer.end_tokens}
    vocabulary: LLTokenizer = LLTokenizer.from_llamacpp(  # type: ignore[attr-defined]
        tokens=[_SPECIAL_MARK * (t in special) + piece for t, piece in enumerate(tokenizer.pieces)],
        vocab_ptr=tokenizer.handle,
        tokenize_fptr=tokenizer.function_address,
        eos_token=sorted(tokenizer.end_tokens, key=lambda token: token != tokenizer.eos),
        slices=None,
    )
    return vocabulary


def new_matcher(vocabulary: LLTokenizer, lark: str) -> LLMatcher:
    """llguidance recurses along a chain of rules, so a long grammar gets a stack to match."""
    compile_ = functools.partial(LLMatcher, vocabulary, lark, log_level=0, limits=_LIMITS)
    if len(lark) <= _HARMLESS_LENGTH:
        return compile_()
    return in_thread(compile_, min(16 + (len(lark) >> 10), 1024) << 20)


def error_of(matcher: LLMatcher) -> str:
    """Return llguidance's error as one line, in our words where it names one of its limits."""
    cause = matcher.get_error().split("\n")[0]
    if found := re.search(r"(?:; max is |Too many items \(limit )(\d+)", cause):
        return f"it has too many ways to go on, past the limit of {int(found[1]):,} parser items"
    if "grammar.symbols.len()" in cause:
        return "it is past the limit of 65,000 rules"
    if "NoExtension" in cause:
        return "it allows no token of this model to come next"
    return cause.rpartition("JSON schema: ")[2][:300]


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
            cause = error_of(self._matcher)
            raise InputError(f"{self.where}: cannot be followed any further: {cause}")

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
        """Return `}` or `]` as a draft, if only that bracket or white space can come next."""

        def allows(mark: int) -> list[int]:
            tokens = self._spell(bytes([mark])).tolist()
            return tokens if self.num_allowed(tokens) == len(tokens) else []

        bracket = allows(ord("}")) or allows(ord("]"))
        return [] if not bracket or any(map(allows, _VALUE_STARTS + b",")) else bracket


_NUM_KEPT = 8


class SchemaCompiler:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer  # llguidance borrows its vocabulary.
        self._vocabulary = index_vocabulary(tokenizer)
        inner = set(tokenizer.control_tokens) - set(tokenizer.end_tokens)
        self._controls = {tokenizer.decode([t]): t for t in sorted(inner) if tokenizer.piece(t)}
        self._spell = functools.cache(tokenizer.encode_inside)  # For marks, in mid-draft.
        self._compiled: dict[str, LLMatcher] = {}  # Replaced whole, so threads can share it.

    def constraint(self, structure: Schema | Tools, syntax: Syntax = HERMES) -> SchemaConstraint:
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
        """Return the grammar in Lark, and the schema's keywords that it does not enforce."""
        if isinstance(structure, Schema):
            schema, unenforced = loosen(structure, self)
            return f"start: {json_rule(schema)}", unenforced
        loosened = {name: loosen(schema, self) for name, schema in structure.schemas().items()}
        schemas = {name: found.schema for name, found in loosened.items()}
        other, lost = loosen(structure.otherwise, self) if structure.otherwise else (None, set())
        grammar, unenforced = call_grammar(Lark(self._controls), syntax, structure, schemas, other)
        return grammar, unenforced.union(lost, *(found.unenforced for found in loosened.values()))

    def _matcher(self, grammar: str) -> LLMatcher:
        check_time()
        return new_matcher(self._vocabulary, grammar)


def _fault_of(matcher: LLMatcher) -> str | None:
    warnings = " ".join(matcher.get_grammar_warnings()).split("\n")[0]
    return error_of(matcher) or warnings.rpartition("JSON schema: ")[2][:300] or None
