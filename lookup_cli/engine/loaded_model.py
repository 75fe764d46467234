"""A model that is ready to generate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lookup_base.errors import InputError, UsageError
from lookup_cli.chat.template import ChatTemplate
from lookup_cli.constraints.gbnf import GbnfConstraint
from lookup_cli.constraints.structure import Grammar, Structure, Tools
from lookup_cli.decoding.cost_curve import CostCurve
from lookup_cli.drafting.knowledge import DraftModel
from lookup_cli.drafting.settings import MAX_BRANCHES, MAX_DRAFT, PLAIN, Speculation
from lookup_cli.engine.measuring import curve_path, load_curve, measure_curve, save_curve
from lookup_cli.engine.target import LiveTarget
from lookup_cli.llama.context import Context
from lookup_cli.llama.exactness import LLAMA_ATTENTION
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.sampling import Constraint, Sampler
from lookup_cli.llama.settings import USUAL_CONTEXT, Engine, Sampling, round_context
from lookup_cli.llama.tokenizer import Tokenizer

if TYPE_CHECKING:
    from lookup_cli.constraints.schemas import SchemaCompiler

_USUAL_ANSWER = 1024
_USUAL_BRANCHES = 64


@dataclass(frozen=True, kw_only=True)
class Request:
    """What is asked of one answer, besides its prompt."""

    max_tokens: int = -1  # Any negative number: until the end token or a full context.
    sampling: Sampling = Sampling()
    stop: Sequence[str] = ()
    structure: Structure | None = None

    def __post_init__(self) -> None:
        if "" in self.stop:
            raise UsageError("--stop: is empty, so it would match before any text")
        if self.structure and self.sampling.ignore_eos:
            raise UsageError(
                f"--ignore-eos leaves no way to end an answer that follows {self.structure.where}"
            )

    @property
    def tools(self) -> Tools | None:
        return self.structure if isinstance(self.structure, Tools) else None

    @property
    def offered_tools(self) -> list[dict[str, Any]] | None:
        """The tools for the chat template to show."""
        return self.tools.offered() if self.tools else None

    def seeded(self, seed: int) -> "Request":
        """Use `seed` unless there is one already."""
        return (
            self
            if self.sampling.has_seed
            else replace(self, sampling=replace(self.sampling, seed=seed))
        )


class LoadedModel:
    """The weights, and one KV cache that consecutive requests share."""

    def __init__(self, path: Path, engine: Engine) -> None:
        self.engine = engine
        self.gguf = GgufModel(path, engine)
        self.tokenizer = Tokenizer(self.gguf)
        self._target: LiveTarget | None = None
        self._num_branches = _USUAL_BRANCHES
        self._helper: tuple[object, LoadedModel] | None = None
        self._curve_path = curve_path(self.gguf, engine)
        self._curve = load_curve(self._curve_path)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @cached_property
    def _schemas(self) -> "SchemaCompiler":
        from lookup_cli.constraints.schemas import SchemaCompiler

        return SchemaCompiler(self.tokenizer)

    def constraint(self, structure: Structure | None) -> Constraint | None:
        if isinstance(structure, Grammar):
            return GbnfConstraint(structure, self.tokenizer)
        if structure is None or (isinstance(structure, Tools) and not structure.may_call):
            return None
        return self._schemas.constraint(structure)

    def start(
        self, num_prompt: int, request: Request, speculation: Speculation = PLAIN
    ) -> LiveTarget:
        """Set the target up for a request. That ends any request before it."""
        target = self.target_for(num_prompt, request.max_tokens, speculation.max_branches)
        size = target.context.size
        sampler = Sampler(
            request.sampling, self.tokenizer, size, self.constraint(request.structure)
        )
        curve = self.cost_curve() if speculation.method.reads_cost else self._curve
        # Plain decoding pays for nothing that only drafting needs.
        target.curve = None if speculation.spec_type == PLAIN.spec_type else curve
        target.sampler = sampler
        target.end = size if request.max_tokens < 0 else min(size, num_prompt + request.max_tokens)
        # Tokens that are fed again must not take a step past what was asked for and is exact.
        exact = LLAMA_ATTENTION.largest_batch
        target.max_batch = exact if speculation.max_nodes < exact else 2 * MAX_DRAFT
        return target

    def draft_model(self, speculation: Speculation) -> DraftModel | None:
        """Load the speculation's draft model, with a KV cache of its own. The last one is kept."""
        if not speculation.uses_draft_model or speculation.draft_model is None:
            return None
        engine = replace(
            self.engine,
            ctx_size=0,
            gpu_layers=speculation.draft_gpu_layers or "auto",
            batch_size=min(
                self.engine.batch_size, speculation.draft_batch_size or self.engine.batch_size
            ),
        )
        if self._helper is None or self._helper[0] != (speculation.draft_model, engine):
            self._helper = (
                (speculation.draft_model, engine),
                LoadedModel(Path(speculation.draft_model), engine),
            )
        helper = self._helper[1]
        size = min(self.context_size(), helper.gguf.trained_context or USUAL_CONTEXT)
        helper.engine = replace(engine, ctx_size=size)
        num_branches = (
            speculation.max_length * (speculation.draft_top_k or 1) if speculation.is_tree else 1
        )
        target = helper.target_for(0, 0, min(num_branches, MAX_BRANCHES))
        target.curve = helper.cost_curve() if speculation.method.reads_cost else None
        target.is_drafter = True
        sizes = (helper.tokenizer.size, self.tokenizer.size)
        return DraftModel(target, target.context.size, sizes[0], min(sizes))

    def cost_curve(self) -> CostCurve:
        if self._curve is None:
            self._curve = measure_curve(self.target_for(1, 1))
            self.save_curve()
        return self._curve

    def save_curve(self) -> None:
        """Keep the corrections that real steps have made, unless the machine is busy."""
        if self._curve and not (self._target and self._target.context.is_crowded):
            save_curve(self._curve_path, self._curve)

    def context_size(self, num_prompt: int = 0, max_tokens: int = -1) -> int:
        """Return `-c`, or else the model's own size, up to 8,192 or what the request needs."""
        if self.engine.ctx_size:
            return round_context(self.engine.ctx_size)
        wanted = num_prompt + (max_tokens if max_tokens >= 0 else _USUAL_ANSWER)
        wanted = max(wanted, USUAL_CONTEXT, self._target.context.size if self._target else 0)
        return round_context(min(wanted, self.gguf.trained_context or USUAL_CONTEXT))

    def target_for(self, num_prompt: int, max_tokens: int, num_branches: int = 1) -> LiveTarget:
        size = self.context_size(num_prompt, max_tokens)
        if num_prompt >= size:
            raise InputError(
                f"the prompt has {num_prompt} tokens, which leaves no room in a context of {size}; "
                "raise -c, or shorten it"
            )
        if (
            self._target is None
            or self._target.context.size < size
            or num_branches > self._num_branches
        ):
            self._num_branches = max(self._num_branches, num_branches)
            self._target = None  # Free the old cache before making a larger one.
            num_sequences = 1 if self.gguf.is_recurrent else self._num_branches
            self._target = LiveTarget(Context(self.gguf, self.engine, size, num_sequences))
        return self._target
