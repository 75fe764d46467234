"""The door to generation: a model, a way to draft, and what is learned between requests."""

import functools
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cache_formats.dynamic import add_to_dynamic
from cache_formats.learned import History, Learned, Run
from cache_formats.packed import Packed
from cache_formats.tables import Tokens
from lookup_cli.base.drafts import ROOT, Drafter, StepLogits
from lookup_cli.base.threads import uninterrupted
from lookup_cli.engine.answer import Answer
from lookup_cli.engine.detokenizer import StopChecker
from lookup_cli.engine.drafters import DrafterPool, Preparation
from lookup_cli.engine.events import Token
from lookup_cli.engine.generation import Generation, Notify, OutputQueue
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import Request
from lookup_cli.engine.sequence import Sequence
from lookup_cli.llama import logits
from lookup_cli.llama.sampling import Sampler
from lookup_cli.overwrites import check_dynamic
from lookup_cli.spec.costs.pricing import Pricing
from lookup_cli.spec.draft_files import open_sources
from lookup_cli.spec.settings import PLAIN, DraftFiles, Speculation
from lookup_cli.spec.sources import DraftSources, PlainDrafter, RecentTexts, make_drafter


@dataclass
class _Entry:
    prompt: Tokens
    generated: list[int]  # The step thread appends to it.
    outputs: OutputQueue
    num_saved: int  # Of the prompt and the answer together.


class UnsavedHistory:
    """Saving needs nothing from the step thread, so it never delays a step or waits for one."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._recent = RecentTexts()

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add(self, prompt: Tokens, generated: list[int], outputs: OutputQueue, known: int) -> None:
        """`known` leading tokens of the prompt are in the dynamic cache already."""
        self._entries.append(_Entry(prompt, generated, outputs, known))

    def save(self, write: Callable[[History], None]) -> None:
        """Pass all that is new to `write`. If that fails, the next call passes it again."""
        entries, recent = list(self._entries), self._recent.copy()
        runs, unfinished = [], []
        for entry in entries:
            has_ended, prompt = entry.outputs.is_closed, entry.prompt
            text = np.concatenate([prompt, np.array(entry.generated[:], np.int32)])
            start = max(entry.num_saved, min(recent.add(text), len(prompt)))
            runs.append(Run(prompt[start:], text[max(start, len(prompt)) :]))
            if not has_ended:
                unfinished.append(_Entry(prompt, entry.generated, entry.outputs, len(text)))
        write(History.of(runs))
        self._entries[: len(entries)], self._recent = unfinished, recent


MAX_SALTS = 8  # The cache salts whose history is kept. The least recently used is forgotten.


class Session:
    def __init__(
        self,
        model: LoadedModel,
        speculation: Speculation,
        files: DraftFiles,
        *,
        saves: bool = True,
        background: bool = False,
        owner: str | None = None,
    ) -> None:
        """With `background=True`, `auto` loads on a thread while the model answers.

        `owner` is the tenant whose requests read the dynamic cache, and add to it.
        """
        self.model, self._owner = model, owner
        self._in_background = background and not model.costs.modelled
        self._history = UnsavedHistory()
        self._saving = threading.Lock()
        self.reconfigure(speculation, files)
        if files.dynamic and saves:
            check_dynamic(files.dynamic, files.references)

    def reconfigure(self, speculation: Speculation, files: DraftFiles) -> None:
        """Start new drafters. If that fails, the old ones stay."""
        sources = open_sources(files, self.model.tokenizer)
        if speculation.is_tree and not self.model.kv.kind.verifies_trees:
            logging.getLogger("lookup").warning(
                f"{self.model.gguf.name} has a recurrent state, so it verifies a chain, not a tree."
            )
        draft_runner, translator = self.model.draft_model(speculation)
        sources = replace(sources, draft_model=draft_runner)
        # Other methods' counts are compared with llama.cpp's, and so must not depend on timing.
        make, in_background = (
            _maker(speculation, sources),
            self._in_background and speculation.method.reads_cost,
        )
        cores = self.model.gguf.backend.free_cores
        usual = DrafterPool(make, Preparation(make, cores) if in_background else None)
        empty = Packed.empty()
        public = replace(sources, dynamic=empty, dynamic_tables=tuple, learned=Learned())
        self._drafters, self._draft_runner = usual, draft_runner
        self._salted_drafters = functools.lru_cache(MAX_SALTS)(
            lambda _scope: usual.beside(_maker(speculation, public), is_apart=False)
        )
        self._tenants_drafters = functools.cache(
            lambda _tenant: usual.beside(_maker(speculation, public), is_apart=True)
        )
        self.speculation, self.files, self._translator = speculation, files, translator

    def generate(
        self, request: Request, *, num_known: int = 0, drafters: DrafterPool | None = None
    ) -> Generation:
        """Tokenize and check the request. It runs once the result is started or iterated.

        `num_known` leading tokens of the prompt are in the dynamic cache already. `drafters`
        replaces the session's own.
        """
        request = self.model.tokenized(request).seeded()
        answer = Answer(
            len(request.prompt),
            structure=request.structure,
            form=self.model.forms.form(request.prompt_tokens, request),
            kernels=self.model.gguf.backend.name,
            seed=request.sampling.seed,
            own_source=self.speculation.source_name,
        )
        submit = functools.partial(self._submit, request, answer, num_known, drafters)
        return Generation(request, answer, submit)

    def warm_up(self) -> None:
        """Do what happens only once now, and not in the middle of the first answer."""
        preparation = self._drafters.preparation
        is_ready = not preparation or preparation.finish_unless_compiling()
        scratch = Session(self.model, self.speculation if is_ready else PLAIN, DraftFiles())
        request = Request(prompt=np.zeros(32, np.int32), max_tokens=4, cache_prompt=False)
        scratch.generate(request).finish()

    @property
    def has_unsaved(self) -> bool:
        return bool(self._history)

    def save(self) -> None:
        """Add the requests since the last save to the dynamic cache, if there is one."""
        with uninterrupted(), self._saving:
            self.model.costs.save()
            if self._history:
                self._history.save(self._write_dynamic)

    def _write_dynamic(self, history: History) -> None:
        assert self.files.dynamic, "history is kept only for a dynamic cache"
        learned = replace(self._drafters.learned(), history=history)
        add_to_dynamic(self.files.dynamic, learned, self.model.tokenizer.vocabulary)

    def _submit(
        self,
        request: Request,
        answer: Answer,
        num_known: int,
        drafters: DrafterPool | None,
        notify: Notify,
    ) -> OutputQueue:
        """Do the slow preparations on the caller's thread, and add the request to the engine."""
        model, speculation, pool = self.model, self.speculation, self._pool_for(request)
        size = model.reserve(answer.n_prompt, request.max_tokens, speculation.max_branches)
        sampling = request.sampling.over(model.recommended)
        constraint, room = model.forms.constraint(answer.form, request), size - answer.n_prompt
        sequence = Sequence(
            request,
            OutputQueue(notify, model.core.wake),
            model.kv,
            sampler=Sampler(
                sampling,
                model.tokenizer,
                size,
                constraint,
                request.logit_bias,
                request.prompt_tokens,
            ),
            constraint=constraint,
            stop_checker=StopChecker(model.tokenizer, request, answer.form, room),
            drafters=drafters or pool,
            pricing=Pricing(model.costs, speculation),
            min_draft=speculation.draft_n_min or 0,
            end_tokens=model.tokenizer.end_tokens,
            draft_runner=self._draft_runner,
            draft_prompt=self._translator.prompt_for(request) if self._translator else None,
        )
        if self.files.dynamic and pool is self._drafters:
            self._history.add(sequence.prompt, sequence.generated, sequence.outputs, num_known)
        model.core.add(sequence)
        return sequence.outputs

    def _pool_for(self, request: Request) -> DrafterPool:
        """A dynamic cache is there to be learned from, so its owner's requests share a history."""
        if request.cache_salt is not None:
            return self._salted_drafters(request.scope)
        if request.tenant == self._owner and (self.files.dynamic or not request.is_apart):
            return self._drafters
        return self._tenants_drafters(request.tenant)


