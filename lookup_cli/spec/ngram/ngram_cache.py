"""`ngram-cache`: llama.cpp's context, dynamic and static caches, under its rules."""

import numpy as np

from cache_formats.tables import Tokens
from lookup_cli.base.drafts import Draft, Limits, Source, StepLogits, common_prefix, with_room
from lookup_cli.spec.ngram import kernels, trie
from lookup_cli.spec.ngram.kernels import MAX_KEY, MIN_PERCENT, MIN_SAMPLE, Integers
from lookup_cli.spec.ngram.trie import Trie
from lookup_cli.spec.settings import Speculation
from lookup_cli.spec.sources import DraftSources

_NODES_PER_TOKEN = MAX_KEY + 1


class NgramCacheDrafter:
    def __init__(self, speculation: Speculation, sources: DraftSources) -> None:
        self._max_length = speculation.max_length
        self._static = sources.static
        self._carries_over = sources.has_dynamic
        self._context, self._dynamic = trie.new_trie(), trie.new_trie()
        for table in sources.dynamic_tables():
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
        draft.size = kernels.propose(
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
        kernels.observe(self._context, self._state, self._tokens, self._length, tokens)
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


def _initial_state(speculation: Speculation) -> Integers:
    state, values = np.zeros((kernels.STATE_ROWS, MAX_KEY), np.int64), vars(speculation.values)
    for cache in (Source.CONTEXT, Source.DYNAMIC, Source.STATIC):
        state[MIN_SAMPLE + cache] = values[f"{cache.name.lower()}_min_sample"]
        state[MIN_PERCENT + cache] = values[f"{cache.name.lower()}_min_percent"]
    return state
