"""JSON schemas and tool calls, enforced by llguidance as far as it can."""

import ctypes
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from lookup_base.errors import InputError
from lookup_cli.chat.tools import CALL_END, CALL_START
from lookup_cli.constraints.loosening import loosen
from lookup_cli.constraints.structure import Schema, Tools
from lookup_cli.llama.native import llama
from lookup_cli.llama.tokenizer import Tokenizer

_LIMITS = LLParserLimits(verbose_errors=False)
_SPECIAL_MARK = b"\xff"
# White space is bounded, or a small model can go on with it for ever.
_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,32}", "lenient": False, "coerce_one_of": False}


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
        last = self._last  # Another thread may replace it.
        if last is None or last[0] != repr(structure):
            schemas = structure.schemas() if isinstance(structure, Tools) else {"": structure}
            loosened = {name: loosen(schema, self) for name, schema in schemas.items()}
            rules = {name: _rule(found.schema) for name, found in loosened.items()}
            grammar = (
                self._tools(structure, rules)
                if isinstance(structure, Tools)
                else f"start: {rules['']}"
            )
            matcher = self._matcher(grammar)
            if fault := _fault_of(matcher):
                raise InputError(f"{structure.where}: cannot be enforced: {fault}")
            unenforced = sorted({word for found in loosened.values() for word in found.unenforced})
            if unenforced:
                logging.getLogger("lookup").warning(
                    f"{structure.where}: cannot enforce {', '.join(unenforced)}, "
                    "so each answer is checked afterwards."
                )
            last = self._last = repr(structure), matcher
        return SchemaConstraint(last[1].deep_copy(), structure.where)

    def fault(self, schema: object) -> str | None:
        return _fault_of(self._matcher(f"start: {_rule(schema)}"))

    def allows(self, schema: object, start: bytes) -> bool:
        matcher = self._matcher(f"start: {_rule(schema)}")
        tokens = self._vocabulary.tokenize_bytes(start)
        return not matcher.is_error() and matcher.validate_tokens(tokens) == len(tokens)

    def _matcher(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._vocabulary, grammar, log_level=0, limits=_LIMITS)

    def _tools(self, tools: Tools, rules: Mapping[str, str]) -> str:
        calls = [
            f'{json.dumps(f"""{{"name": "{name}", "arguments": """)} {rule} "}}"'
            for name, rule in rules.items()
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


def _rule(schema: Any) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _OPTIONS})


def _fault_of(matcher: LLMatcher) -> str | None:
    fault = matcher.get_error() or " ".join(matcher.get_grammar_warnings())
    return fault.split("\n")[0].rpartition("JSON schema: ")[2][:300] or None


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
