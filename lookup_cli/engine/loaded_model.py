"""A model that is ready to generate."""

import logging
from dataclasses import replace
from pathlib import Path

from lookup_cli.base.limits import parse_size
from lookup_cli.chat.templates.jinja import TemplateSource
from lookup_cli.chat.templates.template import ChatTemplate
from lookup_cli.engine.core import EngineCore
from lookup_cli.engine.draft_loader import DraftLoader
from lookup_cli.engine.prompts import ContextOverflowError, tokenized
from lookup_cli.engine.request import Request
from lookup_cli.engine.scheduler import Scheduler
from lookup_cli.engine.structured_outputs import Forms
from lookup_cli.kv.disk import DiskCache
from lookup_cli.kv.kinds import recurrent_context
from lookup_cli.kv.slots import DEFAULT_IDS
from lookup_cli.kv.store import KVStore
from lookup_cli.llama.context import Context
from lookup_cli.llama.exactness import NEIGHBOURS
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.native_context import dismiss_workers
from lookup_cli.llama.offloading import cache_room, cell_size
from lookup_cli.llama.sampling import Recommended
from lookup_cli.llama.settings import DEFAULT_CONTEXT, MAX_CONTEXT, Engine, round_context
from lookup_cli.llama.tokenizer import Tokenizer
from lookup_cli.spec.catalog import MAX_BRANCHES
from lookup_cli.spec.costs.curve import CostCurve
from lookup_cli.spec.costs.measuring import StoredCurve
from lookup_cli.spec.models.runner import DraftRunner
from lookup_cli.spec.runner import Runner
from lookup_cli.spec.settings import PLAIN, Speculation

_DEFAULT_ANSWER = 1024
_LARGEST_FIXED = 32768


