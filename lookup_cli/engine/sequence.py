"""A request inside the engine: its tokens, its sampler and drafter, and its halves of a step."""

import logging
from collections.abc import Sequence as Ordered

import numpy as np

from cache_formats.support.errors import EngineError, InputError
from cache_formats.support.jit import clock
from cache_formats.tables import Tokens
from lookup_cli.base.drafts import Draft, Drafter, Predicting, Translating
from lookup_cli.constraints.stepping import MeteredConstraint, prune
from lookup_cli.engine.detokenizer import StopChecker
from lookup_cli.engine.drafters import DrafterPool
from lookup_cli.engine.events import Failure, Finish, Progress, PromptLogprobs
from lookup_cli.engine.generation import Decoded, OutputQueue
from lookup_cli.engine.request import Request
from lookup_cli.kv.manager import KVManager
from lookup_cli.kv.sequence import BatchPart, SequenceKV, Share
from lookup_cli.kv.slot import Reader
from lookup_cli.llama.logits import Logprobs, NodeLogits, logprobs_of
from lookup_cli.llama.sampling import Sampler
from lookup_cli.spec import loop
from lookup_cli.spec.costs.passes import Proposed
from lookup_cli.spec.costs.pricing import Pricing
from lookup_cli.spec.models.runner import DraftRunner
from lookup_cli.spec.settings import PLAIN
from lookup_cli.spec.sources import DraftSources, PlainDrafter

_SCORED_CHUNK = 64  # Each of its tokens takes a row of logits.
_SHORT_PROMPT = 256
_log = logging.getLogger("lookup")
_NO_DRAFTS = PlainDrafter(PLAIN, DraftSources())


