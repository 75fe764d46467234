"""What a model's answer to a request may hold, and the constraint that keeps it to that."""

import logging
from functools import cached_property
from typing import TYPE_CHECKING

from cache_formats.tables import Tokens
from lookup_cli.base.limits import time_limit
from lookup_cli.chat.parsing.splitting import Form
from lookup_cli.chat.parsing.syntaxes import thinking_in
from lookup_cli.chat.templates.jinja import TemplateSource
from lookup_cli.chat.templates.template import ChatTemplate
from lookup_cli.constraints.reasoning import AfterReasoning
from lookup_cli.constraints.stepping import MeteredConstraint
from lookup_cli.constraints.structure import Grammar, Schema, Structure, Tools
from lookup_cli.engine.request import Request
from lookup_cli.llama.sampling import Constraint
from lookup_cli.llama.tokenizer import Tokenizer

if TYPE_CHECKING:
    from lookup_cli.constraints.gbnf.automaton import GrammarCompiler
    from lookup_cli.constraints.schemas.compiler import SchemaCompiler

_LONGEST_MARK = 48  # In tokens, with the white space after it.


class StructuredOutputs:
    def __init__(self, tokenizer: Tokenizer, source: TemplateSource | None) -> None:
        self._tokenizer, self.source = tokenizer, source or TemplateSource.of(tokenizer)
        self._thinking = thinking_in(self.source.text)
        self._has_warned = False

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer, self.source)

    @cached_property
    def _schemas(self) -> "SchemaCompiler":
        from lookup_cli.constraints.schemas.compiler import SchemaCompiler

        return SchemaCompiler(self._tokenizer)

    @cached_property
    def _grammars(self) -> "GrammarCompiler":
        from lookup_cli.constraints.gbnf.automaton import GrammarCompiler

        return GrammarCompiler(self._tokenizer)

    @property
    def can_reason(self) -> bool:
        return self._thinking is not None

    def form(self, prompt: Tokens, request: Request) -> Form:
        thinking, is_open = self._thinking, False
        if thinking and request.begun:
            is_open = request.begun == "reasoning"
            thinking = thinking if is_open else None
        elif thinking:
            ending = self._tokenizer.decode(prompt[-_LONGEST_MARK:]).rstrip()
            is_open, is_closed = ending.endswith(thinking.start), ending.endswith(thinking.end)
            may_open = is_closed if thinking.lead else self._may_reason_first(request, is_closed)
            thinking = thinking if is_open or may_open else None
        elif (
            request.reasoning != "auto" or request.reasoning_budget >= 0
        ) and not self._has_warned:
            self._has_warned = True
            logging.getLogger("lookup").warning(
                "The chat template marks no reasoning, "
                "so --reasoning and --reasoning-budget have nothing to act on."
            )
        if request.tools and request.tools.may_call:
            return Form(thinking, is_open, self.template.syntax, list(request.tools.schemas()))
        return Form(thinking, is_open)

    def _may_reason_first(self, request: Request, is_closed: bool) -> bool:
        """Under a schema or a grammar, the text is just that unless reasoning is called for."""
        if request.tools or not request.structure or request.reasoning == "on":
            return True
        is_left_to_the_model = request.is_chat and request.reasoning == "auto" and not is_closed
        has_schema = isinstance(request.structure, Schema)
        return is_left_to_the_model and has_schema and self.template.capabilities.reasons_by_default

    def constraint(self, form: Form, request: Request) -> MeteredConstraint | None:
        constraint = self._constraint(form, request)
        return MeteredConstraint(constraint) if constraint else None

    def _constraint(self, form: Form, request: Request) -> Constraint | None:
        inner, thinking = self.structure_constraint(request.structure), form.thinking
        # Not every template heeds "off".
        budget = 0 if request.reasoning == "off" else request.reasoning_budget
        if thinking is None or (inner is None and budget < 0):
            return inner
        thinking = self.template.capabilities.thinking or thinking
        if inner is None or form.syntax:  # Then the model is free in how it goes on.
            thinking = thinking._replace(lead="")
        message = "" if request.reasoning == "off" else request.reasoning_budget_message
        return AfterReasoning(
            inner, self._tokenizer, thinking, is_open=form.is_open, budget=budget, message=message
        )

    def structure_constraint(self, structure: Structure | None) -> Constraint | None:
        if structure is None or (isinstance(structure, Tools) and not structure.may_call):
            return None
        with time_limit(f"{structure.where}: compiling it"):
            if isinstance(structure, Grammar):
                return self._grammars.constraint(structure)
            if isinstance(structure, Tools):
                return self._schemas.constraint(structure, self.template.syntax)
            return self._schemas.constraint(structure)
