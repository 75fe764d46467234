"""JSON schemas and tool calls, enforced by llguidance as far as it can."""

import functools
import logging

from llguidance import LLMatcher

from lookup_base.errors import InputError
from lookup_base.time_limits import check_time
from lookup_cli.chat.syntaxes import HERMES, Syntax
from lookup_cli.constraints.call_grammar import call_grammar
from lookup_cli.constraints.lark import Lark, json_rule
from lookup_cli.constraints.loosening import loosen
from lookup_cli.constraints.matcher import SchemaConstraint, error_of, index_vocabulary, new_matcher
from lookup_cli.constraints.structure import Schema, Tools
from lookup_cli.llama.tokenizer import Tokenizer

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
