"""One request's use of the KV store: restoring its longest known prefix, and saving what is new."""

import time
from collections.abc import Iterator

from cache_formats.tables import Tokens
from lookup_cli.base.threads import ReadAhead
from lookup_cli.kv.disk import DiskCache
from lookup_cli.kv.entries import Entry, Span, stamp_of
from lookup_cli.kv.slot import Slot
from lookup_cli.kv.slots import Slots
from lookup_cli.kv.store import MIN_SAVED, KVStore

_STEP_BYTES = 64 << 20  # Restored or saved in one step, for which other requests wait.
_PATIENCE_SECONDS = 0.5  # By which loading may fall behind a prefill, as while a disk spins up.
_MAX_ATTEMPTS = 3


class StoredText:
    def __init__(self, store: KVStore, slots: Slots, slot: Slot, tokens: Tokens) -> None:
        """`slot` has been leased for `tokens`, of which it may lack the recurrent state."""
        self._store, self._keys, self._slots, self._slot = store, store.keys_for(slot), slots, slot
        self._reader = slot.reader
        self._tokens, self._has_state = tokens, slots.memory.has_state
        self._used_ns, self._num_attempts = time.time_ns(), 0
        self.num_shared = slot.length  # The prefix whose cells are known, with a state or without.
        self._num_on_disk: int | None = None  # In whole blocks, once the disk has been asked.
        self._has_met_damage = False  # Then the text's later files are not trusted either.
        self._found: ReadAhead[tuple[Span, Entry]] | None = None
        self._look_up(tokens)

    @property
    def is_restoring(self) -> bool:
        return self._found is not None

    @property
    def _disk(self) -> DiskCache | None:
        return self._store.disk if self._reader.shares else None

    def restore(self) -> bool:
        """Move the entries that have been read into the slot. Return whether there were any."""
        size = 0
        while self._found and size < _STEP_BYTES:
            if self._found.hangs:
                self._store.note_hang(self._found)
                self._end_attempt()
            elif self._found.is_exhausted:
                self._end_attempt()
            elif (found := self._found.take()) is None:
                break
            elif not self._apply(*found):
                self._end_attempt()
            else:
                size += found[1].size
        return size > 0

    def stop(self) -> None:
        if self._found:
            self._found.close()
            self._found = None

    def save_blocks(self, most_bytes: float = _STEP_BYTES) -> None:
        """Hand the disk the slot's whole blocks that it lacks."""
        disk, size = self._disk, self._store.block_size
        while disk and self._num_on_disk is not None and most_bytes > 0:
            if self._num_on_disk + size > self._slot.length or not disk.takes_more:
                return
            span = self._keys.span(self._num_on_disk + size)
            if (entry := self._store.entry_of(self._slot, span)) is None:
                self._num_on_disk = None  # No later block would be of use.
                return
            disk.put(
                self._keys.of(span, self._slot.tokens),
                entry,
                self._stamp(span),
                self._has_met_damage,
            )
            self._num_on_disk, most_bytes = span.end, most_bytes - entry.size

    def save_end(self) -> None:
        """Save what a text needs to go on from the slot's end: a checkpoint, or part of a block."""
        store, slot = self._store, self._slot
        self.save_blocks(float("inf"))
        if slot.length < MIN_SAVED or not self._reader.shares:
            return
        span = self._keys.span(slot.length, is_checkpoint=self._has_state)
        has_blocks = self._num_on_disk is not None and self._num_on_disk >= span.start
        is_new = self._has_state or self._num_on_disk != span.end
        disk = (
            self._disk if self._disk and has_blocks and is_new and self._disk.takes_more else None
        )
        to_memory = self._has_state and store.memory.limit
        if (disk or to_memory) and (entry := store.entry_of(slot, span)):
            key = self._keys.of(span, slot.tokens)
            if to_memory:
                store.memory.put(key, entry, self._stamp(span))
            if disk:
                disk.put(key, entry, self._stamp(span), self._has_met_damage)

    def _look_up(self, tokens: Tokens) -> None:
        self._num_attempts += 1
        entries = self._entries(tokens, self._slot.length, self._slots.can_go_on(self._slot))
        self._found = ReadAhead(entries, self._store.wake if self._disk else None)

    def _end_attempt(self) -> None:
        """A missing or damaged entry may leave a slot that cannot go on. Then less is restored."""
        self.stop()
        slot, length = self._slot, self._slot.length
        if self._slots.can_go_on(slot):
            return
        if not self._has_state or self._num_attempts == _MAX_ATTEMPTS:
            self._slots.cut(slot, 0)
        if self._num_attempts < _MAX_ATTEMPTS:
            self._look_up(self._tokens[:length])

    def _apply(self, span: Span, entry: Entry) -> bool:
        slots, slot = self._slots, self._slot
        if span.end > slot.length:
            slots.cut(slot, span.start)
            if slots.num_spare_cells < span.end - span.start:
                return False
            slots.make_room(span.end - span.start)
            if not self._store.add_cells(slot, span, entry):
                return False
            slot.extend(self._tokens[span.start : span.end])
        if span.is_checkpoint:
            slots.go_to_checkpoint(slot, span.end, entry.recurrent_state)
        return True

    # With a disk, the rest runs on a thread of its own, and touches no slot.

    def _entries(
        self, tokens: Tokens, num_held: int, can_go_on: bool
    ) -> Iterator[tuple[Span, Entry]]:
        memory, disk, ahead = self._store.memory, self._disk, _PATIENCE_SECONDS
        if disk and self._num_attempts == 1:
            self._num_on_disk = self._count_on_disk(tokens)
        for span in self._plan(tokens, num_held, can_go_on):
            key, started = self._keys.of(span, tokens), time.perf_counter()
            memory.touch(key, self._stamp(span))
            if disk:
                disk.touch(key, self._stamp(span))
            if not (entry := self._in_memory(key) or (disk and disk.get(key))):
                self._has_met_damage = True
                if self._num_on_disk is not None:
                    self._num_on_disk = min(self._num_on_disk, span.start)
                return
            ahead += entry.prefill_seconds - (time.perf_counter() - started)
            yield span, entry
            if ahead < 0:
                return

    def _count_on_disk(self, tokens: Tokens) -> int:
        """Mark the text's leading blocks as used, and return their tokens."""
        disk, size = self._disk, self._store.block_size
        for span in map(self._keys.span, range(size, len(tokens) + 1, size)):
            if not (disk and disk.touch(self._keys.of(span, tokens), self._stamp(span))):
                return span.start
        return len(tokens) // size * size

    def _plan(self, tokens: Tokens, num_held: int, can_go_on: bool) -> list[Span]:
        """Return the spans that lead furthest: blocks, and then a checkpoint or part of a block."""
        store, keys, size = self._store, self._keys, self._store.block_size

        def is_stored(span: Span) -> bool:
            key = keys.of(span, tokens)
            return bool(self._in_memory(key) or (self._disk and self._disk.has(key)))

        blocks, end = [], num_held // size * size
        while end + size <= len(tokens) and is_stored(span := keys.span(end + size)):
            blocks.append(span)
            end = span.end
        self.num_shared = max(self.num_shared, end)
        furthest = min(len(tokens), end + size if store.copies_cells else num_held)
        nearest = num_held * can_go_on if self._has_state else max(num_held, end)
        ends = range(furthest, max(nearest, MIN_SAVED - 1), -1)
        spans = (keys.span(end, is_checkpoint=self._has_state) for end in ends)
        if (last := next(filter(is_stored, spans), None)) is None:
            return [] if self._has_state else blocks
        return [*(block for block in blocks if block.end <= last.start), last]

    def _in_memory(self, key: bytes) -> Entry | None:
        shared = self._store.memory.get(key) if self._reader.shares else None
        return self._reader.parked.get(key) or shared

    def _stamp(self, span: Span) -> int:
        return stamp_of(self._used_ns, span.end)
