"""Loading a draft model or a head, with a KV cache of its own."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from lookup_cli.engine.scheduler import Scheduler
from lookup_cli.engine.translator import Translator
from lookup_cli.kv.kinds import recurrent_context
from lookup_cli.kv.slots import DEFAULT_IDS
from lookup_cli.kv.store import KVStore
from lookup_cli.llama.context import Context
from lookup_cli.llama.gguf_model import GgufModel, file_identity
from lookup_cli.llama.heads.context import HeadWeights
from lookup_cli.llama.heads.facts import HeadFacts, head_in
from lookup_cli.llama.settings import DEFAULT_CONTEXT, DEFAULT_PARALLEL, Engine, round_context
from lookup_cli.llama.tokenizer import Tokenizer
from lookup_cli.spec.catalog import MAX_BRANCHES
from lookup_cli.spec.models.heads.base import Setting
from lookup_cli.spec.models.runner import DraftModelRunner, DraftRunner
from lookup_cli.spec.runner import Runner
from lookup_cli.spec.settings import Speculation


class DraftLoader:
    """It keeps the last draft model and the last head, so that sessions share them."""

    def __init__(self, main: Tokenizer, scheduler: Scheduler) -> None:
        self._main, self._scheduler = main, scheduler
        self._num_users = lambda: scheduler.most_at_once
        self._model: tuple[object, GgufModel, Translator | None] | None = None
        self._runner: DraftModelRunner | None = None
        self._num_ids = 0
        self._head: tuple[object, DraftRunner] | None = None

    def loader_for(
        self, speculation: Speculation, engine: Engine, context_size: int
    ) -> Callable[[], DraftRunner] | None:
        """Return a function that loads what `speculation` needs, for the step thread to call."""
        path = speculation.draft_model if speculation.uses_draft_model else None
        head = head_in(Path(path)) if path else self._main.model.head
        batch_size = min(engine.batch_size, speculation.draft_batch_size or engine.batch_size)
        # A head that reads the main model's KV cache must run where that is.
        is_beside = head and head.kind.main_architecture
        layers = engine.gpu_layers if is_beside else speculation.draft_gpu_layers or "auto"
        engine = replace(engine, ctx_size=0, gpu_layers=layers, batch_size=batch_size)
        width = (
            speculation.max_length * (speculation.draft_top_k or 1) if speculation.is_tree else 1
        )
        settings = engine, context_size, min(max(width, DEFAULT_IDS), MAX_BRANCHES)
        if head and speculation.uses_head(head.kind, is_alone=head.is_alone):
            load = partial(self._load_head, head, *settings)
            return partial(_priced, load, speculation)
        if path:
            return partial(_priced, partial(self._load_model, Path(path), *settings), speculation)
        return None

    def _load_model(self, path: Path, engine: Engine, size: int, num_ids: int) -> DraftModelRunner:
        key = file_identity(path), engine
        if self._model is None or self._model[0] != key:
            model, main = GgufModel(path, engine, is_draft=True), self._main
            own = Tokenizer(model)
            is_sibling = own.vocabulary.fingerprint == main.vocabulary.fingerprint
            self._model = key, model, None if is_sibling else Translator(main, own)
            self._runner = None
        _, model, translator = self._model
        size = round_context(min(size, model.trained_context or DEFAULT_CONTEXT))
        if self._runner is None or size > self._runner.context_size or num_ids > self._num_ids:
            if model.is_recurrent:  # Its drafts grow over several passes, which no snapshot undoes.
                context = recurrent_context(model, engine, size, DEFAULT_PARALLEL, 0)
                runner = Runner(context, KVStore(context, engine))
            else:
                runner = Runner(Context(model, engine, size, num_ids))
            self._runner = DraftModelRunner(runner, self._main.size, self._num_users, translator)
            self._num_ids = num_ids
        return self._runner

    def _load_head(self, facts: HeadFacts, engine: Engine, size: int, num_ids: int) -> DraftRunner:
        key = file_identity(facts.path), engine, num_ids
        if self._head is None or self._head[0] != key:
            file, name = facts.kind.runner.split(".")
            make = getattr(importlib.import_module(f"lookup_cli.spec.models.heads.{file}"), name)
            weights = HeadWeights(self._main.model, facts, engine)
            setting = Setting(weights, self._scheduler, self._main.size, size, num_ids)
            self._head = key, make(setting)
        return self._head[1]


def _priced(load: Callable[[], DraftRunner], speculation: Speculation) -> DraftRunner:
    runner = load()
    if speculation.method.reads_cost and not runner.costs.pricing.curve:
        runner.costs.measure()
    return runner
