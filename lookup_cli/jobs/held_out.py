"""Judging a cache fairly: by answers that it was not made from."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from cache_formats.cache import write_cache
from cache_formats.identity import Format
from cache_formats.support.errors import UsageError
from cache_formats.tables import BREAK, count_ngrams
from lookup_cli.base.drafts import common_prefix
from lookup_cli.spec.replay import Recording
from lookup_cli.spec.sources import DraftSources

_MOST_OF_AN_ANSWER, _MOST, _LEAST = 32, 1024, 16  # Trigrams to look up.
# Even a large corpus lacks many of a new text's trigrams. Answers that are tokenized beside their
# prompt may begin with other tokens than in the cache.
_SUSPECT_SHARE = 0.97
_COUNTED_SHARE = 0.8


def count_the_first(recordings: Sequence[Recording], cache: Path) -> list[Recording]:
    """Count the first four fifths into a cache, as `create` would, and return the others."""
    if len(recordings) < 2:
        raise UsageError("--hold-out: needs two requests, or two chunks of text, at the least")
    ends = np.cumsum([len(it.completion) for it in recordings])
    num_counted = np.clip(np.searchsorted(ends, _COUNTED_SHARE * ends[-1]) + 1, 1, len(ends) - 1)
    parts, last = [], recordings[0].prompt[:0]
    for prompt, completion, _ in recordings[:num_counted]:
        known = common_prefix(last, prompt)  # A chat's earlier turns count once.
        last = np.concatenate([prompt, completion])
        parts += [last[known:].copy(), np.array([BREAK], np.int32)]
    write_cache(cache, Format.MAPPED, [count_ngrams(np.concatenate(parts), 2)], private=True)
    return list(recordings[num_counted:])


class Overlap:
    """Notices that a cache holds the very answers that are replayed."""

    def __init__(self, sources: DraftSources) -> None:
        self._sources, self._trigrams = sources, list[np.ndarray]()

    def watch(self, recordings: Iterable[Recording]) -> Iterator[Recording]:
        for recording in recordings:
            if len(self._trigrams) < _MOST and len(tokens := recording.completion) > 3:
                starts = np.linspace(1, len(tokens) - 3, _MOST_OF_AN_ANSWER).astype(int)
                self._trigrams += [tokens[at : at + 3].copy() for at in np.unique(starts)]
            yield recording

    @property
    def is_suspect(self) -> bool:
        caches = [it for it in (self._sources.static, self._sources.dynamic) if 2 in it.orders]
        history = self._sources.learned.history.tokens.tobytes()
        num_known = sum(
            trigram.tobytes() in history
            or any(trigram[2] in it.followers(trigram[:2]) for it in caches)
            for trigram in self._trigrams
        )
        return num_known >= max(_LEAST, _SUSPECT_SHARE * len(self._trigrams))
