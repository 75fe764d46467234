"""The KV cache's slots: running requests, finished texts kept for their prefixes, and branches."""

import itertools
from collections.abc import Collection, Sequence

from cache_formats.tables import Tokens
from lookup_cli.base.drafts import common_prefix
from lookup_cli.kv.kinds import Attention
from lookup_cli.kv.slot import Reader, Slot, Variant
from lookup_cli.kv.store import KVStore
from lookup_cli.llama.context import SPARE_ID, Context, State

_SMALL_LOSS = 32  # A slot that would lose so few tokens is taken over, and not copied.


class Slots:
    """The prefix cache of one context. `KVManager` adds all that other packages ask of it."""

    context: Context
    memory: Attention
    store: KVStore | None
    _idle: list[Slot]  # The least recently used is first.
    _leased: list[Slot]
    capacity = 1  # The most slots that are kept. Each makes attention look further.

    def _forget(self) -> None:
        self._leases, self._idle, self._leased = itertools.count(), [], []
        first = SPARE_ID + 1 if self.store and self.store.copies_cells else 0
        self._free_ids = list(reversed(range(first, self.context.num_sequences)))
        self.num_ids = len(self._free_ids)

    def lease(self, tokens: Tokens, variant: Variant, reader: Reader) -> Slot:
        """Return a slot with the longest prefix of `tokens` that the reader may reuse.

        It may lack the recurrent state at that prefix's end, which only a checkpoint can give it.
        """
        donor, length = self._longest_prefix(tokens, variant, reader)
        is_free = donor in self._idle and reader.may_take_over(donor.reader, tokens, length)
        slot = self._choose(donor if is_free else None, length)
        try:
            self._take_prefix(slot, donor, tokens[:length])
        except BaseException:
            self.return_id(slot.id)
            raise
        self._leased.append(slot)
        slot.variant, slot.states = variant, slot.states if variant is not None else []
        slot.reader = reader
        if len(self._leased) + len(self._idle) == 1:
            slot.segments = [(next(self._leases), 0)]
        return slot

    def _take_prefix(self, slot: Slot, donor: Slot | None, prefix: Tokens) -> None:
        """Leave `slot` with as much of the donor's prefix as can be kept."""
        length = len(prefix)
        if self.store and slot.length - length * (slot is donor) > _SMALL_LOSS:
            self.store.keep(slot)
        if slot is not donor:
            self.cut(slot, 0)
        if donor and slot is not donor and length:
            self.context.fork(donor.id, slot.id, length)
            self.memory.drop_later_state(slot.id)  # It is the donor's latest.
            slot.extend(prefix)
            slot.segments, slot.states = donor.segments, donor.states
        self.cut(slot, length)
        if not (self.memory.has_state or self.can_go_on(slot)):
            self.cut(slot, 0)

    def cut(self, slot: Slot, length: int) -> None:
        """Shorten a slot, and let it write its next cells under a new lease."""
        if not length:
            self.context.truncate(0, slot.id)
        elif length < slot.length and (self.context.copies_cells or not self.memory.has_state):
            # Snapshots could take a state back a little, but other sequences' passes spoil them.
            self.memory.drop_later_state(slot.id)
            self.context.truncate(length, slot.id)
        slot.unfed = slot.unfed if length == slot.length > 0 else []
        slot.length, slot.states = length, slot.states[:length]
        slot.segments = [*slot.segments_before(length), (next(self._leases), length)]

    def can_go_on(self, slot: Slot) -> bool:
        """Whether the slot has all that its next token needs."""
        return not slot.length or self.context.rewind(slot.id, slot.length)

    def go_to_checkpoint(self, slot: Slot, length: int, state: State) -> None:
        self.cut(slot, length)
        self.memory.make_room(self._leased + self._idle, self.context.window)
        self.context.restore_state(slot.id, state)

    def end_lease(self, slot: Slot, unfed: list[int]) -> None:
        slot.unfed = unfed
        self._leased.remove(slot)
        self._idle.append(slot)

    def take_id(self) -> int:
        if not self._free_ids:
            self._drop(self._least_needed())
        return self._free_ids.pop()

    def return_id(self, number: int) -> None:
        self.context.truncate(0, number)
        self._free_ids.append(number)

    @property
    def num_spare_ids(self) -> int:
        return len(self._free_ids) + len(self._idle)

    @property
    def num_spare_cells(self) -> int:
        """The cells that no running request holds. Those of idle slots count as spare."""
        return self.context.size - _num_cells(self._leased)

    def cached_prefix(self, tokens: Tokens, variant: Variant, reader: Reader) -> Slot:
        """Return a stand-in for the slot that `lease` would give."""
        donor, length = self._longest_prefix(tokens, variant, reader)
        return Slot(-1, length, segments=donor.segments_before(length) if donor else [])

    def num_common(self, tokens: Tokens, variant: Variant, reader: Reader) -> int:
        """Return the longest prefix that any cached text of its scope has, reusable or not."""
        alike = self._alike(variant, reader)
        return max((common_prefix(slot.tokens, tokens) for slot in alike), default=0)

    def cells_left_with(self, prefix: Slot, without: Collection[Reader]) -> int:
        """Return the spare cells if `prefix` were leased, and some readers' slots released.

        A prefix is free only as far as its very cells are shared with a running request. An idle
        slot may hold the same tokens in other cells, which count as spare until they are leased.
        """
        leased = [slot for slot in self._leased if slot.reader not in without]
        return self.context.size - _num_cells([*leased, prefix] if prefix.length else leased)

    def make_room(self, num_cells: int) -> None:
        """A paused request gives up only its last blocks, which are quick to bring back."""
        self.memory.make_room(self._leased + self._idle, num_cells)
        while self._idle:
            if (lack := _num_cells(self._leased + self._idle) + num_cells - self.context.size) <= 0:
                return
            slot, store, length = self._least_needed(), self.store, 0
            if store and slot.reader.is_paused and self.memory.parks_tails:
                length = (slot.length - lack) // store.block_size * store.block_size
            if store and length > 0:
                store.keep(slot, length)
                self.cut(slot, length)
            else:
                self._drop(slot)

    def _choose(self, donor: Slot | None, length: int) -> Slot:
        """Return the donor itself if little of it would be lost, and else another slot."""
        is_full = len(self._leased) + len(self._idle) >= self.capacity or not self._free_ids
        if not (donor and donor.length - length <= max(_SMALL_LOSS, length * is_full)):
            if not (is_full and self._idle):
                return Slot(self._free_ids.pop())
            donor = self._least_needed()
        self._idle.remove(donor)
        return donor

    def _alike(self, variant: Variant, reader: Reader) -> list[Slot]:
        slots = (*self._idle[::-1], *self._leased)
        return [
            it for it in slots if variant in (None, it.variant) and reader.shares_with(it.reader)
        ]

    def _longest_prefix(
        self, tokens: Tokens, variant: Variant, reader: Reader
    ) -> tuple[Slot | None, int]:
        alike = self._alike(variant, reader)
        found = ((slot, reader.reusable(slot.reader, slot.tokens, tokens)) for slot in alike)
        return max(found, key=lambda pair: (pair[1], pair[0].reader is reader), default=(None, 0))

    def _least_needed(self) -> Slot:
        """The oldest finished text, or else the paused request that will wait longest."""
        return next((slot for slot in self._idle if not slot.reader.is_paused), self._idle[-1])

    def _drop(self, slot: Slot) -> None:
        self._idle.remove(slot)
        try:
            if self.store:
                self.store.keep(slot)
        finally:
            self.return_id(slot.id)


def _num_cells(slots: Sequence[Slot]) -> int:
    if len(slots) == 1:
        return slots[0].length
    written: dict[int, int] = {}
    for slot in slots:
        stops = [start for _, start in slot.segments[1:]] + [slot.length]
        for (lease, start), stop in zip(slot.segments, stops, strict=True):
            written[lease] = max(written.get(lease, 0), stop - start)
    return sum(written.values())