class LoadedModel:
    """The weights, one KV cache that all requests share, and its engine. Any thread may use it."""

    def __init__(self, path: Path, engine: Engine, template: TemplateSource | None = None) -> None:
        self.engine = engine
        self.disk = None
        if engine.prompt_cache is not None:
            limit = parse_size("--prompt-cache-size", engine.prompt_cache_size)
            self.disk = DiskCache(Path(engine.prompt_cache), limit)
        self.gguf = GgufModel(path, engine)
        self.tokenizer = Tokenizer(self.gguf)
        self.forms, self.recommended = Forms(self.tokenizer, template), Recommended(self.gguf)
        self.scheduler = Scheduler()
        self.core = EngineCore(self.scheduler)
        if engine.ctx_size > (trained := self.gguf.trained_context) > 0:
            logging.getLogger("lookup").warning(
                f"-c {engine.ctx_size}: {self.gguf.name} was trained on {trained:,} tokens, "
                "and may answer badly past them."
            )
        self._size, self._num_ids = 0, 1 if self.gguf.is_recurrent else DEFAULT_IDS
        self._draft_loader = DraftLoader(self.tokenizer, self.scheduler)
        self._curve = StoredCurve(self.gguf, engine)
        dismiss_workers()

    @property
    def template(self) -> ChatTemplate:
        return self.forms.template

    def tokenized(self, request: Request, most: int = 0) -> Request:
        """A prompt must have fewer tokens than `most`, or by default than the context."""
        return tokenized(
            request, self.tokenizer, self.forms, most or self.context_size(MAX_CONTEXT)
        )

    def fix_context(self) -> None:
        """Choose one size for good, since a KV cache that grows loses all that it holds."""
        if not self.engine.ctx_size:
            size = min(self.gguf.trained_context or DEFAULT_CONTEXT, _LARGEST_FIXED)
            backend = self.gguf.backend
            room = cache_room() - backend.mapped_size
            fitting = room // max(1, 2 * (backend.cell_size or cell_size(self.gguf.path)))
            while size > max(DEFAULT_CONTEXT, fitting):
                size //= 2
            self.engine = replace(self.engine, ctx_size=size)

    def allow_parallel(self, parallel: int, *, is_chosen: bool = False) -> None:
        """Let that many requests run at once, and say if they cannot, or what it costs."""
        scheduler, log = self.scheduler, logging.getLogger("lookup")
        self._reserve(self.context_size(0, 0), parallel * (1 if self.gguf.is_recurrent else 2))
        scheduler.parallel = max(scheduler.parallel, parallel)
        scheduler.is_parallel_chosen |= is_chosen and parallel > 1
        cause, exactness = self.core.call(
            lambda: (scheduler.why_one_at_a_time, self.runner.context.exactness)
        )
        if parallel > 1 and cause:
            log.warning(f"Requests run one at a time: {cause}.")
        elif parallel > 1 and not exactness.keeps_branches:
            log.warning(f"Requests share steps, and {NEIGHBOURS.cause}; -np 1 avoids that.")

    def draft_model(self, speculation: Speculation) -> DraftRunner | None:
        """Return the draft model or head that `speculation` uses, if any."""
        load = self._draft_loader.loader_for(speculation, self.engine, self.largest_context)
        if load:
            self.reserve(1, 1)  # A head may attend to this model's KV cache.
        return self.core.call(load) if load else None

    def curve_for(self, speculation: Speculation, *, measures: bool = True) -> CostCurve | None:
        """Return the cost curve for its drafts. One that they depend on is measured, or guessed."""
        if speculation.spec_type == PLAIN.spec_type:
            return None
        if not speculation.method.reads_cost:
            return self._curve.known
        return self.cost_curve() if measures else self._curve.known_or_guessed()

    def cost_curve(self) -> CostCurve:
        def measure() -> CostCurve:
            self.scheduler.preempt_all()
            return self._curve.get(self.runner)

        if self._curve.known:
            return self._curve.known
        self.reserve(1, 1)
        return self.core.call(measure)

    def save_curve(self) -> None:
        self._curve.save()

    @property
    def runner(self) -> Runner:
        """For the step thread, once a context has been reserved."""
        return self.scheduler.runner

    @property
    def largest_context(self) -> int:
        return max(self._size, self.context_size())

    def context_size(self, num_prompt: int = 0, max_tokens: int = -1) -> int:
        """Return `-c`, or else the model's own size, up to 8,192 or what the request needs."""
        if self.engine.ctx_size:
            return round_context(self.engine.ctx_size)
        wanted = num_prompt + (max_tokens if max_tokens >= 0 else _DEFAULT_ANSWER)
        trained = self.gguf.trained_context or DEFAULT_CONTEXT
        return round_context(min(max(wanted, DEFAULT_CONTEXT), trained))

    def reserve(self, num_prompt: int, max_tokens: int, num_ids: int = 1) -> int:
        """Make the KV cache large enough for a request, and return the context that it gets."""
        if num_prompt >= (size := self.context_size(num_prompt, max_tokens)):
            raise ContextOverflowError("prompt", num_prompt, size)
        self._reserve(size, 1 if self.gguf.is_recurrent else num_ids)  # It verifies only chains.
        return size

    def _reserve(self, size: int, num_ids: int) -> None:
        num_ids = min(num_ids, MAX_BRANCHES)
        if size > self._size or num_ids > self._num_ids:
            self.core.call(
                lambda: self._enlarge(max(size, self._size), max(num_ids, self._num_ids))
            )

    def _enlarge(self, size: int, num_ids: int) -> None:
        if (size, num_ids) == (self._size, self._num_ids):
            return  # Another request has just done it.
        self.scheduler.replace_runner(None)  # Free the old cache before making a larger one.
        try:
            self._make_runner(size, num_ids)
        except BaseException:
            if self._size:  # The other requests go on.
                self._make_runner(self._size, self._num_ids)
            raise

    def _make_runner(self, size: int, num_ids: int) -> None:
        make = recurrent_context if self.gguf.is_recurrent else Context
        context = make(self.gguf, self.engine, size, num_ids)
        store = KVStore(context, self.engine, self.disk, self.core.wake)
        self.scheduler.replace_runner(Runner(context, store))
        self._size, self._num_ids = size, num_ids
