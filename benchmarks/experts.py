"""Drafting on a mixture of experts, modelled: real passes, and recordings decide what is accepted.

The weights are random, but for routers that choose the experts of a published trace. A step of n
tokens takes the trace's next n, siblings too. Passes are scaled up to the whole model's layers.
A few answers of each workload get real passes. The others are replayed at the costs found so far.
"""

import csv
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import alternate, arguments, print_markdown
from benchmarks.published_shapes import SHAPES, Shape, write_shape
from lookup_cli.base.drafts import Drafter
from lookup_cli.corpus.documents import Corpus
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.jobs.recordings import Chunking, Recordings
from lookup_cli.jobs.settings import SILENT
from lookup_cli.kv.manager import KVManager
from lookup_cli.kv.sequence import SequenceKV
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.settings import Engine
from lookup_cli.llama.tokenizer import Tokenizer
from lookup_cli.spec import loop
from lookup_cli.spec.costs.model import CostModel
from lookup_cli.spec.costs.pricing import Pricing
from lookup_cli.spec.draft_files import open_sources
from lookup_cli.spec.replay import Recording, ReplayTarget, replay, replay_limits
from lookup_cli.spec.runner import Runner
from lookup_cli.spec.settings import PLAIN, DraftFiles, Speculation
from lookup_cli.spec.sources import make_drafter
from tests.rig.stepping import prefilled


class Model(NamedTuple):
    weights: str
    trace: str
    num_layers: int  # Of the whole model.


MODELS = {
    "Qwen3-30B-A3B": Model("Q4_K", "qwen3-30b-a3b.csv", 48),
    "gpt-oss-20b": Model("MXFP4", "gpt-oss-120b.csv", 24),
}
SIZES, CONTEXT, PROMPT, PLAIN_TOKENS = (1, 2, 4, 8, 16), 2048, 256, 24


def routing_of(trace: Path, shape: Shape) -> np.ndarray:
    """Rate experts by token and layer. A trace has too few, so two of its layers are joined."""
    with trace.open() as file:
        rows = [list(map(int, row["experts"].split())) for row in csv.DictReader(file)]
    num_tokens = sum(1 for line in trace.read_text().splitlines() if line.split(",")[1] == "0")
    chosen = np.reshape(rows, (num_tokens, -1, len(rows[0]))) % shape.metadata["expert_count"]
    ratings = np.zeros((len(chosen), len(shape.layers), shape.metadata["expert_count"]))
    stride = chosen.shape[1] // len(shape.layers)
    for token, layer in np.ndindex(ratings.shape[:2]):
        experts = chosen[token, layer * stride + 1 :][:2].ravel()
        np.maximum.at(ratings[token, layer], experts, np.linspace(2, 1, len(experts)))
    return ratings


class Passes(ReplayTarget):
    def __init__(self, completion: np.ndarray, kv: SequenceKV) -> None:
        super().__init__(completion, None)
        self._kv = kv

    def keep(self, path: Sequence[int], tokens: Sequence[int]) -> None:
        self._kv.keep(path, tokens)


class Rig:
    def __init__(self, path: Path, num_traced: int, scale: float, kernels: str) -> None:
        self._engine = Engine(threads=Engine().num_threads, kernels=kernels)
        self._model, self._scale = GgufModel(path, self._engine), scale
        self._traced = np.arange(num_traced, dtype=np.int32)
        self._kv = KVManager(self._model, self._engine, lambda *_: 0.0)
        self._kv.reserve(CONTEXT, 1, 1)

    def new_runner(self) -> Runner:
        """Its cost curve is the guess with which a first answer starts."""
        return Runner(self._kv, CostModel(self._model, self._engine, None), lambda: self._traced)

    def answer(
        self, runner: Runner, speculation: Speculation, drafter: Drafter, recording: Recording
    ) -> tuple[float, int]:
        """Return the seconds that a recorded answer takes, and its steps."""
        kv = prefilled(runner, np.resize(self._traced, PROMPT))
        target, pricing = Passes(recording.completion, kv), Pricing(runner.costs, speculation)
        drafter.sync(recording.prompt)
        seconds, num_steps, is_last = 0.0, 0, False
        while not is_last:
            limits = pricing.limits(kv, self._kv.share(), CONTEXT)
            limits.plain_seconds *= self._scale
            proposal = loop.propose(drafter, target, limits, 0)
            part = kv.stage(proposal.draft)
            tokens = np.arange(part.length, part.num_held) % len(self._traced)
            runner.run([part._replace(tokens=tokens.tolist())])
            step = loop.verify(drafter, target, proposal, None, target.is_used_up)
            seconds += self._scale * runner.costs.last_seconds + step.draft_seconds
            num_steps, is_last = num_steps + 1, step.is_last
        self._kv.release(kv)
        return seconds, num_steps


