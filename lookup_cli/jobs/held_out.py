"""Noticing that a cache holds the very answers that are replayed, which flatters it."""

from collections.abc import Iterable, Iterator

import numpy as np

from lookup_cli.spec.replay import Recording
from lookup_cli.spec.sources import DraftSources

_MOST_OF_AN_ANSWER, _MOST, _LEAST = 32, 1024, 16  # Trigrams to look up.
# Even a large corpus lacks many of a new text's trigrams. Answers that are tokenized beside their
# prompt may begin with other tokens than in the cache.
_SUSPECT_SHARE = 0.97


class Overlap:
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
