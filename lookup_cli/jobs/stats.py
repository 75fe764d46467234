"""Replaying a corpus or a log, to see what drafting would gain."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from cache_formats.identity import Vocabulary
from cache_formats.jit import clock
from lookup_cli.decoding.figures import Figures, ratio
from lookup_cli.decoding.replay import Request, replay, replay_limits
from lookup_cli.drafting.catalog import make_drafter
from lookup_cli.drafting.settings import Speculation
from lookup_cli.jobs.sources import Sources, open_knowledge


@dataclass(frozen=True)
class ReplayResult:
    speculation: Speculation
    figures: Figures
    cost: NDArray[np.float64]
    open_seconds: float

    @property
    def modelled_speedup(self) -> float:
        spent = sum(self.cost[sent] * steps for sent, steps in self.figures.steps_by_sent.items())
        return ratio(self.figures.num_predicted, float(spent))

    def as_json(self) -> dict[str, object]:
        figures = self.figures
        return {
            "spec_type": self.speculation.spec_type,
            "n_draft": self.speculation.max_length,
            "n_predict": figures.num_predicted,
            "n_drafted": figures.num_drafted,
            "n_accept": figures.num_accepted,
            "accept": figures.accept_percent,
            "n_steps": figures.num_steps,
            "tokens_per_step": figures.tokens_per_step,
            "modelled_speedup": self.modelled_speedup,
            "t_draft_flat_ms": 1e3 * self.open_seconds,
            "t_draft_ms": 1e3 * figures.draft_seconds,
            "t_draft_us_per_token": ratio(1e6 * figures.draft_seconds, figures.num_drafted),
            "sources": figures.by_source(),
            "accepted_lengths": figures.accepted_lengths(),
        }


class Replayer:
    """Opens the caches once, and replays with a fresh drafter each time. No file is changed."""

    def __init__(
        self, sources: Sources, vocabulary: Vocabulary | None, cost: NDArray[np.float64]
    ) -> None:
        if sources.dynamic and not sources.dynamic.exists():
            logging.getLogger("lookup").warning(
                f"-lcd {sources.dynamic}: does not exist, so it counts as empty."
            )
        started = clock()
        # As in llama.cpp, each chunk's counts join the dynamic cache even without -lcd.
        self._knowledge = replace(open_knowledge(sources, vocabulary), has_dynamic=True)
        self._open_seconds = clock() - started
        self._has_dynamic = sources.dynamic is not None
        self._cost = cost

    def run(self, speculation: Speculation, requests: Iterable[Request]) -> ReplayResult:
        started = clock()
        drafter = make_drafter(speculation, self._knowledge)
        # A drafter may copy or index the dynamic cache, which is part of opening it.
        open_seconds = self._open_seconds + (clock() - started if self._has_dynamic else 0)
        limits = replay_limits(self._cost)
        figures = replay(drafter, requests, limits, min_draft=speculation.draft_n_min or 0)
        return ReplayResult(speculation, figures, self._cost, open_seconds)
