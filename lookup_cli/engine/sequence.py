"""All that belongs to one request while it runs."""

import threading
from collections import deque
from collections.abc import Sequence as Ordered

import numpy as np

from cache_formats.tables import Tokens
from lookup_base.errors import InputError
from lookup_base.jit import clock
from lookup_cli.constraints.pruning import prune
from lookup_cli.decoding import loop
from lookup_cli.drafting.interfaces import Draft, Drafter, Predicting
from lookup_cli.engine.accounting import StepAccounting
from lookup_cli.engine.answer import Answer, Chunk, Stopper
from lookup_cli.engine.drafters import Drafters
from lookup_cli.engine.request import Request
from lookup_cli.engine.runner import Share
from lookup_cli.engine.sequence_kv import BatchPart, SequenceKV
from lookup_cli.engine.slots import Slots
from lookup_cli.llama.logits import NodeLogits, logprobs_of
from lookup_cli.llama.sampling import Sampler

_MAX_UNREAD = 256  # Tokens. Past these it waits for its reader.


class Sequence:
    """It holds a kv only while it runs, so giving way costs it nothing but time."""

    def __init__(
        self,
        prompt: Tokens,
        answer: Answer,
        *,
        sampler: Sampler,
        stopper: Stopper,
        drafters: Drafters,
        accounting: StepAccounting,
        request: Request,
        min_draft: int,
        streams: bool,
    ) -> None:
        self.answer, self.curve, self.tap = answer, accounting.curve, drafters.tap
        self._prompt, self._sampler, self._stopper = prompt, sampler, stopper
        self._drafters, self._accounting, self._min_draft = drafters, accounting, min_draft
        self._prediction, self._num_logprobs = request.prediction, request.num_logprobs
        self._end = len(prompt) + stopper.remaining
        self.chunks: deque[Chunk] | None = deque() if streams else None
        self.error: Exception | None = None
        self.is_cancelled = self.is_done = self.was_preempted = False
        self._reader = threading.get_ident()
        self._drafter: Drafter | None = None
        self.kv: SequenceKV | None = None
        self._started = self._decoding_since = 0.0

    @property
    def tokens(self) -> Tokens:
        return np.concatenate([self._prompt, np.array(self.answer.tokens, np.int32)])

    @property
    def has_started(self) -> bool:
        return self._drafter is not None

    @property
    def runs_unasked(self) -> bool:
        """Not so if its reader is far behind, or is this thread, which wants another just now."""
        if self.chunks is None:
            return True
        return self._reader != threading.get_ident() and len(self.chunks) < _MAX_UNREAD

    def note_reader(self) -> None:
        self._reader = threading.get_ident()

    def cancel(self) -> None:
        """Any thread may call this at any time. The next step frees what it holds."""
        self.is_cancelled = True

    def resume(self, slots: Slots, max_carried: int) -> None:
        is_new = self._drafter is None
        if is_new:
            self._started, self._drafter = clock(), self._drafters.take(self._prompt)
            if isinstance(self._drafter, Predicting):
                self._drafter.expect(self._prediction)
            self._drafter.sync(self._prompt)
        self.kv = SequenceKV(slots, self.tokens, max_carried, len(self.answer.tokens), tap=self.tap)
        self.was_preempted = not is_new
        if is_new:
            self.answer.n_evaluated = len(self._prompt) - self.kv.num_reused
            self.answer.exactness = slots.context.exactness
        self._note_if_read()

    def preempt(self) -> None:
        if kv := self.kv:
            self.kv = None
            kv.close()

    def finish(self, error: Exception | None = None) -> None:
        try:
            self.preempt()
            if drafter := self._drafter:
                self._drafter = None
                self._drafters.release(drafter, self.tokens)
        finally:
            self.error, self.is_done = error, True
            # Finished sequences are kept by the thousand, and these grow with the vocabulary.
            for name in ("_sampler", "_stopper", "_logits", "_proposal", "_accounting"):
                vars(self).pop(name, None)

    def note_prefilled(self, chunk: BatchPart) -> None:
        assert self.kv
        self.kv.note_prefilled(chunk)
        self._note_if_read()

    def propose(self, share: Share) -> BatchPart:
        assert self.kv and self._drafter
        limits = self._accounting.limits(self.kv, share, self._end)
        limits.rules = self._sampler.constraint
        self._proposal = loop.propose(self._drafter, self, limits, self._min_draft)
        self._accounting.note(self.kv, share, self._proposal.draft.size)
        return self.kv.stage(self._proposal.draft)

    def verify(self, logits: NodeLogits) -> None:
        assert self._drafter
        self._logits, stopper = logits, self._stopper
        step = loop.verify(self._drafter, self, self._proposal, logits, stopper)
        chunks = self.answer.add(step, stopper.take_texts(), clock() - self._decoding_since)
        self.answer.stop_reason = stopper.reason
        if self.chunks is not None:
            self.chunks += chunks
        if stopper.reason:
            self._accounting.close(self.answer)
            self.finish()

    # The rest is what the loop asks of its target.

    @property
    def num_refed(self) -> int:
        return self.kv.num_refed if self.kv else 0

    def prune(self, draft: Draft) -> None:
        if draft.size and (token := draft.tokens[: draft.size].max()) >= self._sampler.size:
            raise InputError(
                f"a cache gave token id {token}, which the model lacks; "
                "test it with `lookup inspect --check`"
            )
        if draft.size and self._sampler.constraint:
            prune(draft, self._sampler.constraint)

    def pick(self, node: int) -> int:
        token = self._sampler.pick(logits := self._logits.logits(node))
        if self._num_logprobs is not None:
            self.answer.logprobs.append(logprobs_of(logits, token, self._num_logprobs))
        return token

    def keep(self, path: Ordered[int], tokens: Ordered[int]) -> None:
        assert self.kv
        self.kv.keep(path, tokens)

    def _note_if_read(self) -> None:
        if self._decoding_since or (self.kv and self.kv.is_prefilling):
            return
        self._decoding_since = clock()
        self.answer.prompt_seconds = self._decoding_since - self._started
        if self._stopper.reason:  # No token was asked for.
            self.answer.stop_reason = self._stopper.reason
            self.finish()
