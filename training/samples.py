"""Positions for training: the features that `auto` saw, and the token that came."""

import itertools
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from transcripts import Transcript

from cache_formats.cache import Cache, write_cache
from cache_formats.identity import Format
from cache_formats.packed import Packed
from cache_formats.tables import BREAK, NO_TOKENS, Tokens, count_ngrams
from lookup_cli.corpus.documents import Corpus
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.jobs.recordings import Chunking, Recordings
from lookup_cli.jobs.settings import SILENT
from lookup_cli.llama.spelling import Spelling, no_spelling
from lookup_cli.llama.tokenizer import Tokenizer
from lookup_cli.spec.auto.drafter import AutoDrafter
from lookup_cli.spec.auto.layout import CANDIDATE_FEATURES, MAX_CANDIDATES, SHARED_FEATURES
from lookup_cli.spec.draft_files import common_tokens
from lookup_cli.spec.replay import Recording
from lookup_cli.spec.settings import Speculation
from lookup_cli.spec.sources import DraftSources

SCALE = 64  # Features are stored as bytes, in steps of 1/64.
SAMPLE = np.dtype(
    [
        ("size", np.int8),
        ("truth", np.int8),  # Which candidate came, or -1.
        ("shared", np.uint8, SHARED_FEATURES),
        ("features", np.uint8, (MAX_CANDIDATES, CANDIDATE_FEATURES)),
    ]
)


class Harvest(NamedTuple):
    samples: list[np.ndarray]
    share: float  # Of the positions, how many to keep.
    rng: np.random.Generator
    common: Tokens = NO_TOKENS
    spelling: Spelling = no_spelling()


class Recorder(AutoDrafter):
    def __init__(self, knowledge: DraftSources, harvest: Harvest) -> None:
        # A replay of token ids has no common text.
        common = harvest.common if harvest.rng.random() < 0.8 else NO_TOKENS
        spelling = harvest.spelling if len(common) or harvest.rng.random() < 0.5 else no_spelling()
        knowledge = replace(knowledge, common=lambda: common, spelling=lambda: spelling)
        super().__init__(Speculation(), knowledge)
        self._recording = harvest

    def learn(self, tokens: Tokens) -> None:
        samples, share, rng = self._recording[:3]
        for index, token in enumerate(tokens.tolist()):
            super().learn(tokens[index : index + 1])
            if self.num_candidates and rng.random() < share:
                candidates = self.position.tokens[: self.num_candidates].tolist()
                truth = candidates.index(token) if token in candidates else -1
                scaled = (
                    (x * SCALE + 0.5).clip(0, 255)
                    for x in (self.position.shared, self.position.features)
                )
                samples.append(np.array((len(candidates), truth, *scaled), SAMPLE))


def _harvest(share: float, tokenizer: Tokenizer) -> Harvest:
    known = common_tokens(tokenizer), tokenizer.spelling
    return Harvest([], share, np.random.default_rng(0), *known)


def read_requests(path: Path, tokenizer: Tokenizer) -> list[Recording]:
    return list(Recordings(Corpus([Input(path)], Reading()), tokenizer, Chunking()).read(SILENT))


def _replay(recordings: Iterable[Recording], knowledge: DraftSources, harvest: Harvest) -> None:
    drafter = Recorder(knowledge, harvest)
    for prompt, completion, _ in recordings:
        drafter.sync(prompt)
        drafter.commit(completion, None)


def _counts(
    recordings: Sequence[Recording], orders: Iterable[int], *, with_prompts: bool
) -> Packed:
    parts = [
        p
        for recording in recordings
        for p in (
            recording.prompt[: len(recording.prompt) * with_prompts],
            recording.completion,
            [BREAK],
        )
    ]
    tokens = np.concatenate(parts).astype(np.int32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "counts.lkc")
        write_cache(path, Format.MAPPED, (count_ngrams(tokens, order) for order in orders))
        return Cache(path).packed


def replayed_samples(
    recordings: list[Recording], foreign: list[Recording], tokenizer: Tokenizer, wanted: int
) -> np.ndarray:
    """Replay one workload in each way that users run: with history, without, and with caches."""
    num_tokens = sum(len(recording.completion) for recording in recordings)
    harvest = _harvest(min(1, 0.5 * wanted / num_tokens), tokenizer)
    _replay(recordings, DraftSources(), harvest._replace(share=harvest.share * 0.7))
    _replay(
        recordings, DraftSources(), harvest._replace(share=harvest.share * 0.3, common=NO_TOKENS)
    )
    thirds = [
        recordings[len(recordings) * n // 3 : len(recordings) * (n + 1) // 3] for n in range(3)
    ]
    unrelated = (
        _counts(foreign, [2], with_prompts=False),
        _counts(foreign, [2, 3, 4], with_prompts=False),
    )
    for index, third in enumerate(thirds):
        others = [recording for other in thirds if other is not third for recording in other]
        statics = [*unrelated, *(_counts(others, range(2, n), with_prompts=False) for n in (3, 6))]
        dynamic = _counts(others[: len(others) // (index + 1)], range(1, 5), with_prompts=True)
        choices = [DraftSources(static=static) for static in statics] + [
            DraftSources(dynamic=dynamic)
        ]
        choices += [replace(choices[-1], static=statics[index])]
        for recording in third:
            _replay([recording], DraftSources(), harvest._replace(share=harvest.share * 0.4))
            _replay(
                [recording],
                choices[harvest.rng.integers(len(choices))],
                harvest._replace(share=harvest.share * 0.4),
            )
        _replay(third, choices[2 * index], harvest._replace(share=harvest.share * 0.2))
    return np.stack(harvest.samples)


def lone_samples(recordings: Iterable[Recording], tokenizer: Tokenizer) -> np.ndarray:
    """Replay each request with no history."""
    harvest = _harvest(1, tokenizer)
    for recording in recordings:
        _replay([recording], DraftSources(), harvest)
    return np.stack(harvest.samples)


def random_samples(common: Tokens) -> np.ndarray:
    """Text with no pattern, so that chance matches are seen for what they are."""
    harvest = Harvest([], 0.5, np.random.default_rng(0))
    for size, known in itertools.product((10, 100, 1000, 49_000), (NO_TOKENS, common)):
        harvest = harvest._replace(common=known)
        ids = harvest.rng.integers(0, size, (4, 1500), np.int32)
        _replay((Recording(row[:1], row[1:]) for row in ids), DraftSources(), harvest)
    return np.stack(harvest.samples)


def live_samples(transcripts: Iterable[Transcript], tokenizer: Tokenizer) -> np.ndarray:
    """Replay a real model's steps, so that the weights learn what its logits are worth."""
    harvest = _harvest(1, tokenizer)
    for transcript in transcripts:
        drafter = Recorder(DraftSources(), harvest)
        drafter.sync(transcript.prompt)
        for tokens, rows in transcript.steps:
            drafter.commit(tokens, None)
            drafter.remember(*rows)
    return np.stack(harvest.samples)
