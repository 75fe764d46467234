"""Generation: a model, a drafter, and what they learn from one request to the next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cache_formats.atomic import check_writable
from cache_formats.dynamic import add_to_dynamic
from cache_formats.errors import UsageError
from cache_formats.jit import clock
from cache_formats.memory import History, Memory, Run
from cache_formats.tables import Tokens
from lookup_cli.decoding.loop import decode
from lookup_cli.drafting.catalog import EXACT_DRAFT, make_drafter
from lookup_cli.drafting.interfaces import Learner, common_prefix
from lookup_cli.drafting.settings import Speculation
from lookup_cli.jobs.generation import Answer, Chunk, Stopper, stream_answer
from lookup_cli.jobs.loaded_model import LoadedModel
from lookup_cli.jobs.sources import Sources, open_knowledge, read_references
from lookup_cli.model.sampling import Sampler
from lookup_cli.model.settings import Sampling


@dataclass(frozen=True, kw_only=True)
class Ask:
    """What is asked of one answer, besides its prompt."""

    max_tokens: int = -1  # Any negative number: until the end token or a full context.
    sampling: Sampling = Sampling()
    stop: Sequence[str] = ()


class Generation:
    """An answer under way. Iterate to stream it; `answer` holds what has come so far."""

    def __init__(self, answer: Answer, chunks: Iterator[Chunk]) -> None:
        self.answer = answer
        self._chunks = chunks

    def __iter__(self) -> Iterator[Chunk]:
        return self._chunks

    def finish(self) -> Answer:
        for _ in self._chunks:
            pass
        return self.answer


class Session:
    def __init__(self, model: LoadedModel, speculation: Speculation, sources: Sources) -> None:
        self.model = model
        self.speculation = speculation
        self._dynamic = sources.dynamic
        if sources.dynamic:
            check_writable(sources.dynamic)
        vocabulary = model.tokenizer.vocabulary if sources.has_caches else None
        references = read_references(sources.references, sources.reading, model.tokenizer)
        self._knowledge = replace(open_knowledge(sources, vocabulary), references=references)
        self._drafter = make_drafter(speculation, self._knowledge)
        self._unsaved: list[tuple[Tokens, Answer]] = []
        self._last: tuple[Tokens, Answer] = (np.empty(0, np.int32), Answer(0))

    def generate(self, prompt: Tokens, ask: Ask) -> Generation:
        if not len(prompt):
            raise UsageError("the prompt is empty, and this model adds no BOS token; give -p or -f")
        self.model.target_for(len(prompt), ask.max_tokens)
        answer = Answer(len(prompt))
        return Generation(answer, self._stream(prompt, ask, answer))

    def save(self) -> None:
        """Add the requests since the last save to the dynamic cache, if there is one."""
        self.model.save_curve()
        if self._dynamic and self._unsaved:
            runs = [Run(new, np.array(answer.tokens, np.int32)) for new, answer in self._unsaved]
            weights = self._drafter.learned_weights() if isinstance(self._drafter, Learner) else {}
            learned = Memory(History.of(runs), weights)
            add_to_dynamic(self._dynamic, learned, self.model.tokenizer.vocabulary)
            self._unsaved = []

    def _stream(self, prompt: Tokens, ask: Ask, answer: Answer) -> Iterator[Chunk]:
        tokenizer = self.model.tokenizer
        target = self.model.target_for(
            len(prompt), ask.max_tokens, measure=self.speculation.method.reads_cost
        )
        target.max_batch = 1 + max(self.speculation.max_nodes, EXACT_DRAFT)
        if self.speculation.spec_type == "none":
            target.curve = None  # Plain decoding pays for nothing that only drafting needs.
        answer.cost = 0.0 if target.curve else None
        size = target.context.size
        max_tokens = ask.max_tokens if ask.max_tokens >= 0 else size
        target.end = min(size, len(prompt) + max_tokens)
        target.sampler = Sampler(ask.sampling, tokenizer, size)
        self._record(prompt, answer)

        started = clock()
        target.sync(prompt)
        self._drafter.sync(prompt)
        answer.prompt_seconds = clock() - started

        stopper = Stopper(tokenizer, ask.stop, max_tokens, size - len(prompt))
        steps = decode(self._drafter, target, stopper, min_draft=self.speculation.draft_n_min or 0)
        yield from stream_answer(answer, steps, stopper)

    def _record(self, prompt: Tokens, answer: Answer) -> None:
        """Note the request for `save`. What it shares with the one before is counted once."""
        last_prompt, last_answer = self._last
        known = common_prefix(prompt, np.concatenate([last_prompt, last_answer.tokens]))
        self._last = (prompt, answer)
        if self._dynamic:
            self._unsaved.append((prompt[known:], answer))
