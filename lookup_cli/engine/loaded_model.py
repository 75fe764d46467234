"""A model that is ready to generate."""

import logging
from dataclasses import replace
from pathlib import Path

from cache_formats.tables import Tokens
from lookup_base.errors import InputError
from lookup_cli.chat.jinja import TemplateSource
from lookup_cli.chat.template import ChatTemplate
from lookup_cli.decoding.cost_curve import CostCurve
from lookup_cli.drafting.method import MAX_BRANCHES, MAX_DRAFT
from lookup_cli.drafting.settings import PLAIN, Speculation
from lookup_cli.engine.accounting import StepAccounting
from lookup_cli.engine.answer import Answer, Stopper
from lookup_cli.engine.draft_runner import DraftModelRunner
from lookup_cli.engine.drafters import Drafters
from lookup_cli.engine.forms import Forms
from lookup_cli.engine.head_runner import HeadRunner
from lookup_cli.engine.measuring import curve_path, load_curve, measure_curve, save_curve
from lookup_cli.engine.request import Request
from lookup_cli.engine.runner import Pricing, Runner
from lookup_cli.engine.scheduler import Scheduler, why_one_at_a_time
from lookup_cli.engine.sequence import Sequence
from lookup_cli.llama.context import Context
from lookup_cli.llama.exactness import LLAMA_ATTENTION
from lookup_cli.llama.gguf_model import GgufModel, file_identity
from lookup_cli.llama.head_context import HeadContext
from lookup_cli.llama.heads import HeadFacts, head_in
from lookup_cli.llama.native_context import dismiss_workers
from lookup_cli.llama.offloading import cache_room, cell_size
from lookup_cli.llama.recommended import Recommended
from lookup_cli.llama.sampling import Sampler
from lookup_cli.llama.settings import DEFAULT_CONTEXT, Engine, round_context
from lookup_cli.llama.tokenizer import Tokenizer

_DEFAULT_ANSWER = 1024
_LARGEST_FIXED = 32768
_DEFAULT_IDS = 64  # For slots and branches together.


