"""Loading a draft model or a head, with a KV cache of its own, and perhaps its own tokenizer."""

import contextlib
import importlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from cache_formats.support.errors import InputError
from cache_formats.tables import Tokens
from lookup_cli.engine.prompts import chat_text
from lookup_cli.engine.request import Request
from lookup_cli.engine.structured_outputs import StructuredOutputs
from lookup_cli.kv.kinds import Attention
from lookup_cli.kv.manager import KVManager
from lookup_cli.llama.gguf_model import GgufModel, file_identity
from lookup_cli.llama.gpus.placement import Needs
from lookup_cli.llama.head_context import HeadWeights
from lookup_cli.llama.heads.facts import HeadFacts, head_in
from lookup_cli.llama.placement_settings import MAX_DEVICES
from lookup_cli.llama.settings import (
    DEFAULT_CONTEXT,
    DEFAULT_PARALLEL,
    MAX_CONTEXT,
    Engine,
    round_context,
)
from lookup_cli.llama.tokenizer import Tokenizer
from lookup_cli.spec.costs.model import CostModel
from lookup_cli.spec.models.heads.base import HeadSetup
from lookup_cli.spec.models.runner import DraftRunner
from lookup_cli.spec.models.splitter import Splitter, Translation
from lookup_cli.spec.runner import Runner
from lookup_cli.spec.settings import Speculation


class Translator:
    def __init__(self, main: Tokenizer, own: Tokenizer) -> None:
        self._main, self._own, self._forms = main, own, StructuredOutputs(own, None)
        self.translation = Translation(splitter_of(main), splitter_of(own))

    def prompt_for(self, request: Request) -> Tokens:
        """Render a chat by the draft model's own template. Without one, it gets the same text."""
        if request.messages is not None and self._own.model.has_chat_template:
            with contextlib.suppress(InputError):
                chat = replace(request, prompt=request.messages, structure=None)
                return self._forms.template.tokenize(chat_text(chat, self._forms).text)
        tokens, opening = request.prompt_tokens, self._main.opening
        tokens = (
            tokens[len(opening) :] if np.array_equal(tokens[: len(opening)], opening) else tokens
        )
        text = self.translation.main.join(tokens.tolist())
        with contextlib.suppress(InputError):  # A run that is too long to tokenize.
            return np.concatenate([self._own.opening, self._own.encode(text)])
        return self._own.opening


def splitter_of(tokenizer: Tokenizer) -> Splitter:
    encode = partial(tokenizer.encode_inside, parse_special=False)
    return Splitter(tokenizer.pieces, tokenizer.control_tokens, encode)


def drafter_of(speculation: Speculation, engine: Engine) -> tuple[Path, Engine] | None:
    """Return the file of a draft model or a head, and the settings that it will load with."""
    if not (speculation.uses_draft_model and speculation.draft_model):
        return None
    return Path(speculation.draft_model), _engine_for(speculation, engine, None)


def _engine_for(speculation: Speculation, engine: Engine, head: HeadFacts | None) -> Engine:
    batch_size = min(engine.batch_size, speculation.draft_batch_size or engine.batch_size)
    # The main model has left its margin free beside a drafter, and has used a little of that.
    margins = ",".join(str(margin // 2 >> 20) for margin in engine.margins[:MAX_DEVICES])
    engine = engine.for_a_drafter(is_head=head is not None)
    engine = replace(
        engine, ctx_size=0, batch_size=batch_size, fit_target=margins, fit_ctx=MAX_CONTEXT
    )
    if head and head.kind.main_architecture:  # It reads the main model's KV cache.
        return engine
    return replace(
        engine,
        gpu_layers=speculation.draft_gpu_layers or "auto",
        devices=speculation.draft_devices or engine.devices,
        cache_type_k=speculation.draft_cache_type_k or engine.cache_type_k,
        cache_type_v=speculation.draft_cache_type_v or engine.cache_type_v,
    )


LoadedDrafter = tuple[DraftRunner, Translator | None]


class DraftLoader:
    """It keeps the last draft model and the last head, so that sessions share them."""

    def __init__(self, tokenizer: Tokenizer, main: Runner) -> None:
        self._main, self._kv, self._modelled = tokenizer, main.kv, main.costs.modelled
        self._model: tuple[object, Runner, Translator | None] | None = None
        self._head: tuple[object, DraftRunner] | None = None

    def loader_for(
        self, speculation: Speculation, engine: Engine, context_size: int
    ) -> Callable[[], LoadedDrafter] | None:
        """Return a function that loads what `speculation` needs, for the step thread to call."""
        path = speculation.draft_model if speculation.uses_draft_model else None
        head = head_in(Path(path)) if path else self._main.model.head
        head = head if head and speculation.uses_head(head.kind, is_alone=head.is_alone) else None
        engine = _engine_for(speculation, engine, head)
        width = (
            speculation.max_length * (speculation.draft_top_k or 1) if speculation.is_tree else 1
        )
        settings = engine, context_size, width
        if head:
            return partial(self._load_head, head, *settings)
        return partial(self._load_model, Path(path), *settings) if path else None

    def _load_model(self, path: Path, engine: Engine, size: int, width: int) -> LoadedDrafter:
        key = file_identity(path), engine
        if self._model is None or self._model[0] != key:
            model, main = GgufModel(path, engine, is_draft=True, needs=Needs(size)), self._main
            own, costs = Tokenizer(model), CostModel(model, engine, self._modelled, is_draft=True)
            is_sibling = own.vocabulary.fingerprint == main.vocabulary.fingerprint
            kv = KVManager(model, engine, costs.curve.prefill_seconds, main=self._kv)
            self._model = key, Runner(kv, costs), None if is_sibling else Translator(main, own)
        _, runner, translator = self._model
        trained = runner.kv.model.trained_context or DEFAULT_CONTEXT
        runner.kv.reserve(round_context(min(size, trained)), DEFAULT_PARALLEL, width)
        translation = translator.translation if translator else None
        return DraftRunner(runner, self._main.size, translation), translator

    def _load_head(self, facts: HeadFacts, engine: Engine, size: int, width: int) -> LoadedDrafter:
        key = file_identity(facts.path), engine, (num_ids := Attention.num_ids(1, width))
        if self._head is None or self._head[0] != key:
            file, name = facts.kind.runner.split(".")
            make = getattr(importlib.import_module(f"lookup_cli.spec.models.heads.{file}"), name)
            weights = HeadWeights(self._main.model, facts, engine)
            costs = CostModel(weights.model, engine, self._modelled, is_draft=True)
            self._head = key, make(HeadSetup(weights, self._kv, costs, size, num_ids))
        return self._head[1], None
