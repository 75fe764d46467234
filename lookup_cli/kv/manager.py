"""The KV manager: the one owner of a model's context, its slots and its store.

A request *acquires* a `SequenceKV`. In each step it *stages* a chunk or a draft there, and *keeps*
what was accepted. In the end, or when it is preempted, it *releases* it.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

from cache_formats.tables import Tokens
from lookup_cli.kv.disk import DiskCache
from lookup_cli.kv.kinds import kind_of
from lookup_cli.kv.sequence import MAX_CARRIED, SequenceKV, Share
from lookup_cli.kv.slot import Reader, Variant
from lookup_cli.kv.slots import Slots
from lookup_cli.kv.store import KVStore
from lookup_cli.llama.context import Context
from lookup_cli.llama.exactness import LLAMA_ATTENTION
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.settings import Engine

_SERVERS_TEXTS = 16  # Finished texts, so that clients who take turns each find their prefix.


class Follower(Protocol):
    def follow(self, context: Context | None) -> None:
        """The context is about to be freed, or a new and empty one has been made."""


class KVManager(Slots):
    """Only the step thread calls its methods, but for `has_room`."""

    def __init__(
        self,
        model: GgufModel,
        engine: Engine,
        prefill_seconds: Callable[[int, int], float],
        *,
        disk: DiskCache | None = None,
        wake: Callable[[], None] = lambda: None,
        is_server: bool = False,
        main: "KVManager | None" = None,
        head: Context | None = None,
    ) -> None:
        """A draft model's has the `main` model's manager, and a head's has its context too."""
        self.kind = kind_of(model, engine, is_draft=bool(main), is_head=bool(head))
        self.model, self._engine, self._main, self._is_server = model, engine, main, is_server
        self._for_store = engine, disk, wake, prefill_seconds
        self._preempts: dict[SequenceKV, Callable[[], None]] = {}
        self._paused: weakref.WeakSet[Reader] = weakref.WeakSet()
        self._followers: weakref.WeakSet[Follower] = weakref.WeakSet()
        self._idle, self._leased = [], []
        self.size = self._num_reserved = 0
        self._most_at_once = 1  # So far. That many finished texts are kept for their prefixes.
        if head:
            self._open(head)

    def has_room(self, size: int, num_requests: int, num_branches: int) -> bool:
        num_ids = self.kind.num_ids(num_requests, num_branches)
        return size <= self.size and num_ids <= self._num_reserved

    def reserve(self, size: int, num_requests: int, num_branches: int) -> None:
        """Make a larger context if need be. That preempts all requests, and loses their cells."""
        if self.has_room(size, num_requests, num_branches):
            return
        before, num_ids = (
            (self.size, self._num_reserved),
            self.kind.num_ids(num_requests, num_branches),
        )
        if self.size:  # The old context is freed before a larger one is made.
            self._preempt_all()
            self._tell_followers(None)
            del self.context, self.memory, self.store
            self.size = self._num_reserved = 0
        try:
            self._make(max(size, before[0]), max(num_ids, before[1]))
        except BaseException:
            if before[0]:  # The other requests go on.
                self._make(*before)
            raise

    def clear(self) -> None:
        """Preempt all requests, and forget every text."""
        self._preempt_all()
        self.reset()

    def reset(self) -> None:
        """Forget every text, and every request too, whose state a fault has left unknown."""
        while self._preempts:
            self._preempts.popitem()[0].stop_restoring()
        if self.size:
            self.context.clear()
            self._forget()
            if self.store:
                self.store.memory.clear()

    def attach(self, follower: Follower) -> None:
        """Let a head attend to these cells. llama.cpp empties them as it makes its context."""
        self.clear()
        follower.follow(self.context)
        self._followers.add(follower)

    def acquire(
        self,
        tokens: Tokens,
        reader: Reader,
        variant: Variant = None,
        *,
        max_carried: int = MAX_CARRIED,
        num_answered: int = 0,
        preempt: Callable[[], None] = lambda: None,
    ) -> SequenceKV:
        """Lease a slot with the longest cached prefix of `tokens`.

        Up to `max_carried` uncached tokens need no prefill, and go with the first decode. `preempt`
        must release it, and is called when the whole cache is needed.
        """
        reader.is_paused = False
        if self._main:
            self.capacity = self._main._most_at_once
        elif not self.why_one_at_a_time:
            self._most_at_once = max(self._most_at_once, len(self._preempts) + 1)
            # On llama.cpp's kernels idle texts go to the store, where they change no other's sums.
            keeps_many = self._is_server and self.context.exactness.keeps_branches
            num_kept = max(self._most_at_once, _SERVERS_TEXTS if keeps_many else 1)
            self.capacity = num_kept + sum(other.is_paused for other in self._paused)
        self.capacity = min(self.capacity, self.context.max_texts)
        kv = SequenceKV(self, tokens, reader, variant, max_carried, num_answered)
        self._preempts[kv] = preempt
        return kv

    def release(self, kv: SequenceKV, *, is_paused: bool = False) -> None:
        """Its cells stay cached, and a paused request's move to memory if others need the room."""
        del self._preempts[kv]
        if is_paused:
            kv.reader.is_paused = True
            self._paused.add(kv.reader)
        kv.close(saves=not self._main)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[int]:
        """Lend an empty sequence id, for passes that are only timed."""
        number = self.take_id()
        try:
            yield number
        finally:
            self.return_id(number)

    def share(self, num_decoding: int = 1, num_prefill: int = 0, num_promised: int = 0) -> Share:
        """`num_promised` cells are kept for the rest of the prompts that are being prefilled."""
        return Share(
            min(self.context.max_batch - num_prefill, self.context.max_outputs) // num_decoding,
            (self.num_spare_cells - num_promised) // num_decoding,
            1 + self.num_spare_ids // num_decoding if self.memory.verifies_trees else 1,
            num_decoding,
            num_prefill if self.memory.mixes_lengths else 0,  # Or a prefill has a pass of its own.
        )

    @property
    def why_one_at_a_time(self) -> str | None:
        """Why requests cannot share a step in this context, if they cannot."""
        exactness = self.context.exactness
        if self.num_ids == 1 and self.memory.has_state:
            return f"there is room for only one of {self.model.name}'s recurrent states"
        is_inexact = exactness.why_inexact(LLAMA_ATTENTION.largest_batch)
        if exactness.keeps_branches or is_inexact or (self._engine.parallel or 1) > 1:
            return None
        return "on llama.cpp's kernels an answer would depend on its neighbours; -np N allows that"

    @property
    def max_running(self) -> int:
        most = min(self._engine.max_parallel, self.memory.max_requests(self.num_ids))
        return 1 if self.why_one_at_a_time else max(1, min(most, self.context.max_outputs // 2))

    def _make(self, size: int, num_ids: int) -> None:
        self._open(self.kind.new_context(self.model, self._engine, size, num_ids, bool(self._main)))
        self._num_reserved = num_ids
        self._tell_followers(self.context)

    def _open(self, context: Context) -> None:
        memory = self.kind(context)
        # A drafter's texts are cheap to prefill again, unless they can go on from nowhere else.
        has_store = not self._main or memory.has_state
        self.store = KVStore(context, memory, *self._for_store) if has_store else None
        self.context, self.memory, self.size = context, memory, context.size
        self._forget()

    def _preempt_all(self) -> None:
        for preempt in list(self._preempts.values()):
            preempt()

    def _tell_followers(self, context: Context | None) -> None:
        for follower in list(self._followers):
            follower.follow(context)
