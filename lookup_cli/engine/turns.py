"""Fair turns: who is next for a slot and for cells, and who has to give them up.

Time is counted in steps, and a step's prefill adds to it. Requests wait in *lines*, one for each
priority and kind: short, not yet begun, and paused. Only the head of a line displaces others.
"""

import weakref
from dataclasses import dataclass, field

from lookup_cli.engine.sequence import Sequence

_PREFILLED_A_STEP = 16
_SHORT_PROMPT, _SHORT_ANSWER = 256, 32  # Tokens. A short request is never displaced.
# A line that has not been served for so long goes first, whatever its priority.
_PATIENCE = {True: 8, False: 16}  # By whether it is short.
_FIRST_STEPS, _LEAST_TURN = 4, 16  # For which nothing displaces a new request, and any other.
_LEAST_SERVED = 32  # After which a request makes way for one that has not begun.
_PAUSE = 128  # After which a paused request displaces others.
_MOVED_A_STEP = 32  # A turn is longer by a step for so many tokens, since their cells may move.
_LOSS_FACTOR = 4  # And by so many times the prefill that a pause has cost.


@dataclass(eq=False)
class _Record:
    is_short: bool
    num_unread: int  # Of its tokens, when it last began to wait.
    since: float  # When it last began to wait, or to run.
    is_running: bool = False
    served: float = 0.0  # In earlier turns.
    passers: "weakref.WeakSet[Sequence]" = field(default_factory=weakref.WeakSet)


class Turns:
    def __init__(self) -> None:
        self._now = 0.0
        self._records: dict[Sequence, _Record] = {}
        self._served_at: dict[tuple[int, bool, bool], float] = {}  # By the line.
        self._promoted_at = dict.fromkeys(_PATIENCE, 0.0)
        self.heads: list[Sequence] = []
        self.promoted: list[Sequence] = []

    def add(self, sequence: Sequence, num_unread: int) -> None:
        is_short = num_unread <= _SHORT_PROMPT and sequence.most_new_tokens <= _SHORT_ANSWER
        self._records[sequence] = _Record(is_short, num_unread, self._now)

    def advance(self, num_prefill: int) -> None:
        self._now += 1 + num_prefill / _PREFILLED_A_STEP

    def follow(self) -> None:
        """Take note of the requests that have ended or been preempted."""
        self._records = {s: record for s, record in self._records.items() if not s.is_finished}
        self.heads = [sequence for sequence in self.heads if not sequence.is_finished]
        self.promoted = [sequence for sequence in self.promoted if not sequence.is_finished]
        for sequence, record in self._records.items():
            if record.is_running and not sequence.kv:
                record.served += self._now - record.since
                record.since, record.is_running = self._now, False
                record.num_unread = sequence.num_unread

    def begin(self, sequence: Sequence, passed: list[Sequence]) -> None:
        """Start a turn, ahead of the `passed` requests, which wait for more cells than are free."""
        record = self._records[sequence]
        self._served_at[self._line(sequence)] = self._now
        if sequence in self.promoted:
            self._promoted_at[record.is_short] = self._now
        record.since, record.is_running = self._now, True
        record.passers.clear()
        for other in passed:
            self._records[other].passers.add(sequence)

    def is_short(self, sequence: Sequence) -> bool:
        return self._records[sequence].is_short

    def queue(self, waiting: list[Sequence]) -> list[Sequence]:
        """Return the waiting requests in order, and set `heads` and `promoted`."""
        ranked = sorted(waiting, key=lambda s: (s.priority, not self.is_short(s), self._since(s)))
        heads = {self._line(sequence): sequence for sequence in reversed(ranked)}
        self._served_at = {line: self._served_at.get(line, 0.0) for line in heads}
        left_since = {s: max(self._since(s), self._served_at[line]) for line, s in heads.items()}
        self.promoted = []
        for is_short, patience in _PATIENCE.items():
            alike = (head for head in left_since if self.is_short(head) == is_short)
            oldest = min(alike, key=left_since.__getitem__, default=None)
            if (
                oldest
                and self._now >= max(left_since[oldest], self._promoted_at[is_short]) + patience
            ):
                self.promoted.append(oldest)
        queue = [*self.promoted, *(other for other in ranked if other not in self.promoted)]
        self.heads = [sequence for sequence in queue if sequence in left_since]
        return queue

    def first_to_yield(self, running: list[Sequence]) -> list[Sequence]:
        latest_first = running[::-1]  # Of those that began together, the last in line yields.
        return sorted(latest_first, key=lambda s: (self.is_short(s), -s.priority, self._since(s)))

    def yielding_to(self, head: Sequence, running: list[Sequence], most: int) -> list[Sequence]:
        """Return those that `head` may displace now, of the `most` that can run at once."""
        record = self._records[head]
        if record.is_short and sum(map(self.is_short, running)) >= max(1, most // 2):
            return []
        # Paused requests hold cells or memory, so not every one in a long queue begins at once.
        num_paused = sum(s.has_started and not s.kv for s in self._records)
        may_begin = num_paused < 2 * most or self._now >= record.since + 2 * _PAUSE
        return [s for s in self.first_to_yield(running) if self._yields(s, head, may_begin)]

    def soon_yielding_to(self, head: Sequence, running: list[Sequence]) -> list[Sequence]:
        """Return those that will end or yield within a few steps."""
        record = self._records[head]
        return [s for s in running if record.is_short or self.is_short(s) or s in record.passers]

    def _yields(self, runner: Sequence, head: Sequence, may_begin: bool) -> bool:
        own, waiting = self._records[runner], self._records[head]
        ran = self._now - own.since - _LOSS_FACTOR * runner.num_lost / _PREFILLED_A_STEP
        if own.is_short or (head.priority > runner.priority and head not in self.promoted):
            return False
        if waiting.is_short:
            return ran >= (_LEAST_TURN if own.served else _FIRST_STEPS)
        if ran < _LEAST_TURN:
            return False
        if runner in waiting.passers or head.priority < runner.priority:
            return True
        if 0 < runner.num_unread <= waiting.num_unread:  # The shorter prefill goes first.
            return False
        if not head.has_started:
            return may_begin and own.served + ran >= _LEAST_SERVED
        is_due = self._now >= waiting.since + _PAUSE
        return is_due and ran >= _LEAST_TURN + runner.length / _MOVED_A_STEP

    def _since(self, sequence: Sequence) -> float:
        return self._records[sequence].since

    def _line(self, sequence: Sequence) -> tuple[int, bool, bool]:
        return sequence.priority, self.is_short(sequence), sequence.has_started
