"""Continuous batching: which requests run in a step, and how much of each prompt is prefilled."""

import math
import time
from typing import NamedTuple

from lookup_cli.engine.sequence import Sequence
from lookup_cli.engine.turns import Turns
from lookup_cli.kv.manager import KVManager
from lookup_cli.kv.sequence import MAX_CARRIED, BatchPart, SequenceKV, Share
from lookup_cli.spec.costs.curve import CostCurve

# A step's prefill tokens. Running answers and new requests wait for each chunk.
_CHUNK_BESIDE_DECODES = 64
_LONG_PROMPT, _LONG_PROMPTS_CHUNK = 512, 16  # While a long prompt shares its steps with others.
_LONE_CHUNK_SECONDS, _MIN_LONE_CHUNK = 0.25, 128  # Smaller chunks would slow the prompt down.

_HEADROOM = 16  # Cells for each answer to grow into, or a new request would soon be preempted.
_MIN_AWAITED_PREFIX = 16  # A shorter prefix is prefilled again sooner than waited for.
_SLOW_GRAMMAR_SECONDS = 0.05  # In one step.


class StepPlan(NamedTuple):
    prefills: dict[Sequence, BatchPart]
    decodes: list[Sequence]
    share: Share  # What each of the decodes may take of the step.
    has_restored: bool = False  # Whether cells came from the KV store, so that more may be ready.


