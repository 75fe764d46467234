"""`auto` beside the tuned n-gram drafters on recorded workloads, and its calibration.

Each workload is replayed with weights that were trained without it, by training/train.py.
"""

import itertools
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import arguments, print_markdown
from cache_formats.learned import Learned
from lookup_cli.corpus.documents import Corpus
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.jobs.recordings import Chunking, Recordings
from lookup_cli.jobs.settings import SILENT
from lookup_cli.llama.tokenizer import Tokenizer
from lookup_cli.spec.auto.drafter import AutoDrafter
from lookup_cli.spec.auto.network import NUM_ROWS, SHAPE_NAME
from lookup_cli.spec.costs.curve import linear_cost
from lookup_cli.spec.draft_files import open_sources
from lookup_cli.spec.replay import Recording, replay, replay_limits
from lookup_cli.spec.settings import DraftFiles, Speculation
from lookup_cli.spec.sources import DraftSources, make_drafter

COSTS = (0.25, 0.02)
LENGTHS = (1, 2, 3, 4, 8, 16, 32)
PEERS = {
    "`ngram-cache`, tuned": [Speculation(spec_type="ngram-cache", draft_n_max=n) for n in LENGTHS],
    "`prompt-lookup`, tuned": [
        Speculation(
            spec_type="prompt-lookup", draft_n_max=n, prompt_lookup_min=low, prompt_lookup_max=8
        )
        for n, low in itertools.product(LENGTHS[1:], (1, 2, 3))
    ],
}
MIN_SAMPLES = 500


def held_out(folder: Path, workload: Path, tokenizer: Tokenizer) -> DraftSources:
    trained = np.load(folder / f"without-{workload.stem}.npy")
    weights = np.pad(trained, [(0, NUM_ROWS - len(trained)), (0, 0)])
    learned = Learned(weights={SHAPE_NAME: weights.ravel()})
    return replace(open_sources(DraftFiles(), tokenizer), has_dynamic=True, learned=learned)


def speedups(
    speculation: Speculation, sources: DraftSources, requests: list[Recording], branches: int = 64
) -> list[float]:
    results, figures = [], None
    for cost in COSTS:
        if figures is None or speculation.method.reads_cost:
            limits = replace(replay_limits(linear_cost(cost)), max_branches=branches)
            figures = replay(make_drafter(speculation, sources), requests, limits)
        results.append(figures.num_predicted / (figures.num_steps + cost * figures.num_drafted))
    return results


def calibration_gap(sources: DraftSources, requests: list[Recording]) -> float:
    """Return the largest gap, in points, between a tenth's predicted and real hit rates."""
    drafter = AutoDrafter(Speculation(), sources)
    probs, hits = [], []
    for prompt, completion, _ in requests:
        drafter.sync(prompt)
        for index, token in enumerate(completion):
            drafter.commit(completion[index : index + 1], None)
            probs += drafter.position.probs[: drafter.num_candidates].tolist()
            hits += (drafter.position.tokens[: drafter.num_candidates] == token).tolist()
    tenths = np.minimum(np.multiply(probs, 10).astype(int), 9)
    sizes, gaps = np.bincount(tenths), np.bincount(tenths, np.subtract(probs, hits))
    return 100 * max(
        abs(gap / size) for gap, size in zip(gaps, sizes, strict=True) if size >= MIN_SAMPLES
    )


def measure(
    model: Path, weights: Path, with_peers: bool, workload: Path
) -> tuple[dict[str, list[float]], float]:
    corpus, tokenizer = Corpus([Input(workload)], Reading()), Tokenizer.open(model)
    requests = list(Recordings(corpus, tokenizer, Chunking()).read(SILENT))
    sources = held_out(weights, workload, tokenizer)
    rows = {
        name: np.max([speedups(choice, sources, requests) for choice in choices], axis=0).tolist()
        for name, choices in PEERS.items()
        if with_peers
    }
    rows["`auto`, chains only"] = speedups(Speculation(), sources, requests, branches=1)
    rows["**`auto`**"] = speedups(Speculation(), sources, requests)
    return rows, calibration_gap(sources, requests)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("folder", type=Path, help="has a .jsonl for each workload")
    parser.add_argument("--weights", type=Path, default=Path("build/training"))
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    options = parser.parse_args()
    workloads = sorted(options.folder.glob("*.jsonl"))
    with ProcessPoolExecutor() as pool:  # Nothing here is timed.
        results = list(
            pool.map(partial(measure, options.model, options.weights, options.peers), workloads)
        )
    names = [path.stem for path in workloads]
    for index, cost in enumerate(COSTS):
        rows = (
            [name, *(f"{rows[name][index]:.3f}" for rows, _ in results)] for name in results[0][0]
        )
        print_markdown([f"`--verify-cost {cost}`", *names], rows)
    print_markdown(
        ["calibration", *names],
        [["worst tenth, points off", *(f"{gap:.1f}" for _, gap in results)]],
    )


if __name__ == "__main__":
    main()
