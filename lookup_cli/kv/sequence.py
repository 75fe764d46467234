"""A sequence's part of the KV cache: its prompt's chunks, and then a draft in each step."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cache_formats.support.errors import EngineError
from cache_formats.tables import Tokens
from lookup_cli.base.drafts import ROOT, Draft, Limits, common_prefix, num_in_place
from lookup_cli.kv.slot import Reader, Variant
from lookup_cli.kv.slots import Slots
from lookup_cli.kv.stored_text import StoredText
from lookup_cli.llama.exactness import LLAMA_ATTENTION, Exactness
from lookup_cli.llama.head_context import Tap
from lookup_cli.llama.logits import Floats
from lookup_cli.llama.settings import MAX_DRAFT

_TURN_OPENING = 16  # Tokens that open an answer and its reasoning, at most.
_INTERVAL = 2048
_LEAST_GAP = 16  # Each checkpoint ends a chunk, and so costs a pass over the weights.


def checkpoints_in(
    prompt: Tokens, num_restored: int, num_shared: int, end_tokens: Sequence[int]
) -> list[int]:
    """Return the places after `num_restored` where another prompt is likely to part from this one.

    Those are where this one has parted from an earlier text, which it shares for `num_shared`
    tokens; the end of the first turn, which is the system prompt; and the ends of the last two.
    """
    turns = (np.flatnonzero(np.isin(prompt[:-1], end_tokens)) + 1).tolist()
    # The next turn's prompt may differ in this one's last tokens, as when it drops the reasoning.
    opening = len(prompt) - 1 - _TURN_OPENING
    last = turns[-1] if turns and turns[-1] >= opening - _TURN_OPENING else opening
    wanted = [last, num_shared, *turns[:1], *turns[-2:], *range(_INTERVAL, len(prompt), _INTERVAL)]
    chosen = [num_restored]
    for place in wanted:
        if num_restored < place < len(prompt) and all(
            abs(place - at) >= _LEAST_GAP for at in chosen
        ):
            chosen.append(place)
    return chosen[1:]


MAX_CARRIED = 8  # So few tokens ride along with the next step more cheaply than alone.


class Share(NamedTuple):
    """One sequence's part of a step."""

    num_tokens: int  # In the batch, counting its pending tokens.
    num_cells: int  # Likewise in the KV cache.
    num_branches: int
    num_decoding: int = 1  # Sequences that verify in this step.
    num_prefill: int = 0  # Prefill tokens in the same batch.


class BatchPart(NamedTuple):
    """What one sequence puts into a batch."""

    tokens: list[int]
    positions: list[int]
    sequences: list[list[int]]
    length: int  # Of the text before this part.
    num_cells: int  # That the part takes beyond that text, with the step's earlier parts.
    num_outputs: int = 0  # Logits are wanted for so many of its last tokens.
    first_node: int = ROOT  # The draft's node that the first of those tokens is.
    tapped: "SequenceKV | None" = None  # The sequence, if it keeps hidden states for a head.

    @property
    def num_held(self) -> int:
        """The tokens that the slot holds once this chunk of a prompt has run."""
        return self.length + len(self.tokens)


