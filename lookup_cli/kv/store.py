"""KV state outside the KV cache: copying a slot's cells and recurrent state to entries, and back.

Entries go to disk as soon as their tokens are known. They go to memory only where the KV cache
cannot keep a text itself: for a recurrent state's checkpoints, and for a text that loses its slot.
A paused request's entries are *parked* with its reader, for no other to find.
"""

import logging
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from lookup_cli.base.threads import ReadAhead
from lookup_cli.kv.disk import DiskCache
from lookup_cli.kv.entries import NOTHING, VERSION, Entry, Keys, MemoryCache, Span, digest, stamp_of
from lookup_cli.kv.kinds import Attention
from lookup_cli.kv.slot import Reader, Slot, Variant
from lookup_cli.llama.context import Context
from lookup_cli.llama.head_context import Tap
from lookup_cli.llama.identity import arithmetic_of, weights_digest
from lookup_cli.llama.machine import free_memory
from lookup_cli.llama.settings import Engine

MIN_SAVED = 16  # Fewer tokens are prefilled about as soon as they are restored.
_MAX_MEMORY = 4 << 30


class KVStore:
    def __init__(
        self,
        context: Context,
        kind: Attention,
        engine: Engine,
        disk: DiskCache | None,
        wake: Callable[[], None],
        prefill_seconds: Callable[[int, int], float],
    ) -> None:
        """`wake` is called from another thread when an entry has been read from `disk`."""
        self._context, self.wake, self._prefill_seconds = context, wake, prefill_seconds
        self._kind = kind
        self.copies_cells = context.copies_cells and context.num_sequences > 1
        self._disk = disk if self.copies_cells else None
        self._hung: ReadAhead[Any] | None = None
        if disk and not self.disk:
            logging.getLogger("lookup").warning(
                f"--prompt-cache is not used: llama.cpp cannot copy {context.model.name}'s cells "
                "in blocks here."
            )
        default = min(free_memory() // 4, _MAX_MEMORY)
        limit = default if engine.cache_ram < 0 else engine.cache_ram << 20
        # Idle slots are too dear where each has recurrent states, or changes attention's sums.
        self.memory = MemoryCache(0 if kind.keeps_branches and not kind.has_state else limit)
        self._most_parked, self._parkers = limit, weakref.WeakSet[Reader]()
        self.block_size = kind.block_size
        self._identity = ""
        if self.disk:
            self._identity = weights_digest(context.model) + arithmetic_of(context, engine)
        self._head_names: dict[Tap, str] = {}

    @property
    def disk(self) -> DiskCache | None:
        """There is none while a read hangs, or each request would leave a thread hanging too."""
        return None if self._hung and self._hung.hangs else self._disk

    def note_hang(self, reading: ReadAhead[Any]) -> None:
        self._hung = reading
        logging.getLogger("lookup").warning(
            "--prompt-cache: a read hangs, so prompts are prefilled until it returns."
        )

    def may_hold(self, reader: Reader) -> bool:
        return bool(reader.parked or (reader.shares and (self._disk or self.memory.limit)))

    def keys_for(self, slot: Slot) -> Keys:
        head = self._head_name(slot.variant)
        root = (
            VERSION,
            self._identity,
            type(self._kind).__name__,
            self.block_size,
            head,
            slot.reader.scope,
        )
        return Keys(digest(ascii(root).encode()), self.block_size)

    def entry_of(self, slot: Slot, span: Span) -> Entry | None:
        """Return None if some of the span's cells have left a sliding window, and are gone."""
        is_whole = self._kind.has_state or self._context.has_cells_from(slot.id, span.start)
        return self._copy(slot, span) if is_whole else None

    def _copy(self, slot: Slot, span: Span) -> Entry:
        context, cells, hidden = self._context, NOTHING, NOTHING
        if self.copies_cells:
            cells = context.save_cells(slot.id, span.start, span.end)
        if isinstance(slot.variant, Tap):
            rows = slot.variant.inputs_from(slot.states[span.start : span.end])
            hidden = np.array(rows, np.float32).reshape(-1).view(np.uint8)
        state = context.save_state(slot.id) if span.is_checkpoint else NOTHING
        return Entry(cells, state, hidden, self._prefill_seconds(span.start, span.end))

    def add_cells(self, slot: Slot, span: Span, entry: Entry) -> bool:
        """Append a span's cells to a slot that ends at its start. Return whether that worked."""
        if not self._context.load_cells(slot.id, entry.cells):
            return False
        if len(entry.hidden_states):
            slot.states += list(
                entry.hidden_states.view(np.float32).reshape(span.end - span.start, -1)
            )
        return True

    def keep(self, slot: Slot, start: int = 0) -> None:
        """Copy the cells that a text is about to lose. Its checkpoints have been saved already."""
        reader = slot.reader
        if not (self.copies_cells and (reader.is_paused or (reader.shares and self.memory.limit))):
            return
        ends = [*range(start + self.block_size, slot.length + 1, self.block_size)]
        has_tail = slot.length >= MIN_SAVED and not self._kind.has_state
        ends += [slot.length] if has_tail and (reader.is_paused or reader.shows_its_end) else []
        keys, now = self.keys_for(slot), time.time_ns()
        if reader.is_paused:
            self._park(slot, keys, list(map(keys.span, ends)))
            return
        for span in map(keys.span, ends):
            key, stamp = keys.of(span, slot.tokens), stamp_of(now, span.end)
            if self.memory.touch(key, stamp):
                continue
            if not ((entry := self.entry_of(slot, span)) and self.memory.put(key, entry, stamp)):
                return

    def park_state(self, slot: Slot) -> None:
        """Other requests' steps may spoil a paused one's recurrent state, or take its slot."""
        if slot.length >= MIN_SAVED:
            keys = self.keys_for(slot)
            self._park(slot, keys, [keys.span(slot.length, is_checkpoint=True)])

    def _park(self, slot: Slot, keys: Keys, spans: list[Span]) -> None:
        """Requests with one prefix hold one copy of it. What does not fit is prefilled again."""
        self._parkers.add(slot.reader)
        parked = [pair for other in self._parkers for pair in other.parked.items()]
        room = self._most_parked - sum({id(entry): entry.size for _, entry in parked}.values())
        # With a sliding window, a block has only the cells that its own request still needs.
        held = {} if self._context.window and not self._kind.has_state else dict(parked)
        for span in spans:
            key = keys.of(span, slot.tokens)
            entry = held.get(key) or self._copy(slot, span)
            if (room := room - entry.size * (key not in held)) < 0:
                return
            slot.reader.parked[key] = entry

    def _head_name(self, head: Variant) -> str:
        if not isinstance(head, Tap):
            return ""
        if head not in self._head_names:
            weights = weights_digest(head.model) if self._disk else head.model.identity
            self._head_names = {head: f"{head.facts.kind.name} {weights}"}
        return self._head_names[head]