class Sequence:
    """It holds cells of the KV cache only while it runs, so preemption costs it only time."""

    def __init__(
        self,
        request: Request,
        outputs: OutputQueue,
        manager: KVManager,
        *,
        sampler: Sampler,
        constraint: MeteredConstraint | None,
        stop_checker: StopChecker,
        drafters: DrafterPool,
        pricing: Pricing,
        min_draft: int,
        end_tokens: Ordered[int],
        draft_runner: DraftRunner | None = None,
        draft_prompt: Tokens | None = None,
    ) -> None:
        self._request, self.outputs, self._draft_prompt = request, outputs, draft_prompt
        self._sampler, self._constraint, self._stop_checker = sampler, constraint, stop_checker
        self._drafters, self._pricing, self._min_draft = drafters, pricing, min_draft
        self.prompt, self.priority = request.prompt_tokens, request.priority
        self._manager, self._draft_runner = manager, draft_runner
        self.tap = draft_runner.tap if draft_runner else None
        self.reader = Reader(
            request.scope,
            shares=request.cache_prompt and not request.scores_prompt,
            is_apart=request.keeps_apart,
            end_tokens=end_tokens,
            is_chat=request.is_whole_chat,
            whole_texts=[self.prompt],
        )
        self.generated: list[int] = []
        self.kv: SequenceKV | None = None
        self.is_finished = self.was_preempted = self._has_begun_prefill = False
        # For the scheduler.
        self.most_new_tokens = stop_checker.remaining
        self._num_held = 0  # Its tokens in the KV cache, when it was last preempted.
        self.num_lost = 0  # Those of them that it had to prefill again.
        self.deferred_until = 0.0
        self._drafter: Drafter | None = None  # Until the pool has one.
        self._logprobs: list[Logprobs] = []
        self._num_cached = self._num_common = self._num_scored = 0
        self._acceptance = 0.5  # Of its latest drafted tokens.
        self._started = self._decoding_since = 0.0

    @property
    def tokens(self) -> Tokens:
        return np.concatenate([self.prompt, np.array(self.generated, np.int32)])

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.generated)

    @property
    def num_unread(self) -> int:
        """The tokens that its prefill has yet to read."""
        if self.kv:
            return len(self.kv.pending) * self.kv.is_prefilling
        return max(0, len(self.prompt) - 1 - self._num_held)

    @property
    def has_started(self) -> bool:
        return bool(self._started)

    def take_grammar_seconds(self) -> float:
        """Return the time that the request's grammar or schema has taken since the last call."""
        return self._constraint.take_seconds() if self._constraint else 0.0

    def may_reuse(self, other: "Sequence") -> bool:
        """Whether this request may share a prefix with `other` in the KV cache."""
        return self.reader.shares_with(other.reader) and self.tap in (None, other.tap)

    def resume(self, max_carried: int) -> None:
        """Take a slot with the longest cached prefix, at the start or after a preemption."""
        self.was_preempted = self.has_started
        self._started = self._started or clock()
        self._ready_drafter()
        if not self.was_preempted and _log.isEnabledFor(logging.DEBUG):
            self._num_common = self._manager.num_common(self.prompt, self.tap, self.reader)
        self.kv = self._manager.acquire(
            self.tokens,
            self.reader,
            self.tap,
            max_carried=1 if self._request.scores_prompt else max_carried,
            num_answered=len(self.generated),
            preempt=self.preempt,
        )
        self._note_cached()

    def restore(self) -> bool:
        """Return whether the KV store had more of the prompt ready."""
        assert self.kv
        has_restored = self.kv.restore()
        self._note_cached()
        return has_restored

    def preempt(self) -> None:
        """Release the slot. Its cells stay cached, and move to memory if others need the room."""
        if self.kv:
            self._num_held = self.length - len(self.kv.pending)
            self._release(is_paused=True)

    def _release(self, *, is_paused: bool = False) -> None:
        if kv := self.kv:
            self.kv = None
            self._manager.release(kv, is_paused=is_paused)

    def finish(self, error: BaseException | None = None) -> None:
        """Release all that the request holds, and send its last event."""
        self.reader.end(self.tokens if self._stop_checker.reason else None)
        self._release()
        drafter, self._drafter = self._drafter, None
        try:
            if drafter and isinstance(error, InputError | None):  # A bug may have broken it.
                self._drafters.release(drafter, self._request, self.tokens)
        except Exception as failure:
            error = failure
        if error:
            self.outputs.put(Failure(error))
        elif reason := self._stop_checker.reason:
            cost, why_no_draft = self._pricing.summarize(len(self.prompt))
            if why_no_draft and not drafter:
                why_no_draft = "the answer ended before the drafter was ready"
            self.outputs.put(Finish(reason, self._stop_checker.stop_string, cost, why_no_draft))
        self.is_finished = True

    def next_chunk(self, most: int) -> BatchPart:
        assert self.kv
        if not self._request.scores_prompt or self.generated:
            return self.kv.next_chunk(most)
        chunk = self.kv.next_chunk(min(most, _SCORED_CHUNK))
        return chunk._replace(num_outputs=len(chunk.tokens), first_node=chunk.length)

    def note_prefilled(self, chunk: BatchPart, logits: NodeLogits) -> None:
        assert self.kv
        count = self._request.num_logprobs or 0
        # After a preemption, some of these places may have been scored already.
        if places := range(self._num_scored, chunk.num_held if chunk.num_outputs else 0):
            scores = [logprobs_of(logits.logits(at), self.prompt[at + 1], count) for at in places]
            self.outputs.put(PromptLogprobs(scores))
            self._num_scored = places.stop
        self.kv.note_prefilled(chunk)
        self._report_progress()

    def propose(self, share: Share) -> Proposed:
        """Draft as many tokens as pay within `share`."""
        assert self.kv
        limits = self._pricing.limits(self.kv, share, len(self.prompt) + self.most_new_tokens)
        limits.rules = self._constraint
        if self._draft_runner:
            self._draft_runner.reader = self.reader
        self._proposal = loop.propose(self._ready_drafter(), self, limits, self._min_draft)
        draft, reads_cost = self._proposal.draft, self._pricing.reads_cost
        probs = (
            draft.probs[: draft.size].tolist() if reads_cost else [self._acceptance] * draft.size
        )
        is_fixed = self._min_draft > 1 or not reads_cost
        return Proposed(len(self.kv.pending), sorted(probs, reverse=True), self.length, is_fixed)

    def stage(self, share: Share, num_drafted: int) -> BatchPart:
        """Return this request's part of a batch, with so many of the draft's likeliest nodes."""
        assert self.kv
        self._proposal.draft.keep_likeliest(num_drafted)
        self._pricing.note(self.kv, share, num_drafted)
        return self.kv.stage(self._proposal.draft)

    def verify(self, logits: NodeLogits) -> None:
        """Accept the drafted tokens that the model picks too, and send them with its next one."""
        assert self.kv
        self._logits, self._logprobs, stop_checker = logits, [], self._stop_checker
        drafter = self._drafter or _NO_DRAFTS
        step = loop.verify(drafter, self, self._proposal, logits, stop_checker.is_last)
        self.generated += step.tokens
        if step.drafted_sources:
            accepted = len(step.accepted_sources) / len(step.drafted_sources)
            self._acceptance += (accepted - self._acceptance) / 4
        texts, seconds = stop_checker.take_texts(), clock() - self._decoding_since
        self.outputs.put(Decoded(step, texts, self._logprobs, seconds, self.kv.exactness))
        if stop_checker.reason:
            self.finish()

    def _ready_drafter(self) -> Drafter:
        """A drafter that becomes ready in mid-answer catches up with it."""
        if self._drafter:
            return self._drafter
        # Loading a drafter slows the steps beside it, and only a long prefill can hide that.
        if self._drafters.is_preparing and not self.generated and len(self.prompt) < _SHORT_PROMPT:
            return _NO_DRAFTS
        self._drafter = drafter = self._drafters.take(self._request)
        if drafter is None:
            return _NO_DRAFTS
        if isinstance(drafter, Predicting):
            drafter.expect(self._request.expected_tokens)
        if isinstance(drafter, Translating):
            drafter.set_own_prompt(self._draft_prompt)
        drafter.sync(self.prompt)
        if self.generated:
            drafter.commit(np.array(self.generated, np.int32), None)
        return drafter

    def _note_cached(self) -> None:
        assert self.kv
        if not self.kv.is_restoring:
            self.num_lost = max(0, self._num_held - self.kv.num_reused)
            if not self._has_begun_prefill:
                self._num_cached, self._has_begun_prefill = self.kv.num_reused, True
                self._log_parting(max(self._num_cached, self._num_common))
            self._report_progress()

    def _log_parting(self, place: int) -> None:
        if place < len(self.prompt) - 1:
            turn = 1 + np.isin(self.prompt[:place], self.reader.end_tokens).sum()
            _log.debug(
                f"A prompt of {len(self.prompt):,} tokens parts from what is cached at token "
                f"{place:,}{f', in turn {turn}' * self._request.is_chat}, "
                f"and reuses {self._num_cached:,}."
            )

    def _report_progress(self) -> None:
        assert self.kv
        if self._decoding_since:
            return
        now, size = clock(), len(self.prompt)
        num_done = size - len(self.kv.pending) * self.kv.is_prefilling
        is_timed = num_done > self._num_cached
        left = self._pricing.curve.prefill_seconds(num_done, size) if is_timed else None
        self.outputs.put(Progress(size, self._num_cached, num_done, now - self._started, left))
        if not self.kv.is_prefilling:
            self._decoding_since = now
            if self._stop_checker.reason:  # No token was asked for.
                self.finish()

    # The rest is the `Target` that spec/loop.py verifies a draft against.

    @property
    def num_refed(self) -> int:
        return self.kv.num_refed if self.kv else 0

    def prune(self, draft: Draft) -> None:
        if draft.size and (token := draft.tokens[: draft.size].max()) >= self._sampler.size:
            raise EngineError(
                "drafting",
                f"a cache gave token id {token}, which the model lacks; "
                "test it with `lookup inspect --check`",
            )
        if draft.size and self._constraint:
            prune(draft, self._constraint)

    def pick(self, node: int) -> int:
        token = self._sampler.pick(logits := self._logits.logits(node))
        if self._request.num_logprobs is not None:
            self._logprobs.append(logprobs_of(logits, token, self._request.num_logprobs))
        return token

    def keep(self, path: Ordered[int], tokens: Ordered[int]) -> None:
        assert self.kv
        self.kv.keep(path, tokens)