def _maker(speculation: Speculation, sources: DraftSources) -> Callable[[], Drafter]:
    def make() -> Drafter:
        if speculation.spec_type != PLAIN.spec_type:
            logits.warm_up()
        return make_drafter(speculation, sources)

    return make


class _Comparer(PlainDrafter):
    """It sees each step's logits, and notes how far the expected token was behind."""

    def __init__(self, expected: list[int]) -> None:
        super().__init__(PLAIN, DraftSources())
        self._expected = iter(expected)
        self.gaps: list[float] = []

    def commit(self, tokens: Tokens, logits: StepLogits | None) -> None:
        assert logits is not None, "a model has logits"
        row = logits.logits(ROOT)
        self.gaps.append(float(row[tokens[0]] - row[next(self._expected)]))


def check_against_plain(model: LoadedModel, request: Request, tokens: list[int]) -> dict[str, Any]:
    """`request` must have the seed that gave `tokens`."""
    comparer = _Comparer(tokens)
    generation = Session(model, PLAIN, DraftFiles()).generate(
        replace(request, max_tokens=len(tokens)), drafters=DrafterPool(lambda: comparer)
    )
    plain_tokens = (event.id for event in generation if isinstance(event, Token))
    for position, (plain_token, token) in enumerate(zip(plain_tokens, tokens, strict=False)):
        if plain_token != token:
            generation.abort()
            return {
                "identical": False,
                "position": position,
                "token": token,
                "text": model.tokenizer.decode([token]),
                "plain_token": plain_token,
                "plain_text": model.tokenizer.decode([plain_token]),
                "logit_gap": comparer.gaps[position],
            }
    return {"identical": True}
