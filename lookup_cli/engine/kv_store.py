"""KV state outside the KV cache: copying a slot's cells and recurrent state to entries, and back.

Entries go to disk as soon as their tokens are known. They go to memory only where the KV cache
cannot keep a text itself: for a recurrent state's checkpoints, and for a text that loses its slot.
"""

import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from lookup_cli.engine.read_ahead import ReadAhead
from lookup_cli.llama.context import Context
from lookup_cli.llama.identity import arithmetic_of, weights_digest
from lookup_cli.llama.machine import free_memory
from lookup_cli.llama.settings import Engine
from lookup_cli.llama.taps import Tap
from lookup_cli.prompt_cache.disk import DiskCache
from lookup_cli.prompt_cache.entries import NOTHING, VERSION, Entry
from lookup_cli.prompt_cache.eviction import stamp_of
from lookup_cli.prompt_cache.keys import Keys, Span, digest
from lookup_cli.prompt_cache.memory import MemoryCache

if TYPE_CHECKING:
    from lookup_cli.engine.slots import Slot

BLOCK = 64  # Tokens. Two prompts that part within a block share only the blocks before it.
MIN_SAVED = 16  # Fewer tokens are prefilled about as soon as they are restored.
_MAX_MEMORY = 4 << 30


class KVStore:
    def __init__(
        self,
        context: Context,
        engine: Engine,
        disk: DiskCache | None = None,
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        """`wake` is called from another thread when an entry has been read from `disk`."""
        self._context, self.wake = context, wake
        # Cells pass through this sequence id. llama.cpp saves and loads only whole sequences.
        self.own_id = context.num_sequences - 1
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
        self.memory = MemoryCache(limit if keeps_few_texts(context) else 0)
        # llama.cpp saves only the cells within a sliding window of a sequence's end.
        self.block_size = min(BLOCK, context.window or BLOCK)
        self.token_seconds = 0.0  # Of the latest prefill.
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

    def keys_for(self, slot: "Slot") -> Keys | None:
        """Return None for a text that no other request may reuse."""
        if not isinstance(slot.salt, str | None):
            return None
        root = VERSION, self._identity, self.block_size, self._head_name(slot.kind), slot.salt
        return Keys(digest(ascii(root).encode()), self.block_size)

    def entry_of(self, slot: "Slot", span: Span) -> Entry | None:
        """Return None if some of the span's cells have left a sliding window, and are gone."""
        context, cells, hidden = self._context, NOTHING, NOTHING
        if not context.has_cells_from(slot.id, span.start):
            return None
        if self.copies_cells:
            cells = context.save_cells(slot.id, span.start, span.end, self.own_id)
        if isinstance(slot.kind, Tap):
            rows = slot.kind.inputs_from(slot.states[span.start : span.end])
            hidden = np.array(rows, np.float32).reshape(-1).view(np.uint8)
        state = context.save_state(slot.id) if span.is_checkpoint else NOTHING
        return Entry(cells, state, hidden, self.token_seconds * (span.end - span.start))

    def add_cells(self, slot: "Slot", span: Span, entry: Entry) -> bool:
        """Append a span's cells to a slot that ends at its start. Return whether that worked."""
        if not self._context.load_cells(slot.id, entry.cells, self.own_id):
            return False
        if len(entry.hidden_states):
            slot.states += list(
                entry.hidden_states.view(np.float32).reshape(span.end - span.start, -1)
            )
        return True

    def keep_in_memory(self, slot: "Slot") -> None:
        """Copy a text that is about to lose its cells. Its checkpoints are in memory already."""
        if not (self.memory.limit and self.copies_cells and (keys := self.keys_for(slot))):
            return
        ends = [*range(self.block_size, slot.length + 1, self.block_size)]
        ends += [slot.length] * (slot.length >= MIN_SAVED and not self._context.is_recurrent)
        now = time.time_ns()
        for span in map(keys.span, ends):
            key, stamp = keys.of(span, slot.tokens), stamp_of(now, span.end)
            if self.memory.touch(key, stamp):
                continue
            if not ((entry := self.entry_of(slot, span)) and self.memory.put(key, entry, stamp)):
                return

    def _head_name(self, head: object) -> str:
        if not isinstance(head, Tap):
            return ""
        if head not in self._head_names:
            weights = weights_digest(head.model) if self._disk else head.model.identity
            self._head_names = {head: f"{head.facts.kind.name} {weights}"}
        return self._head_names[head]


def keeps_few_texts(context: Context) -> bool:
    """Whether idle slots are too dear: each has recurrent states, or changes attention's sums."""
    return context.is_recurrent or not context.exactness.keeps_branches