class LoadedModel:
    """The weights, and one KV cache that all requests share. Any thread may use it."""

    def __init__(self, path: Path, engine: Engine, template: TemplateSource | None = None) -> None:
        self.engine = engine
        self.gguf = GgufModel(path, engine)
        self.tokenizer = Tokenizer(self.gguf)
        self.forms, self.recommended = Forms(self.tokenizer, template), Recommended(self.gguf)
        self.scheduler = Scheduler()
        self._size, self._num_ids = 0, _DEFAULT_IDS
        self._draft_runner: tuple[object, LoadedModel] | None = None
        self._head: tuple[object, HeadRunner] | None = None
        self._curve_path = curve_path(self.gguf, engine)
        self._curve = load_curve(self._curve_path)
        dismiss_workers()

    @property
    def template(self) -> ChatTemplate:
        return self.forms.template

    def start(
        self,
        prompt: Tokens,
        request: Request,
        answer: Answer,
        drafters: Drafters,
        speculation: Speculation = PLAIN,
        *,
        streams: bool = True,
    ) -> Sequence:
        """Hand a request to the scheduler. It runs when someone waits for it, or for another."""
        size = self.reserve(len(prompt), request.max_tokens, speculation.max_branches)
        curve = self.cost_curve() if speculation.method.reads_cost else self._curve
        # Plain decoding pays for nothing that only drafting needs.
        curve = None if speculation.spec_type == PLAIN.spec_type else curve
        answer.cost = 0.0 if curve else None
        # Tokens that are fed again must not take a step past what was asked for and is exact.
        exact = LLAMA_ATTENTION.largest_batch
        pricing = Pricing(curve, exact if speculation.max_nodes < exact else 2 * MAX_DRAFT)
        sampling = self.recommended.applied_to(request.sampling)
        constraint = self.forms.constraint(answer.form, request)
        sequence = Sequence(
            prompt,
            answer,
            sampler=Sampler(sampling, self.tokenizer, size, constraint, request.logit_bias),
            stopper=Stopper(self.tokenizer, request.stop, request.max_tokens, size - len(prompt)),
            drafters=drafters,
            accounting=StepAccounting(pricing, speculation),
            request=request,
            min_draft=speculation.draft_n_min or 0,
            streams=streams,
        )
        self.scheduler.submit(sequence)
        return sequence

    def fix_context(self) -> None:
        """Choose one size for good, since a KV cache that grows loses all that it holds."""
        if not self.engine.ctx_size:
            size = min(self.gguf.trained_context or DEFAULT_CONTEXT, _LARGEST_FIXED)
            while (
                size > DEFAULT_CONTEXT and 2 * size * cell_size(self.gguf.metadata) > cache_room()
            ):
                size //= 2
            self.engine = replace(self.engine, ctx_size=size)

    def allow_parallel(self, parallel: int) -> None:
        """Let that many requests run at once, or say why they cannot."""
        self.reserve(0, 0, 2 * parallel)
        self.scheduler.parallel = max(self.scheduler.parallel, parallel)
        with self.scheduler.alone():
            cause = why_one_at_a_time(self.runner.context)
        if parallel > 1 and cause:
            logging.getLogger("lookup").warning(f"Requests run one at a time: {cause}.")

    def draft_model(self, speculation: Speculation) -> DraftModelRunner | None:
        """Load its draft model or head, with a KV cache of its own. The last one is kept."""
        path = speculation.draft_model if speculation.uses_draft_model else None
        head = head_in(Path(path)) if path else self.gguf.head
        head = head if head and speculation.uses_head(head.kind, is_alone=head.is_alone) else None
        if not (path or head):
            return None
        batch_size = min(
            self.engine.batch_size, speculation.draft_batch_size or self.engine.batch_size
        )
        layers = speculation.draft_gpu_layers or "auto"
        engine = replace(self.engine, ctx_size=0, gpu_layers=layers, batch_size=batch_size)
        num_ids = (
            speculation.max_length * (speculation.draft_top_k or 1) if speculation.is_tree else 1
        )
        if head:
            return self._loaded_head(head, engine, min(max(num_ids, _DEFAULT_IDS), MAX_BRANCHES))
        scheduler, key = self.scheduler, (path, engine)
        with scheduler.alone():
            if self._draft_runner is None or self._draft_runner[0] != key:
                self._draft_runner = key, LoadedModel(Path(str(path)), engine)
            draft_runner = self._draft_runner[1]
            size = min(self.largest_context, draft_runner.gguf.trained_context or DEFAULT_CONTEXT)
            draft_runner.engine = replace(engine, ctx_size=size)
            draft_runner.reserve(0, 0, num_ids)
            curve = draft_runner.cost_curve() if speculation.method.reads_cost else None
        shared_size = min(draft_runner.tokenizer.size, self.tokenizer.size)
        return DraftModelRunner(
            draft_runner.runner, curve, shared_size, lambda: scheduler.most_at_once
        )

    def _loaded_head(self, facts: HeadFacts, engine: Engine, num_ids: int) -> HeadRunner:
        scheduler, key = self.scheduler, (file_identity(facts.path), engine, num_ids)
        with scheduler.alone():
            if self._head is None or self._head[0] != key:
                context = HeadContext(self.gguf, facts, engine, self.largest_context, num_ids)
                runner, path = Runner(context), curve_path(context.model, engine, facts.kind)
                if (curve := load_curve(path)) is None:
                    save_curve(path, curve := measure_curve(runner))
                shared_size = min(context.vocabulary_size, self.tokenizer.size)
                self._head = (
                    key,
                    HeadRunner(runner, curve, shared_size, lambda: scheduler.most_at_once),
                )
            return self._head[1]

    def cost_curve(self) -> CostCurve:
        if self._curve is None:
            self.reserve(1, 1)
            with self.scheduler.alone():
                self.scheduler.preempt_all()
                self._curve = self._curve or measure_curve(self.runner)
            self.save_curve()
        return self._curve

    def save_curve(self) -> None:
        """Keep the corrections that real steps have made, unless the machine is busy."""
        runner = self.scheduler.runner
        if self._curve and not (runner and runner.context.is_crowded):
            save_curve(self._curve_path, self._curve)

    @property
    def runner(self) -> Runner:
        assert self.scheduler.runner, "`reserve` comes first"
        return self.scheduler.runner

    @property
    def largest_context(self) -> int:
        return max(self._size, self.context_size())

    def context_size(self, num_prompt: int = 0, max_tokens: int = -1) -> int:
        """Return `-c`, or else the model's own size, up to 8,192 or what the request needs."""
        if self.engine.ctx_size:
            return round_context(self.engine.ctx_size)
        wanted = max(
            num_prompt + (max_tokens if max_tokens >= 0 else _DEFAULT_ANSWER), DEFAULT_CONTEXT
        )
        return round_context(min(wanted, self.gguf.trained_context or DEFAULT_CONTEXT))

    def reserve(self, num_prompt: int, max_tokens: int, num_ids: int = 1) -> int:
        """Make the KV cache large enough for a request, and return the context that it gets."""
        size, num_ids = self.context_size(num_prompt, max_tokens), min(num_ids, MAX_BRANCHES)
        if num_prompt >= size:
            raise InputError(
                f"the prompt has {num_prompt} tokens, which leaves no room in a context of {size}; "
                "raise -c, or shorten it"
            )
        if size > self._size or num_ids > self._num_ids:
            with self.scheduler.alone():
                self._enlarge(max(size, self._size), max(num_ids, self._num_ids))
        return size

    def _enlarge(self, size: int, num_ids: int) -> None:
        if (size, num_ids) == (self._size, self._num_ids):
            return  # Another thread has done it.
        self.scheduler.preempt_all()
        self.scheduler.runner = None  # Free the old cache before making a larger one.
        try:
            self.scheduler.runner = self._new_runner(size, num_ids)
            self._size, self._num_ids = size, num_ids
        finally:
            if self.scheduler.runner is None and self._size:  # The other requests go on.
                self.scheduler.runner = self._new_runner(self._size, self._num_ids)

    def _new_runner(self, size: int, num_ids: int) -> Runner:
        return Runner(
            Context(self.gguf, self.engine, size, 1 if self.gguf.is_recurrent else num_ids)
        )
