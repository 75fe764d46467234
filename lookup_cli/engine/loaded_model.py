"""A model that is ready to generate."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from lookup_cli.base.errors import ContextOverflowError
from lookup_cli.base.limits import parse_size
from lookup_cli.chat.templates.jinja import TemplateSource
from lookup_cli.chat.templates.template import ChatTemplate
from lookup_cli.engine.core import EngineCore
from lookup_cli.engine.draft_loader import DraftLoader, Translator, drafter_of
from lookup_cli.engine.prompts import tokenized
from lookup_cli.engine.request import Request
from lookup_cli.engine.scheduler import Scheduler
from lookup_cli.engine.structured_outputs import StructuredOutputs
from lookup_cli.kv.disk import DiskCache
from lookup_cli.kv.manager import KVManager
from lookup_cli.llama.attention_sizes import cell_size
from lookup_cli.llama.exactness import NEIGHBOURS, Exactness
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.gpus.placement import Needs, warn_if_idle
from lookup_cli.llama.machine import free_memory
from lookup_cli.llama.native_context import dismiss_workers
from lookup_cli.llama.sampling import recommended_by
from lookup_cli.llama.settings import (
    DEFAULT_CONTEXT,
    MAX_CONTEXT,
    SERVERS_CONTEXT,
    Engine,
    round_context,
)
from lookup_cli.llama.tokenizer import Tokenizer
from lookup_cli.spec.costs.curve import CostCurve
from lookup_cli.spec.costs.model import CostModel
from lookup_cli.spec.draft_files import common_tokens
from lookup_cli.spec.models.runner import DraftRunner
from lookup_cli.spec.runner import Runner
from lookup_cli.spec.settings import PLAIN, ModelledSeconds, Speculation

_DEFAULT_ANSWER = 1024
_log = logging.getLogger("lookup")


class LoadedModel:
    """The weights, one KV cache that all requests share, and its engine. Any thread may use it."""

    def __init__(
        self,
        path: Path,
        engine: Engine,
        template: TemplateSource | None = None,
        *,
        is_server: bool = False,
        speculation: Speculation = PLAIN,
        modelled: ModelledSeconds | None = None,
    ) -> None:
        """The GPUs keep room for the draft model of `speculation`.

        With `modelled` in place of the clock, drafts are the same in every run.
        """
        self.disk = None
        if engine.prompt_cache is not None:
            limit = parse_size("--prompt-cache-size", engine.prompt_cache_size)
            self.disk = DiskCache(Path(engine.prompt_cache), limit)
        warn_if_idle(engine)
        needs = Needs(
            SERVERS_CONTEXT if is_server else DEFAULT_CONTEXT, drafter_of(speculation, engine)
        )
        self.gguf = gguf = GgufModel(path, engine, needs=needs)
        self._trained = engine.stretched(gguf.trained_context)
        self.tokenizer = Tokenizer(gguf)
        self.forms, self.recommended = (
            StructuredOutputs(self.tokenizer, template),
            recommended_by(gguf),
        )
        if engine.ctx_size > self._trained > 0:
            _log.warning(
                f"-c {engine.ctx_size}: {gguf.name} was trained on {gguf.trained_context:,} "
                f"tokens, and may answer badly past {self._trained:,}."
            )
        if is_server and not engine.ctx_size:
            engine = replace(
                engine,
                ctx_size=gguf.backend.placement.context or _lasting_size(gguf, self._trained),
            )
        self.engine, self.costs = engine, CostModel(gguf, engine, modelled)
        wakeups: SimpleQueue[None] = SimpleQueue()
        wake, prefill_seconds = partial(wakeups.put, None), self.costs.curve.prefill_seconds
        self.kv = KVManager(
            gguf, engine, prefill_seconds, disk=self.disk, wake=wake, is_server=is_server
        )
        # Real text reads fewer experts in a step than random tokens do.
        sample = partial(common_tokens, self.tokenizer) if gguf.has_experts else None
        self.runner = Runner(self.kv, self.costs, sample)
        self.scheduler = Scheduler(self.kv, self.costs.curve)
        self.core = EngineCore(self.scheduler, self.runner, wakeups)
        self._draft_loader = DraftLoader(self.tokenizer, self.runner)
        dismiss_workers()

    @property
    def template(self) -> ChatTemplate:
        return self.forms.template

    def tokenized(self, request: Request, most: int = 0) -> Request:
        """A prompt must have fewer tokens than `most`, or by default than the context."""
        return tokenized(
            request, self.tokenizer, self.forms, most or self.context_size(MAX_CONTEXT)
        )

    def reserve_parallel(self, count: int) -> Exactness:
        """Make room for so many requests at once. Say if they cannot run so, or what it costs."""
        self._reserve(self.context_size(0, 0), count := min(count, self.engine.max_parallel), 1)
        kv = self.kv
        cause, exactness = self.core.call(lambda: (kv.why_one_at_a_time, kv.context.exactness))
        if count > 1 and cause:
            _log.warning(f"Requests run one at a time: {cause}.")
        elif count > 1 and not exactness.keeps_branches:
            _log.warning(f"Requests share steps, and {NEIGHBOURS.cause}; -np 1 avoids that.")
        return exactness if count == 1 or cause else exactness.beside_others()

    def draft_model(self, speculation: Speculation) -> tuple[DraftRunner | None, Translator | None]:
        """Return the draft model or head that `speculation` uses, if any."""
        if not (
            load := self._draft_loader.loader_for(speculation, self.engine, self.largest_context)
        ):
            return None, None
        self.reserve(1, 1)  # A head may attend to this model's KV cache.
        runner, translator = self.core.call(load)
        if speculation.method.reads_cost and not runner.runner.costs.curve.version:
            self.core.call(runner.measure)
        return runner, translator

    def measured_curve(self) -> CostCurve:
        if not self.costs.is_measured:
            self.reserve(1, 1)
            self.core.call(self.runner.measure)
        return self.costs.curve

    @property
    def largest_context(self) -> int:
        return max(self.kv.size, self.context_size())

    def context_size(self, num_prompt: int = 0, max_tokens: int = -1) -> int:
        """Return `-c`, or else the model's own size, up to 8,192 or what the request needs."""
        if self.engine.ctx_size:
            return round_context(self.engine.ctx_size)
        wanted = num_prompt + (max_tokens if max_tokens >= 0 else _DEFAULT_ANSWER)
        usual = self.gguf.backend.placement.context or DEFAULT_CONTEXT
        return round_context(min(max(wanted, usual), self._trained or DEFAULT_CONTEXT))

    def reserve(self, num_prompt: int, max_tokens: int, num_branches: int = 1) -> int:
        """Make the KV cache large enough for a request, and return the context that it gets."""
        if num_prompt >= (size := self.context_size(num_prompt, max_tokens)):
            raise ContextOverflowError("prompt", num_prompt, size)
        self._reserve(size, 1, num_branches)
        return size

    def _reserve(self, *needs: int) -> None:
        if not self.kv.has_room(*needs):
            self.core.call(partial(self.kv.reserve, *needs))


def _lasting_size(model: GgufModel, trained: int) -> int:
    """Choose one size of context for good, since a KV cache that grows loses all that it holds."""
    size = min(trained or DEFAULT_CONTEXT, SERVERS_CONTEXT)
    room = free_memory() - model.backend.mapped_size
    fitting = room // max(1, 2 * (model.backend.cell_size or cell_size(model.path)))
    while size > max(DEFAULT_CONTEXT, fitting):
        size //= 2
    return size
