"""Generation: a model, a way to draft, and what is learned from one request to the next."""

import logging
import secrets
import threading
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace

import numpy as np

from cache_formats.dynamic import add_to_dynamic
from cache_formats.learned import History, Learned, Run
from cache_formats.tables import NO_TOKENS, Tokens
from lookup_base.errors import UsageError
from lookup_base.signals import uninterrupted
from lookup_cli.drafting.interfaces import Learner, common_prefix
from lookup_cli.drafting.settings import PLAIN, Speculation, make_drafter
from lookup_cli.engine.answer import Answer, Chunk
from lookup_cli.engine.draft_files import DraftFiles, open_knowledge
from lookup_cli.engine.drafters import Drafters
from lookup_cli.engine.head_runner import HeadRunner
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import Request
from lookup_cli.engine.sequence import Sequence
from lookup_cli.llama import logits
from lookup_cli.outputs import check_dynamic


@dataclass(frozen=True)
class Generation:
    """An answer under way. Iterate to stream it; `answer` holds what has come so far."""

    prompt: Tokens
    request: Request  # With the seed that is really used.
    answer: Answer
    chunks: Generator[Chunk, None, None]

    def __iter__(self) -> Iterator[Chunk]:
        return self.chunks

    def finish(self) -> Answer:
        for _ in self.chunks:
            pass
        return self.answer


@dataclass
class _Unsaved:
    prompt: Tokens  # The part that is new.
    sequence: Sequence
    num_saved: int = 0  # Of its answer's tokens.


class Session:
    def __init__(
        self, model: LoadedModel, speculation: Speculation, files: DraftFiles, *, saves: bool = True
    ) -> None:
        self.model = model
        self._unsaved: list[_Unsaved] = []
        self._last: tuple[Tokens, Answer] = (NO_TOKENS, Answer(0))
        self._saving = threading.Lock()
        self.reconfigure(speculation, files)
        if files.dynamic and saves:
            check_dynamic(files.dynamic, files.references)

    def reconfigure(self, speculation: Speculation, files: DraftFiles) -> None:
        """Start new drafters. If that fails, the old ones stay."""
        knowledge = open_knowledge(files, self.model.tokenizer)
        if speculation.is_tree and self.model.gguf.is_recurrent:
            logging.getLogger("lookup").warning(
                f"{self.model.gguf.name} has a recurrent state, so it verifies a chain, not a tree."
            )
        knowledge = replace(
            knowledge, draft_model=(draft_runner := self.model.draft_model(speculation))
        )
        if speculation.spec_type != PLAIN.spec_type:
            logits.warm_up()
        tap = draft_runner.tap if isinstance(draft_runner, HeadRunner) else None
        self._drafters = Drafters(lambda: make_drafter(speculation, knowledge), tap)
        self.speculation, self.files = speculation, files

    def generate(self, prompt: Tokens, request: Request, *, num_known: int = 0) -> Generation:
        """`num_known` leading tokens of the prompt are in the dynamic cache already."""
        request, answer = self._prepare(prompt, request)

        def stream() -> Generator[Chunk, None, None]:
            sequence = self._start(prompt, request, answer, num_known, streams=True)
            yield from self.model.scheduler.chunks(sequence)

        return Generation(prompt, request, answer, stream())

    def submit(self, prompt: Tokens, request: Request) -> tuple[Request, Sequence]:
        """Start an answer that nobody streams. It comes with the seed that is really used."""
        request, answer = self._prepare(prompt, request)
        return request, self._start(prompt, request, answer, 0, streams=False)

    def warm_up(self) -> None:
        """Do what happens only once now, and not in the middle of the first answer."""
        scratch = Session(self.model, self.speculation, DraftFiles())
        scratch.generate(np.zeros(32, np.int32), Request(max_tokens=4)).finish()

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    def save(self) -> None:
        """Add the requests since the last save to the dynamic cache, if there is one."""
        with uninterrupted(), self._saving:
            self.model.save_curve()
            if not (self.files.dynamic and (entries := list(self._unsaved))):
                return
            with self.model.scheduler.alone():
                have_ended = [e.sequence.is_done or e.sequence.is_cancelled for e in entries]
                answers = [
                    np.array(e.sequence.answer.tokens[e.num_saved :], np.int32) for e in entries
                ]
                first = self._drafters.first
                learned = first.learned() if isinstance(first, Learner) else Learned()
            runs = [Run(e.prompt, new) for e, new in zip(entries, answers, strict=True)]
            learned = replace(learned, history=History.of(runs))
            add_to_dynamic(self.files.dynamic, learned, self.model.tokenizer.vocabulary)
            self._unsaved[: len(entries)] = [
                _Unsaved(NO_TOKENS, entry.sequence, entry.num_saved + len(new))
                for entry, new, has_ended in zip(entries, answers, have_ended, strict=True)
                if not has_ended
            ]

    def _prepare(self, prompt: Tokens, request: Request) -> tuple[Request, Answer]:
        if not len(prompt):
            raise UsageError("the prompt is empty, and this model adds no BOS token; give -p or -f")
        self.model.reserve(len(prompt), request.max_tokens)
        answer = Answer(
            len(prompt),
            structure=request.structure,
            form=self.model.forms.form(prompt, request),
            kernels=self.model.gguf.backend.name,
            own_source=self.speculation.source_name,
        )
        return request.seeded(secrets.randbelow(2**32 - 1)), answer

    def _start(
        self, prompt: Tokens, request: Request, answer: Answer, num_known: int, *, streams: bool
    ) -> Sequence:
        sequence = self.model.start(
            prompt, request, answer, self._drafters, self.speculation, streams=streams
        )
        if self.files.dynamic:  # What it shares with the request before is counted once.
            last_prompt, last_answer = self._last
            shared = common_prefix(prompt, np.concatenate([last_prompt, last_answer.tokens]))
            self._last = (prompt, answer)
            self._unsaved.append(_Unsaved(prompt[max(shared, num_known) :], sequence))
        return sequence