class SequenceKV:
    """The text is the slot's tokens, which the KV cache has, then `pending`, which it lacks."""

    def __init__(
        self,
        slots: Slots,
        tokens: Tokens,
        reader: Reader,
        variant: Variant,
        max_carried: int,
        num_answered: int,
    ) -> None:
        self.tap = variant if isinstance(variant, Tap) else None
        self.latest_states: Floats = np.empty((0, 0), np.float32)  # Of its last part's tokens.
        self._slots, self._context, self._memory = slots, slots.context, slots.memory
        self.keeps_branches = self._memory.keeps_branches
        self._tokens, self._max_carried, self.reader = tokens, max_carried, reader
        # The prompt's last token. The tokens from here on were first decoded, not prefilled.
        self._first_step = len(tokens) - num_answered - 1
        self.checkpoints: list[int] = []  # Those that the prefill has yet to reach.
        self._slot = slot = slots.lease(tokens, variant, reader)
        self._stored: StoredText | None = None
        try:
            if slots.store and slots.store.may_hold(self.reader):
                self._stored = StoredText(slots.store, slots, slot, tokens[:-1])
            elif not slots.can_go_on(slot):
                slots.cut(slot, 0)
        except BaseException:
            slots.end_lease(slot, [])
            raise
        self._note_reused()
        self.num_refed = 0  # Accepted tokens that the next step feeds again.
        self._undo: Callable[[], object] | None = None  # Where a state needs one to go back.
        self._branches: _Branches | None = None
        self._growing: Draft | None = None

    @property
    def is_restoring(self) -> bool:
        """Until this is False, call `restore`, and neither prefill nor decode."""
        return bool(self._stored and self._stored.is_restoring)

    def restore(self) -> bool:
        """Take what the KV store has ready of the prompt. Return whether that was anything."""
        assert self._stored, "the sequence is restoring"
        has_restored = self._stored.restore()
        self._note_reused()
        return has_restored

    def stop_restoring(self) -> None:
        if self._stored:
            self._stored.stop()

    def _note_reused(self) -> None:
        slot, tokens = self._slot, self._tokens
        self.num_reused = slot.length
        self.pending: list[int] = tokens[slot.length :].tolist()
        self._num_known = slot.length + common_prefix(
            np.array(slot.unfed), tokens[slot.length : -1]
        )
        most = min(self._max_carried, (self._context.max_batch + 1) // 2)
        self.is_prefilling = self.is_restoring or len(self.pending) > most
        if self.is_restoring:
            return
        self.reader.parked.clear()
        if self._memory.has_state and self._stored and self.is_prefilling and self.reader.shares:
            prompt, num_shared = tokens[: self._first_step + 1], self._stored.num_shared
            end_tokens = self.reader.end_tokens
            self.checkpoints += checkpoints_in(prompt, slot.length, num_shared, end_tokens)

    @property
    def exactness(self) -> Exactness:
        own = self._context.exactness
        return own.beside_others() if self._slots.capacity > 1 else own

    @property
    def length(self) -> int:
        return self._slot.length + len(self.pending)

    @property
    def sequence(self) -> int:
        """llama.cpp's id for it."""
        return self._slot.id

    def limits(self, share: Share, max_batch: int, end: int) -> Limits:
        """Return the room for a draft, which reaches no further than the length `end`."""
        num_pending, left = len(self.pending), end - self.length
        max_nodes = min(max_batch, share.num_tokens, share.num_cells) - num_pending
        if not self._memory.verifies_trees and num_pending > MAX_CARRIED:
            max_nodes = 0  # A step without a draft cannot fail, so it clears the backlog.
        max_nodes = max(0, min(max_nodes, MAX_DRAFT))
        return Limits(
            max_nodes,
            max(0, min(max_nodes, left - 1)),
            share.num_branches,
            max_undone=self._memory.max_undone(num_pending),
            num_left=left,
            states=self._slot.states,
            sequence=self._slot.id,
        )

    def share_up_to(self, place: int) -> None:
        """Another request will go on from this place of the prompt, once that is prefilled."""
        if self._memory.has_state and place not in self.checkpoints:
            self.checkpoints.append(place)

    def next_chunk(self, most: int) -> BatchPart:
        """Return up to `most` tokens of the prompt. Once they have run, call `note_prefilled`."""
        start, size = self._slot.length, min(len(self.pending) - 1, most)
        size = min([size, *(place - start for place in self.checkpoints if place > start)])
        if self._context.exactness.limits:
            # llama.cpp's logits depend on where large batches are cut. So the prompt's new tokens
            # get chunks of their own, and generated tokens are evaluated again in small batches.
            end = min((p for p in (self._num_known, self._first_step) if p > start), default=None)
            size = min(size, end - start) if end else size
            if not self._num_known <= start < self._first_step:
                size = min(size, LLAMA_ATTENTION.largest_batch)
        places = list(range(start, start + size))
        return BatchPart(
            self.pending[:size], places, [[self._slot.id]] * size, start, size, tapped=self._tapped
        )

    def note_prefilled(self, chunk: BatchPart) -> None:
        self._slot.states += list(self.latest_states)
        self._slot.extend(chunk.tokens)
        del self.pending[: len(chunk.tokens)]
        self.is_prefilling = len(self.pending) > 1
        is_due = (
            self._slot.length in self.checkpoints
            if self._memory.has_state
            else not self.is_prefilling
        )
        self.checkpoints = [place for place in self.checkpoints if place > self._slot.length]
        if self._stored and is_due:
            self._stored.save_end()
        elif self._stored:
            self._stored.save_blocks()

    def stage(self, draft: Draft, *, will_grow: bool = False) -> BatchPart:
        """Return the pending tokens and the draft as a part of a batch.

        Called again before `keep`, it returns only the nodes that were added since.
        """
        start, carried, self._growing = self._slot.length, [], draft if will_grow else None
        if self._branches is None:
            if self._memory.has_state and (
                will_grow or draft.size > max(0, self._memory.max_undone(len(self.pending)))
            ):
                self._undo = self._memory.undoer(self._slot.id, start)
            carried = self.pending
            self._branches = _Branches(self._slots, self._slot.id, self.length - 1)
        first = self._branches.size
        positions, sequences = self._branches.grow(draft, len(carried))
        first_output = ROOT if carried else first
        return BatchPart(
            carried + draft.tokens[first : draft.size].tolist(),
            [*range(start, start + len(carried)), *positions],
            sequences,
            start,
            len(self.pending) + draft.size,
            draft.size - first_output,
            first_output,
            self._tapped,
        )

    def keep(self, path: Sequence[int], tokens: Sequence[int]) -> None:
        """Append the picked tokens, of which the first were the nodes in `path`."""
        assert self._branches is not None, "a step was staged"
        context, slot, num_nodes = self._context, self._slot, self._branches.size
        if self.tap:  # States are also kept for the tokens that will be fed again.
            rows = [*range(len(self.pending)), *(len(self.pending) + node for node in path)]
            slot.states[slot.length :] = self.latest_states[rows]
        # Where attention sums in cell order, only the first branch can stay and remain exact.
        in_place = num_in_place(path)
        if in_place < len(path) and self.keeps_branches:
            context.adopt(self._branches.sequence_of[path[-1]], slot.id, self.length + in_place)
            in_place = len(path)
        if self._undo and in_place < num_nodes and not self._memory.verifies_trees:
            self._undo()
            self.pending += tokens
        else:
            slot.extend([*self.pending, *tokens[:in_place]])
            self.pending = list(tokens[in_place:])
        self._close_step()
        if in_place < num_nodes and not context.truncate(slot.length, slot.id):
            raise EngineError(context.model.path, "cannot roll back; use --spec-type none")
        self.num_refed = max(0, len(self.pending) - 1)
        if self._stored:
            self._stored.save_blocks()

    def keep_guesses(self, *, keeps_nodes: bool) -> None:
        """End a draft model's growing step, if any. Its first branch stays, where that is free."""
        if (draft := self._growing) is None:
            return
        path = [ROOT]
        for node, parent in enumerate(
            draft.parents[: self._branches.size if self._branches else 0].tolist()
        ):
            path += [node] if parent == path[-1] and keeps_nodes and not self._undo else []
        self.keep(path[1:], draft.tokens[path[1:]].tolist())

    def close(self, *, saves: bool = False) -> None:
        """Leave the slot for reuse, in whatever state a step was. `KVManager.release` calls it."""
        self._close_step()
        try:
            saves = saves and not self.is_restoring
            self.stop_restoring()
            if not self._context.rewind(self._slot.id, self._slot.length):
                self._slots.cut(self._slot, 0)
                self.pending = []
            elif saves:
                self._save()
        finally:
            self._slots.end_lease(self._slot, self.pending)

    def _save(self) -> None:
        if self._stored and self.reader.shows_its_end:
            self._stored.save_end()
        elif self._stored:
            self._stored.save_blocks(float("inf"))
        if self.reader.is_paused and self._memory.has_state and self._slots.store:
            self._slots.store.park_state(self._slot)

    @property
    def _tapped(self) -> "SequenceKV | None":
        return self if self.tap else None

    def _close_step(self) -> None:
        while self._branches and self._branches.borrowed:
            self._slots.return_id(self._branches.borrowed.pop())
        self._branches = self._undo = None


class _Branches:
    """Gives each branch of a tree a sequence id of its own. The first keeps the slot's."""

    def __init__(self, slots: Slots, own_id: int, root_position: int) -> None:
        self._slots = slots
        self._positions = {ROOT: root_position}
        self.sequence_of = {ROOT: own_id}
        self._has_child: set[int] = set()
        self.borrowed: list[int] = []
        self.size = 0

    def grow(self, draft: Draft, num_pending: int) -> tuple[list[int], list[list[int]]]:
        """Place the draft's new nodes. Return their positions, and the whole part's sequences."""
        first, parents = self.size, draft.parents[: draft.size].tolist()
        shared = [self.sequence_of[ROOT]]
        members: dict[int, list[int]] = {}
        for node in range(first, draft.size):
            parent = parents[node]
            self._positions[node] = self._positions[parent] + 1
            sequence = self.sequence_of[parent]
            if parent in self._has_child:
                self.borrowed.append(sequence := self._slots.take_id())
                # Ancestors in this batch carry the new id. Earlier ones are in the KV cache.
                while parent >= first:
                    members[parent].append(sequence)
                    parent = parents[parent]
                shared.append(sequence)
                length = self._positions[parent] + 1 - num_pending
                self._slots.context.fork(self.sequence_of[parent], sequence, length)
            self._has_child.add(parents[node])
            self.sequence_of[node], members[node] = sequence, [sequence]
        self.size = draft.size
        positions = [self._positions[node] for node in members]
        return positions, [shared] * num_pending + list(members.values())
