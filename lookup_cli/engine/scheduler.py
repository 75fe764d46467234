"""Continuous batching: which sequences run in a step, and the step itself.

It has no thread of its own. Whoever waits for an answer runs the next step, for everyone.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator

from lookup_base.signals import uninterrupted
from lookup_cli.engine.answer import Chunk
from lookup_cli.engine.runner import Runner
from lookup_cli.engine.sequence import Sequence
from lookup_cli.engine.sequence_kv import MAX_CARRIED, BatchPart, SequenceKV
from lookup_cli.llama.context import Context
from lookup_cli.llama.logits import NodeLogits
from lookup_cli.llama.native_context import dismiss_workers
from lookup_cli.llama.settings import DEFAULT_PARALLEL

_CHUNK_BESIDE_OTHERS = 64  # Of a prompt. Answers under way wait for each chunk.
_HEADROOM = 16  # Cells for each answer to grow into, or a newcomer would soon give way again.


class Scheduler:
    def __init__(self) -> None:
        self.runner: Runner | None = None
        self.parallel = DEFAULT_PARALLEL
        self.most_at_once = 1  # So far. That many finished texts are kept for their prefixes,
        self.least_kept = 1  # or this many.
        self._arrived: deque[Sequence] = deque()
        self._sequences: list[Sequence] = []  # The oldest is first.
        self._lock, self._turnstile = threading.Lock(), threading.Lock()
        self._last_holder = 0

    def submit(self, sequence: Sequence) -> None:
        self._arrived.append(sequence)

    def chunks(self, sequence: Sequence) -> Generator[Chunk, None, None]:
        """Stream an answer. Closing or dropping the iterator cancels it."""
        chunks = sequence.chunks
        assert chunks is not None, "it streams"
        try:
            while True:
                sequence.note_reader()
                self.run_until(lambda: bool(chunks) or sequence.is_done, sequence)
                if not chunks:
                    break
                yield chunks.popleft()
        finally:
            sequence.cancel()
            dismiss_workers()
        if sequence.error:
            raise sequence.error

    def run_until(self, is_ready: Callable[[], bool], awaited: Sequence | None = None) -> None:
        while not is_ready():
            # Ctrl-C waits for the end of the step, which other requests are part of.
            with uninterrupted(), self.alone():
                if not is_ready():
                    self._step(awaited)
        if awaited is None or awaited.is_done:
            dismiss_workers()

    def step(self) -> None:
        """For a thread that runs steps on behalf of all."""
        with self.alone():
            self._step(None)

    def fail_all(self, error: Exception) -> None:
        with self.alone():
            for sequence in self._unfinished():
                sequence.finish(error)

    @property
    def num_unfinished(self) -> int:
        return len(self._unfinished())

    @property
    def num_running(self) -> int:
        return sum(sequence.kv is not None for sequence in self._sequences)

    def _unfinished(self) -> set[Sequence]:
        return {s for s in [*self._arrived.copy(), *self._sequences] if not s.is_done}

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """No step runs during the block."""
        with self._turnstile:  # So that the last holder cannot go again at once.
            self._lock.acquire()
        try:
            yield
        finally:
            # Only a thread that is likely to run the next step keeps its workers.
            if self._last_holder != threading.get_ident() or not self.num_unfinished:
                dismiss_workers()
            self._last_holder = threading.get_ident()
            self._lock.release()

    def preempt_all(self) -> None:
        """While `alone`, make all sequences give way, to use or replace the runner."""
        for sequence in self._sequences:
            sequence.preempt()

    def _step(self, awaited: Sequence | None) -> None:
        assert self.runner, "a request has reserved its context"
        runner, running = self.runner, self._schedule(self.runner, awaited)
        reader = next((sequence for sequence in running if _kv(sequence).is_prefilling), None)
        writers = [sequence for sequence in running if sequence is not reader]
        parts: dict[Sequence, BatchPart] = {}
        if reader:
            most = min(_CHUNK_BESIDE_OTHERS, runner.context.max_batch // 2) if writers else 1 << 30
            parts[reader] = _kv(reader).next_chunk(min(most, runner.context.prompt_batch))
        num_prefill = sum(len(part.tokens) for part in parts.values())
        share = runner.share(
            max(1, len(writers)), num_prefill, len(_kv(reader).pending) if reader else 0
        )
        # An error goes to whoever reads that sequence, and the others go on.
        for sequence in writers:
            try:
                parts[sequence] = sequence.propose(share)
            except Exception as error:
                sequence.finish(error)
        for sequence, logits in zip(parts, _run(runner, parts), strict=False):
            try:
                if sequence is reader:
                    sequence.note_prefilled(parts[sequence])
                else:
                    sequence.verify(logits)
            except Exception as error:
                sequence.finish(error)

    def _schedule(self, runner: Runner, awaited: Sequence | None) -> list[Sequence]:
        while self._arrived:
            self._sequences.append(self._arrived.popleft())
        wanted, has_one_slot = [], why_one_at_a_time(runner.context)
        for sequence in self._sequences:
            # Two that are read in turns would otherwise be fed again for every step.
            stays = has_one_slot and sequence.kv and sequence.was_preempted
            if sequence.is_cancelled and not sequence.is_done:
                sequence.finish()
            elif not sequence.is_done and (sequence is awaited or sequence.runs_unasked or stays):
                wanted.append(sequence)
            else:
                sequence.preempt()
        self._sequences = [sequence for sequence in self._sequences if not sequence.is_done]
        running = [sequence for sequence in wanted if sequence.kv]
        while len(running) > 1 and _num_needed(running) > runner.slots.num_spare_cells:
            running.pop().preempt()
        for newcomer in (sequence for sequence in wanted if not sequence.kv):
            if running and not self._has_room(runner, running, newcomer):
                break
            self._admit(runner, newcomer, len(running) + 1)
            running += [newcomer] if newcomer.kv else []
        return running

    def _has_room(self, runner: Runner, running: list[Sequence], newcomer: Sequence) -> bool:
        """Prompts are read one at a time, so that each can reuse the ones before it."""
        if len(running) >= self._most_running(runner.context):
            return False
        if any(_kv(sequence).is_prefilling for sequence in running):
            return False
        needed = _num_needed(running) + runner.slots.cells_to_add(newcomer.tokens, newcomer.tap)
        return needed + _HEADROOM * (len(running) + 1) <= runner.slots.num_spare_cells

    def _admit(self, runner: Runner, newcomer: Sequence, num_running: int) -> None:
        context = runner.context
        if not why_one_at_a_time(context):
            self.most_at_once = max(self.most_at_once, num_running)
            num_paused = sum(
                s.has_started and not s.kv for s in self._sequences if s is not newcomer
            )
            runner.slots.capacity = max(self.most_at_once, self.least_kept) + num_paused
        max_carried = context.max_batch // (2 * self._most_running(context))
        try:
            newcomer.resume(runner.slots, max(1, min(MAX_CARRIED, max_carried)))
        except Exception as error:
            newcomer.finish(error)

    def _most_running(self, context: Context) -> int:
        if why_one_at_a_time(context):
            return 1
        return max(1, min(self.parallel, context.num_sequences // 2, context.max_batch // 2))


def why_one_at_a_time(context: Context) -> str | None:
    if context.is_recurrent:
        return f"{context.model.name} has a recurrent state"
    if not context.exactness.keeps_branches:
        return "on llama.cpp's kernels or attention, an answer would depend on its neighbours"
    return None


def _num_needed(running: list[Sequence]) -> int:
    """Each gets an equal share of the spare cells, which must hold its pending tokens."""
    kvs = list(map(_kv, running))
    carried = [len(kv.pending) for kv in kvs if not kv.is_prefilling]
    unread = sum(len(kv.pending) for kv in kvs if kv.is_prefilling)
    return unread + len(carried) * max(carried, default=0)


def _kv(sequence: Sequence) -> SequenceKV:
    assert sequence.kv, "it is running"
    return sequence.kv


def _run(runner: Runner, parts: dict[Sequence, BatchPart]) -> list[NodeLogits]:
    curve = next((sequence.curve for sequence in parts if sequence.curve), None)
    try:
        return runner.run(list(parts.values()), curve) if parts else []
    except Exception as error:
        for sequence in parts:
            sequence.finish(error)
        return []
