"""`ngram-cache`: llama.cpp's context, dynamic and static caches, under its rules."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numba
import numpy as np

from cache_formats.tables import Tokens
from lookup_cli.base.drafts import Draft, Limits, StepLogits, common_prefix, with_room
from lookup_cli.spec.ngram import kernels, trie
from lookup_cli.spec.ngram.kernels import MAX_KEY, MIN_PERCENT, MIN_SAMPLE, Integers
from lookup_cli.spec.ngram.trie import Trie
from lookup_cli.spec.settings import Speculation
from lookup_cli.spec.sources import Knowledge

Threshold = int | tuple[int, ...]

_NODES_PER_TOKEN = MAX_KEY + 1


class NgramCacheDrafter:
    def __init__(self, speculation: Speculation, knowledge: Knowledge) -> None:
        self._max_length = speculation.max_length
        self._static = knowledge.static
        self._carries_over = knowledge.has_dynamic
        self._context, self._dynamic = trie.new_trie(), trie.new_trie()
        for table in knowledge.dynamic_tables():
            if table.order <= MAX_KEY:
                self._dynamic = trie.plus_table(self._dynamic, table)
        self._state = _initial_state(speculation)
        self._marks = np.zeros(kernels.MARK_WORDS, np.int64)
        self._mark_users = np.zeros((kernels.MARK_WORDS, 64), np.int32)
        self._mark(self._dynamic, +1)
        self._draft = Draft(self._max_length)
        self._tokens: Tokens = np.zeros(self._max_length, np.int32)
        self._length = 0
        self._room = 0  # The length that the context can reach before anything must grow.
        self._reserve(0)

    def sync(self, tokens: Tokens) -> None:
        if common_prefix(tokens, self._tokens[: self._length]) < self._length:
            if self._carries_over:
                self._mark(self._context, -1)
                self._dynamic = trie.plus_trie(self._dynamic, self._context)
                self._mark(self._context, +1)
            trie.clear(self._context)
            self._length = 0
            self._state[:MIN_SAMPLE] = 0  # The suffixes' rows come first.
            self._reserve(0)
        self.commit(tokens[self._length :], None)

    def propose(self, limits: Limits) -> Draft:
        draft = self._draft
        draft.size = self._propose(
            self._caches,
            self._state,
            self._tokens,
            self._length,
            draft.source,
            min(self._max_length, limits.max_nodes, limits.max_depth),
            draft.tokens,
        )
        return draft

    def commit(self, tokens: Tokens, logits: StepLogits | None) -> None:
        if self._length + len(tokens) > self._room:
            self._reserve(len(tokens))
        tokens = np.ascontiguousarray(tokens, np.int32)
        self._observe(self._context, self._state, self._tokens, self._length, tokens)
        self._length += len(tokens)

    def replay(
        self,
        truth: Tokens,
        min_size: int,
        by_source: Integers,
        by_accepted: Integers,
        by_sent: Integers,
    ) -> None:
        """Replay `truth` in one kernel call, since a call from Python costs more than a step."""
        self._reserve(len(truth))
        kernels.replay(
            self._caches,
            self._state,
            self._tokens,
            self._length,
            self._draft.source,
            (min_size, self._max_length),
            truth,
            by_source,
            by_accepted,
            by_sent,
        )
        self._length += len(truth)

    @cached_property
    def _propose(self) -> Callable[..., int]:
        tokens = self._tokens
        return direct(kernels.propose, self._caches, self._state, tokens, 0, tokens, 0, tokens)

    @cached_property
    def _observe(self) -> Callable[..., None]:
        return direct(kernels.observe, self._context, self._state, self._tokens, 0, self._tokens)

    def _reserve(self, num_tokens: int) -> None:
        num_tokens = max(num_tokens, 256)
        self._tokens = with_room(self._tokens, self._length + num_tokens + self._max_length)
        self._context = trie.with_space(self._context, _NODES_PER_TOKEN * num_tokens)
        self._caches = (self._context, self._dynamic, self._marks, *self._static)
        self._room = self._length + num_tokens

    def _mark(self, changed: Trie, change: int) -> None:
        places = np.empty((changed.slots[-1] + 1, 3), np.int64)
        kernels.mark_keys(
            self._dynamic,
            self._marks,
            self._mark_users,
            change,
            self._state,
            changed,
            places,
        )


def _initial_state(given: Speculation) -> Integers:
    """Set the thresholds. The defaults are the ones that llama.cpp fixes in code."""
    state = np.zeros((kernels.STATE_ROWS, MAX_KEY), np.int64)
    thresholds: list[tuple[int, Threshold | None, Threshold]] = [
        (MIN_SAMPLE + kernels.CONTEXT, given.context_min_sample, (2, 2, 1, 1)),
        (MIN_PERCENT + kernels.CONTEXT, given.context_min_percent, (66, 50, 50, 50)),
        (MIN_SAMPLE + kernels.DYNAMIC, given.dynamic_min_sample, (4, 3, 2, 2)),
        (MIN_PERCENT + kernels.DYNAMIC, given.dynamic_min_percent, (75, 66, 66, 66)),
        (MIN_SAMPLE + kernels.STATIC, given.static_min_sample, 2),
        (MIN_PERCENT + kernels.STATIC, given.static_min_percent, 50),
    ]
    for row, value, default in thresholds:
        state[row] = default if value is None else value
    return state


def direct(kernel: Any, *example: object) -> Callable[..., Any]:
    """Return the kernel as compiled for these arguments. Later calls must pass the same types."""
    compiled: Callable[..., Any] = kernel.compile(tuple(map(numba.typeof, example)))
    return compiled
