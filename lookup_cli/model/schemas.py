"""JSON schemas and tool calls, enforced by llguidance.

It names any keyword that it cannot enforce, where llama.cpp's converter passes over some.
"""

import ctypes
import json
from collections.abc import Mapping, Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from cache_formats.errors import InputError
from lookup_cli.model.native import llama
from lookup_cli.model.structure import CALL_END, CALL_START, Schema, Tools
from lookup_cli.model.tokenizer import Tokenizer

_LIMITS = LLParserLimits(verbose_errors=False)
_SPECIAL_MARK = b"\xff"
# White space is bounded, or a small model can go on with it for ever.
_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,32}", "lenient": False, "coerce_one_of": False}


_KEYWORD_TEXT = """$ref $schema $defs type enum const anyOf oneOf allOf not if
    properties required additionalProperties patternProperties propertyNames minProperties
    maxProperties items prefixItems minItems maxItems uniqueItems contains pattern format minLength
    maxLength minimum maximum exclusiveMinimum exclusiveMaximum multipleOf"""
_KEYWORDS = set(_KEYWORD_TEXT.split())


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
        self._last: tuple[str, LLMatcher] | None = None

    def constraint(self, structure: Schema | Tools) -> "SchemaConstraint":
        grammar = (
            self._tools(structure)
            if isinstance(structure, Tools)
            else f"start: {self._json(structure)}"
        )
        if self._last is None or self._last[0] != grammar:
            if isinstance(structure, Tools):  # One by one, to name the tool at fault.
                for schema in structure.schemas().values():
                    self._compile(f"start: {self._json(schema)}", schema.where)
            self._last = grammar, self._compile(grammar, structure.where)
        return SchemaConstraint(self._last[1].deep_copy(), structure.where)

    def _compile(self, grammar: str, where: str) -> LLMatcher:
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=_LIMITS)
        if fault := matcher.get_error() or " ".join(matcher.get_grammar_warnings()):
            cause = fault.split("\n")[0].rpartition("JSON schema: ")[2][:300]
            raise InputError(f"{where}: cannot be enforced: {cause}")
        return matcher

    def _json(self, schema: Schema) -> str:
        value = {} if schema.schema is True else schema.schema
        if not isinstance(value, Mapping):
            raise InputError(f"{schema.where}: is not a JSON schema, which is an object")
        if value and not _KEYWORDS & value.keys():
            raise InputError(
                f"{schema.where}: has no JSON Schema keyword, so it would allow anything; "
                'write {"type": "object", "properties": {...}}'
            )
        try:
            return "%json " + json.dumps({**value, "x-guidance": _OPTIONS}, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"{schema.where}: is not valid JSON: {error}") from None

    def _tools(self, tools: Tools) -> str:
        calls = [
            f'{json.dumps(f"""{{"name": "{name}", "arguments": """)} {self._json(schema)} "}}"'
            for name, schema in tools.schemas().items()
        ]
        start, end = json.dumps(CALL_START), json.dumps(CALL_END)
        if tools.must_call:
            top = f"{start} call" + ("" if tools.only else f' ("\\n" {start} call)*')
        else:
            top = "(until_call call)* TEXT"
        return "\n".join(
            [
                f"start: {top}",
                r"TEXT: /(.|\n)*/",
                f"until_call[lazy]: TEXT {start}",
                rf"call: /\n?/ ({' | '.join(calls)}) /\n?/ {end}",
            ]
        )


class SchemaConstraint:
    def __init__(self, matcher: LLMatcher, where: str) -> None:
        self._matcher = matcher
        self.where = where

    def num_allowed(self, tokens: Sequence[int]) -> int:
        return self._matcher.validate_tokens(list(tokens))

    def allowed(self, logits: NDArray[np.float32]) -> NDArray[np.bool_]:
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)] > 0
        self._check()
        return mask

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().split("\n")[0][:300]
            raise InputError(f"{self.where}: cannot be followed any further: {cause}")
