"""Replaying a corpus or a log, to see what drafting would gain."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from cache_formats.support.errors import UsageError
from cache_formats.support.jit import clock
from lookup_cli.jobs.held_out import Overlap
from lookup_cli.jobs.settings import Progress
from lookup_cli.llama.settings import Engine
from lookup_cli.spec.costs.curve import Doubles, linear_cost
from lookup_cli.spec.draft_files import open_sources
from lookup_cli.spec.loop import ratio
from lookup_cli.spec.replay import Recording, Replay, replay_limits
from lookup_cli.spec.settings import DraftFiles, ModelledSeconds, Speculation
from lookup_cli.spec.sources import make_drafter

if TYPE_CHECKING:
    from lookup_cli.llama.tokenizer import Tokenizer

Result = dict[str, Any]  # The JSON of `stats`.

SWEPT_LENGTHS = (1, 2, 3, 4, 8, 16, 32)
_TYPICAL_CONTEXT = 512
_FAIR_SAMPLE = 1000
_WORTHWHILE = 1.02


def step_costs(
    per_token: float | None, model: Path | None, engine: Engine, modelled: ModelledSeconds | None
) -> Doubles:
    """Return the cost of a step by its draft's size. Without `per_token` it is this machine's."""
    if per_token is not None:
        return linear_cost(per_token)
    if model is None:
        raise UsageError(
            "--verify-cost measured: needs the model to time; give -m FILE or -hf REPO"
        )
    from lookup_cli.engine.loaded_model import LoadedModel

    return LoadedModel(model, engine, modelled=modelled).measured_curve().relative(_TYPICAL_CONTEXT)


class _Run(NamedTuple):
    speculation: Speculation
    replay: Replay
    cost: Doubles
    open_seconds: float

    def result(self) -> Result:
        speculation, figures = self.speculation, self.replay.figures
        spent = sum(self.cost[sent] * steps for sent, steps in figures.steps_by_sent.items())
        return {
            "spec_type": speculation.spec_type,
            "n_draft": speculation.max_length,
            "n_predict": figures.num_predicted,
            "n_drafted": figures.num_drafted,
            "n_accept": figures.num_accepted,
            "accept": figures.accept_percent,
            "n_steps": figures.num_steps,
            "tokens_per_step": figures.tokens_per_step,
            "modelled_speedup": ratio(figures.num_predicted, float(spent)),
            "t_draft_flat_ms": 1e3 * self.open_seconds,
            "t_draft_ms": 1e3 * figures.draft_seconds,
            "t_draft_us_per_token": ratio(1e6 * figures.draft_seconds, figures.num_drafted),
            "sources": figures.by_source(speculation.source_name),
            "accepted_lengths": figures.accepted_lengths(),
        }


def _run_together(runs: Sequence[_Run], recordings: Iterable[Recording]) -> list[Result]:
    for recording in recordings:
        for run in runs:
            run.replay.add(recording)
    return [run.result() for run in runs]


class Replayer:
    """Opens the caches once, and replays with a fresh drafter each time. No file is changed."""

    def __init__(self, files: DraftFiles, tokenizer: "Tokenizer | None", cost: Doubles) -> None:
        self._has_dynamic = files.dynamic is not None
        if files.dynamic and not files.dynamic.exists():
            logging.getLogger("lookup").warning(
                f"-lcd {files.dynamic}: does not exist, so it counts as empty."
            )
        # As in llama.cpp, each chunk's counts join the dynamic cache even without -lcd.
        self._sources = replace(open_sources(files, tokenizer), has_dynamic=True)
        self._cost, self._files, self._tokenizer = cost, files, tokenizer
        self.overlap = Overlap(self._sources)

    def run(self, speculation: Speculation, recordings: Iterable[Recording]) -> Result:
        return _run_together([self._start(speculation)], recordings)[0]

    def beside_auto(self, rules: Speculation, recordings: Iterable[Recording]) -> list[Result]:
        """Return rows for these rules and for `auto`, and for both without any files that they use.

        They share one pass, so that the input is not held.
        """
        ways = {"llama.cpp's rules": rules, "auto": Speculation()}
        runs = {name: (way, self._start(way), True) for name, way in ways.items()}
        alone = Replayer(DraftFiles(), self._tokenizer, self._cost)
        for name, way in ways.items():
            if bare := self._files.baseline_for({name: way}):
                runs[bare.name] = way, alone._start(way), False
        results = _run_together([run for _, run, _ in runs.values()], recordings)
        return [
            {"name": name, "flags": way.as_flags(), "has_files": has_files, **result}
            for (name, (way, _, has_files)), result in zip(runs.items(), results, strict=True)
        ]

    def _start(self, speculation: Speculation) -> _Run:
        started = clock()
        drafter = make_drafter(speculation, self._sources)
        # A drafter may copy or index the dynamic cache, which is part of opening it.
        open_seconds = self._sources.open_seconds + (clock() - started if self._has_dynamic else 0)
        running = Replay(drafter, replay_limits(self._cost), min_draft=speculation.draft_n_min or 0)
        return _Run(speculation, running, self._cost, open_seconds)

    def compare(
        self,
        speculations: dict[str, Speculation],
        recordings: Sequence[Recording],
        progress: Progress,
    ) -> Result:
        """Return the best row's figures, with all rows, and what the caches brought."""
        progress.begin("Comparing", len(speculations) + 1, in_bytes=False)
        rows = self._rows(speculations, recordings, progress)
        ranked = {row["name"]: speculations[row["name"]] for row in rows}
        result = {**rows[0], "compare": rows, "advice": advise(rows[0]), "brought": None}
        if bare := self._files.baseline_for(ranked):
            alone = Replayer(DraftFiles(), self._tokenizer, self._cost)
            rows += alone._rows({bare.name: ranked[bare.of]}, recordings, progress)
            result["brought"] = bare.brought({row["name"]: row for row in rows}, "modelled_speedup")
        return result

    def _rows(
        self,
        speculations: dict[str, Speculation],
        recordings: Sequence[Recording],
        progress: Progress,
    ) -> list[Result]:
        """Return a row for each, the fastest first. A length that was left open is tuned."""
        rows = []
        for name, speculation in speculations.items():
            is_open = (
                speculation.draft_n_max is None
                and speculation.uses("draft_n_max")
                and not speculation.method.reads_cost
            )
            tried = [
                self.run(choice, recordings)
                for choice in (_at_lengths(speculation) if is_open else [speculation])
            ]
            best = max(tried, key=lambda result: result["modelled_speedup"])
            tuned = replace(speculation, draft_n_max=best["n_draft"]) if is_open else speculation
            rows.append({"name": name, "flags": tuned.as_flags(), **best})
            progress.advance(1)
        return sorted(rows, key=lambda row: -row["modelled_speedup"])

    def sweep(
        self,
        speculations: dict[str, Speculation],
        recordings: Sequence[Recording],
        progress: Progress,
    ) -> dict[str, list[Result]]:
        # The table's own lengths are among them.
        lengths = {*SWEPT_LENGTHS, *(choice.max_length or 1 for choice in speculations.values())}
        progress.begin("Trying draft lengths", len(speculations) * len(lengths), in_bytes=False)
        series: dict[str, list[Result]] = {name: [] for name in speculations}
        for name, speculation in speculations.items():
            for choice in _at_lengths(speculation, lengths):
                series[name].append(self.run(choice, recordings))
                progress.advance(1)
        return series


def _at_lengths(
    speculation: Speculation, wanted: Iterable[int] = SWEPT_LENGTHS
) -> list[Speculation]:
    lengths = {max(length, speculation.draft_n_min or 0) for length in wanted}
    return [
        replace(speculation, draft_n_max=length, draft_steps=None) for length in sorted(lengths)
    ]


def advise(best: Result) -> str:
    if best["n_predict"] < _FAIR_SAMPLE:
        return (
            f"Under {_FAIR_SAMPLE:,} tokens are too few to judge by, since `auto` gains as it "
            "learns; replay a longer text."
        )
    if best["modelled_speedup"] < _WORTHWHILE:
        return (
            "Drafting gains next to nothing on this text at this cost, "
            "so try a static cache of similar text."
        )
    default = ", the default" * (best["flags"] == "--spec-type auto")
    return (
        f"Use {best['flags']}{default}, which should run about {best['modelled_speedup']:.2f}x "
        "as fast as plain decoding on text like this."
    )
