"""Generation: a model, a drafter, and what they learn from one request to the next."""

import logging
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from cache_formats.dynamic import add_to_dynamic
from cache_formats.learned import History, Learned, Run
from cache_formats.tables import NO_TOKENS, Tokens
from lookup_base.errors import UsageError
from lookup_base.jit import clock
from lookup_base.signals import uninterrupted
from lookup_cli.decoding.loop import decode
from lookup_cli.drafting.catalog import make_drafter
from lookup_cli.drafting.interfaces import Learner, common_prefix
from lookup_cli.drafting.settings import Speculation
from lookup_cli.engine.draft_files import DraftFiles, open_knowledge, read_references
from lookup_cli.engine.generation import Answer, Chunk, Stopper, stream_answer
from lookup_cli.engine.loaded_model import LoadedModel, Request
from lookup_cli.outputs import check_dynamic


@dataclass(frozen=True)
class Generation:
    """An answer under way. Iterate to stream it; `answer` holds what has come so far."""

    prompt: Tokens
    request: Request  # With the seed that is really used.
    answer: Answer
    chunks: Iterator[Chunk]

    def __iter__(self) -> Iterator[Chunk]:
        return self.chunks

    def finish(self) -> Answer:
        for _ in self.chunks:
            pass
        return self.answer


class Session:
    def __init__(
        self, model: LoadedModel, speculation: Speculation, files: DraftFiles, *, saves: bool = True
    ) -> None:
        self.model = model
        self._unsaved: list[tuple[Tokens, Answer, int]] = []  # With the answer's tokens saved.
        self._last: tuple[Tokens, Answer] = (NO_TOKENS, Answer(0))
        self.reconfigure(speculation, files)
        if files.dynamic and saves:
            check_dynamic(files.dynamic, files.references)

    def reconfigure(self, speculation: Speculation, files: DraftFiles) -> None:
        """Start a new drafter. If that fails, the old one stays."""
        tokenizer = self.model.tokenizer
        knowledge = open_knowledge(files, tokenizer.vocabulary if files.has_caches else None)
        references = read_references(files.references, files.reading, tokenizer)
        if speculation.is_tree and self.model.gguf.is_recurrent:
            logging.getLogger("lookup").warning(
                f"{self.model.gguf.name} has a running state, so it "
                "verifies a chain and not a tree."
            )
        knowledge = replace(
            knowledge, references=references, draft_model=self.model.draft_model(speculation)
        )
        self._drafter = make_drafter(speculation, knowledge)
        self.speculation, self.files = speculation, files

    def generate(self, prompt: Tokens, request: Request, *, num_known: int = 0) -> Generation:
        """`num_known` leading tokens of the prompt are in the dynamic cache already."""
        if not len(prompt):
            raise UsageError("the prompt is empty, and this model adds no BOS token; give -p or -f")
        self.model.target_for(len(prompt), request.max_tokens)
        request = request.seeded(secrets.randbelow(2**32 - 1))
        answer = Answer(
            len(prompt), structure=request.structure, kernels=self.model.gguf.backend.name
        )
        return Generation(prompt, request, answer, self._stream(prompt, request, answer, num_known))

    def warm_up(self) -> None:
        """Do what happens only once now, and not in the middle of the first answer."""
        scratch = Session(self.model, self.speculation, DraftFiles())
        scratch.generate(np.zeros(32, np.int32), Request(max_tokens=4)).finish()

    def save(self) -> None:
        """Add the requests since the last save to the dynamic cache, if there is one."""
        with uninterrupted():
            self.model.save_curve()
            if self.files.dynamic and self._unsaved:
                runs = [
                    Run(new, np.array(answer.tokens[saved:], np.int32))
                    for new, answer, saved in self._unsaved
                ]
                weights = (
                    self._drafter.learned_weights() if isinstance(self._drafter, Learner) else {}
                )
                learned = Learned(History.of(runs), weights)
                add_to_dynamic(self.files.dynamic, learned, self.model.tokenizer.vocabulary)
                last = self._unsaved[-1][1]
                self._unsaved = [] if last.stop_reason else [(NO_TOKENS, last, len(last.tokens))]

    def _stream(
        self, prompt: Tokens, request: Request, answer: Answer, num_known: int
    ) -> Iterator[Chunk]:
        target = self.model.start(len(prompt), request, self.speculation)
        answer.cost = 0.0 if target.curve else None
        answer.exactness = target.context.exactness
        self._record(prompt, answer, num_known)

        started = clock()
        target.sync(prompt)
        self._drafter.sync(prompt)
        answer.prompt_seconds = clock() - started
        answer.n_evaluated = len(prompt) - target.num_reused

        room, sampler = target.context.size - len(prompt), target.sampler
        stopper = Stopper(self.model.tokenizer, request.stop, request.max_tokens, room)
        steps = decode(self._drafter, target, stopper, min_draft=self.speculation.draft_n_min or 0)
        for chunk in stream_answer(answer, steps, stopper):
            yield chunk
            if target.sampler is not sampler and stopper.reason is None:
                raise UsageError("this generation cannot go on: its model has started another")

    def _record(self, prompt: Tokens, answer: Answer, num_known: int) -> None:
        """Note the request for `save`. What it shares with the one before is counted once."""
        last_prompt, last_answer = self._last
        shared = common_prefix(prompt, np.concatenate([last_prompt, last_answer.tokens]))
        self._last = (prompt, answer)
        if self.files.dynamic:
            self._unsaved.append((prompt[max(shared, num_known) :], answer, 0))