class Scheduler:
    """Only the step thread schedules."""

    def __init__(self, kv: KVManager, curve: CostCurve) -> None:
        self._kv, self._curve = kv, curve
        self.running: list[Sequence] = []
        self._sequences: list[Sequence] = []  # The running and the waiting, by arrival.
        self._turns = Turns()
        self._blocked: object = None  # Who ran and who waited when admission last found no room.
        # For each prompt whose prefix a request waits for: the tokens which that request lacks.
        self._awaited: dict[Sequence, int] = {}

    def add(self, sequence: Sequence) -> None:
        self._sequences.append(sequence)
        prefix = self._kv.cached_prefix(sequence.prompt, sequence.tap, sequence.reader)
        self._turns.add(sequence, len(sequence.prompt) - prefix.length)

    def schedule(self) -> StepPlan:
        ready, self._awaited = self._ready_sequences(), {}
        self._turns.follow()
        if not ready:
            self.running, self._blocked = [], None
            return StepPlan({}, [], Share(0, 0, 0))
        self._preempt_until_all_fit(ready)
        has_admitted = self._admit_waiting(ready)
        restored = [self._restore(s) for s in self.running if _kv(s).is_restoring]
        if has_admitted or restored:
            self._preempt_until_all_fit(ready)
        decodes = [sequence for sequence in self.running if not _kv(sequence).is_prefilling]
        unfinished = [sequence for sequence in self.running if _kv(sequence).is_prefilling]
        prefilling = [sequence for sequence in unfinished if not _kv(sequence).is_restoring]
        decodes = _without_slow_grammars(decodes, has_prefills=bool(prefilling))
        prefills = self._chunk_prefills(prefilling, beside_decodes=bool(decodes))
        num_prefill = sum(len(part.tokens) for part in prefills.values())
        num_promised = sum(len(_kv(sequence).pending) for sequence in unfinished)
        if decodes or prefills:
            self._turns.advance(num_prefill)
        share = self._kv.share(max(1, len(decodes)), num_prefill, num_promised)
        return StepPlan(prefills, decodes, share, any(restored))

    def reset(self, error: BaseException) -> None:
        """Fail every request and empty the KV cache, whose state a fault has left unknown."""
        for sequence in self._sequences:
            sequence.kv = None
            sequence.finish(error)
        self._sequences, self.running = [], []
        self._kv.reset()

    def _ready_sequences(self) -> list[Sequence]:
        """Drop the requests that have ended, and preempt those whose consumer is behind."""
        ready = []
        for sequence in self._sequences:
            if sequence.outputs.is_closed:
                sequence.finish()
            elif sequence.outputs.is_paused and not self._keeps_the_only_slot(sequence):
                sequence.preempt()
            else:
                ready.append(sequence)
        self._sequences = [sequence for sequence in self._sequences if not sequence.is_finished]
        return ready

    def _keeps_the_only_slot(self, sequence: Sequence) -> bool:
        """With a single slot, a request that was preempted once is not preempted again.

        Two answers that are consumed in turns would otherwise be prefilled over and over.
        """
        return bool(sequence.kv and sequence.was_preempted and self._kv.why_one_at_a_time)

    def _preempt_until_all_fit(self, ready: list[Sequence]) -> None:
        self.running = running = [sequence for sequence in ready if sequence.kv]
        while len(running) > 1 and _cells_needed(running) > self._kv.num_spare_cells:
            self._preempt(self._turns.first_to_yield(running)[0])

    def _preempt(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        sequence.preempt()
        self._turns.follow()

    def _admit_waiting(self, ready: list[Sequence]) -> bool:
        """Start the waiting requests that have room, or are due it. Return whether any started."""
        if not (waiting := [s for s in ready if not (s.kv or s.is_finished)]):
            return False
        turns, queue, most = self._turns, self._turns.queue(waiting), self._kv.max_running
        # Decoding frees no cell and adds no prefix, so only a displacement could change anything.
        state = self.running.copy(), waiting, most
        is_unchanged = state == self._blocked and self.running
        passed: list[Sequence] = []
        has_admitted = may_change = False
        for sequence in turns.heads if is_unchanged else queue:
            is_head, is_full = sequence in turns.heads, len(self.running) >= most
            yielding = turns.yielding_to(sequence, self.running, most) if is_head else []
            if is_full and not yielding:
                continue
            if self._awaits_prefix(sequence):
                may_change = True
            elif (displaced := self._to_displace(sequence, yielding)) is not None:
                for other in displaced:
                    self._preempt(other)
                turns.begin(sequence, [] if displaced else passed)
                self._admit(sequence)
                has_admitted = True
            elif sequence in turns.promoted and self._will_soon_fit(sequence, yielding):
                may_change = True
                break
            else:
                passed.append(sequence)
        may_change |= any(_kv(sequence).is_prefilling for sequence in self.running)
        self._blocked = None if has_admitted or may_change else state
        return has_admitted

    def _to_displace(self, sequence: Sequence, yielding: list[Sequence]) -> list[Sequence] | None:
        """Return the first few of `yielding` that leave room, or None if even all would not."""
        prefix = self._kv.cached_prefix(sequence.tokens, sequence.tap, sequence.reader)
        for count in range(len(yielding) + 1):
            rest = [other for other in self.running if other not in yielding[:count]]
            needed = _cells_needed(rest) + sequence.length - prefix.length
            spare = self._kv.cells_left_with(prefix, [other.reader for other in yielding[:count]])
            fits = needed + _HEADROOM * (len(rest) + 1) <= spare
            if not rest or (fits and len(rest) < self._kv.max_running):
                return yielding[:count]
        return None

    def _will_soon_fit(self, sequence: Sequence, yielding: list[Sequence]) -> bool:
        """If so, no other request passes it any more."""
        soon = self._turns.soon_yielding_to(sequence, self.running)
        return self._to_displace(sequence, list({*yielding, *soon})) is not None

    def _awaits_prefix(self, sequence: Sequence) -> bool:
        """Whether another request is just now prefilling tokens that this one can reuse."""
        others = [s for s in self.running if _kv(s).is_prefilling and sequence.may_reuse(s)]
        if not others:
            return False
        tokens, reader = sequence.tokens, sequence.reader
        reusable = {s: reader.reusable(s.reader, s.prompt[:-1], tokens) for s in others}
        shared, kv = reusable[donor := max(others, key=reusable.__getitem__)], _kv(donor)
        cached = self._kv.cached_prefix(tokens, sequence.tap, reader).length
        if shared - cached < _MIN_AWAITED_PREFIX and shared not in kv.checkpoints:
            return False
        kv.share_up_to(shared)
        self._awaited[donor] = min(len(tokens) - 1 - cached, self._tokens_left(donor))
        return True

    def _tokens_left(self, sequence: Sequence) -> int:
        """A prompt counts as short for as long as a short request waits for its prefix."""
        return self._awaited.get(sequence, len(_kv(sequence).pending))

    def _admit(self, sequence: Sequence) -> None:
        max_carried = self._kv.context.max_batch // (2 * self._kv.max_running)
        try:
            sequence.resume(max(1, min(MAX_CARRIED, max_carried)))
        except Exception as error:
            sequence.finish(error)
        self.running += [sequence] if sequence.kv else []

    def _restore(self, sequence: Sequence) -> bool:
        try:
            return sequence.restore() or sequence.is_finished
        except Exception as error:
            sequence.finish(error)
            return True

    def _chunk_prefills(
        self, prefilling: list[Sequence], *, beside_decodes: bool
    ) -> dict[Sequence, BatchPart]:
        """Divide the step's prefill tokens: short requests first, then by priority and size.

        The earliest always gets a few, so that a stream of others cannot starve it.
        """
        if not prefilling:
            return {}
        context, first = self._kv.context, prefilling[0]
        budget = self._lone_chunk(prefilling)
        if beside_decodes:
            budget = min(budget, _CHUNK_BESIDE_DECODES, context.max_batch // 2)
        reserved = min(_LONG_PROMPTS_CHUNK, budget // 4)
        chunks: dict[Sequence, BatchPart] = {}
        ranks = {
            s: (not self._turns.is_short(s), s.priority, self._tokens_left(s)) for s in prefilling
        }
        for sequence in sorted(prefilling, key=ranks.__getitem__):
            size = budget if sequence is first or first in chunks else budget - reserved
            if self._tokens_left(sequence) > _LONG_PROMPT and (beside_decodes or chunks):
                size = min(size, _LONG_PROMPTS_CHUNK)
            if size > 0:
                chunks[sequence] = sequence.next_chunk(size)
                budget -= len(chunks[sequence].tokens)
        return chunks

    def _lone_chunk(self, prefilling: list[Sequence]) -> int:
        """Return the tokens of a step that only prefills. A new request waits for one such step."""
        context = self._kv.context
        # A mixture of experts needs large batches to use each expert's weights more than once.
        if self._kv.why_one_at_a_time or context.model.has_experts:
            return context.prompt_batch
        first = _kv(prefilling[0])
        depth = first.length - len(first.pending)
        most = max(
            _MIN_LONE_CHUNK,
            int(_LONE_CHUNK_SECONDS / self._curve.prefill_seconds(depth, depth + 1)),
        )
        left = sum(len(_kv(sequence).pending) for sequence in prefilling)
        return min(context.prompt_batch, math.ceil(left / max(1, left // most)))


def _without_slow_grammars(decodes: list[Sequence], *, has_prefills: bool) -> list[Sequence]:
    """A request whose grammar held up a step is deferred, until the others have had their share.

    A step takes one such request at most.
    """
    now = time.monotonic()
    for sequence in decodes:
        if (seconds := sequence.take_grammar_seconds()) > _SLOW_GRAMMAR_SECONDS:
            sequence.deferred_until = now + seconds * (len(decodes) + 1)
        elif seconds:
            sequence.deferred_until = 0.0
    quick = [sequence for sequence in decodes if not sequence.deferred_until]
    slow = min(
        (s for s in decodes if s.deferred_until), key=lambda s: s.deferred_until, default=None
    )
    if slow and (slow.deferred_until <= now or not (quick or has_prefills)):
        return [*quick, slow]
    return quick


def _cells_needed(running: list[Sequence]) -> int:
    """Each decode gets an equal share of the spare cells, which must hold its pending tokens."""
    kvs = list(map(_kv, running))
    carried = [len(kv.pending) for kv in kvs if not kv.is_prefilling]
    to_prefill = sum(len(kv.pending) for kv in kvs if kv.is_prefilling)
    return to_prefill + len(carried) * max(carried, default=0)


def _kv(sequence: Sequence) -> SequenceKV:
    assert sequence.kv, "the sequence is running"
    return sequence.kv