def step_costs(rigs: dict[str, Rig], scale: float) -> list[list[str]]:
    steps = {name: rig.new_runner().time_steps(SIZES * 12, 32) for name, rig in rigs.items()}
    for timings in steps.values():
        next(timings)
    found = alternate(steps, range(12), lambda name, _: [next(steps[name]) for _ in SIZES])
    rows = []
    for name, rounds in found.items():
        steps[name].close()
        seconds = [statistics.median(times) for times in zip(*rounds, strict=True)]
        costs = (f"{it / seconds[0]:.2f}" for it in seconds[1:])
        rows.append([name, f"{1e3 * scale * seconds[0]:.0f}", *costs])
    return rows


def speedups(
    rig: Rig, recordings: list[Recording], num_real: int, tokenizer: Tokenizer
) -> list[str]:
    """Return times plain and tokens a step: for answers with real passes, and for the others."""
    sources, auto = open_sources(DraftFiles(), tokenizer), Speculation()
    sides = {way: (rig.new_runner(), way, make_drafter(way, sources)) for way in (PLAIN, auto)}
    (runner, _, drafter), replayed = sides[auto], np.zeros(3)

    def answer(way: Speculation, recording: Recording) -> tuple[float, int, int]:
        """Plain steps are all alike, so a few stand for the answer."""
        size = len(recording.completion)
        own = recording.completion[: PLAIN_TOKENS if way is PLAIN else size]
        seconds, num_steps = rig.answer(*sides[way], recording._replace(completion=own))
        return seconds * size / len(own), num_steps, size

    def real_ones() -> Iterator[Recording]:
        for numbers in np.array_split(range(len(recordings)), num_real):
            first, *others = recordings[numbers[0] : numbers[-1] + 1]
            yield first
            cost = runner.costs.curve.relative(PROMPT)
            found = replay(drafter, others, replace(replay_limits(cost), refeed_cost=0.0))
            spent = sum(cost[size] * count for size, count in found.steps_by_sent.items())
            replayed[:] += spent, found.num_steps, found.num_predicted

    plain, real = (np.sum(it, axis=0) for it in alternate(sides, real_ones(), answer).values())
    return [
        f"{plain[0] / real[0]:.2f}, {real[2] / real[1]:.2f}",
        f"{replayed[2] / replayed[0]:.2f}, {replayed[2] / replayed[1]:.2f}",
    ]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("workloads", type=Path, help="has a .jsonl for each workload")
    parser.add_argument("traces", type=Path, help="has the routing of each model")
    parser.add_argument("--shapes", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--answers", type=int, default=8, help="with real passes, evenly spaced")
    options = parser.parse_args()
    tokenizer, workloads = Tokenizer.open(options.model), {}
    for path in sorted(options.workloads.glob("*.jsonl")):
        corpus = Corpus([Input(path)], Reading())
        workloads[path.stem] = list(Recordings(corpus, tokenizer, Chunking()).read(SILENT))
    for name in options.shapes:
        shape, model = SHAPES[name], MODELS[name]
        routing, scale = (
            routing_of(options.traces / model.trace, shape),
            model.num_layers / len(shape.layers),
        )
        with tempfile.TemporaryDirectory() as folder:
            path = write_shape(Path(folder, "random.gguf"), shape, model.weights, routing)
            rigs = {
                kernels: Rig(path, len(routing), scale, kernels) for kernels in ("own", "llama")
            }
            header = [name, "a plain step, ms", *(f"a step of {size}" for size in SIZES[1:])]
            print_markdown(header, step_costs(rigs, scale))
            cells = [
                speedups(rigs["own"], it, options.answers, tokenizer) for it in workloads.values()
            ]
            rows = zip(("real passes", "the other answers"), *cells, strict=True)
            print_markdown([f"{name}: times plain, tokens a step", *workloads], rows)


if __name__ == "__main__":
    main()
