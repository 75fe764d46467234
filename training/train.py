"""Train the weights that `auto` ships, and a set for each workload that has not seen it.

A workload is a .jsonl of prompts and completions. Only weights are written: no text or counts.
"""

import argparse
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from fit import fit
from samples import live_samples, random_samples, read_requests, replayed_samples

from lookup_cli.decoding.replay import Request
from lookup_cli.jobs.loaded_model import LoadedModel
from lookup_cli.model.hub import fetch_model
from lookup_cli.model.settings import Engine

SHIPPED = Path(__file__).parent.parent / "lookup_cli/drafting/auto/weights.npy"
# Each model, and how many prompts of each workload it answers.
LIVE_MODELS = {"HuggingFaceTB/SmolLM2-135M-Instruct": 12, "HuggingFaceTB/SmolLM2-360M-Instruct": 6}
LIVE_TOKENS = 200
MAX_LIVE_PROMPT = 2500
SAMPLES_PER_WORKLOAD = 90_000


def kept(path: Path, make: Callable[[], np.ndarray]) -> np.ndarray:
    if not path.exists():
        np.save(path, make())
    return np.load(path)


def live_prompts(path: Path, count: int, avoid: str) -> list[str]:
    """Take short prompts from a workload's end, but none whose text a live benchmark has."""
    prompts = [json.loads(line)["prompt"] for line in path.read_text().splitlines()]
    fresh = [
        p for p in prompts if len(p) < MAX_LIVE_PROMPT and json.dumps(p[-150:])[1:-1] not in avoid
    ]
    return fresh[::-3][:count]


def collect(options: argparse.Namespace) -> dict[str, np.ndarray]:
    models = {
        LoadedModel(fetch_model(name), Engine()): count for name, count in LIVE_MODELS.items()
    }
    tokenizer = next(iter(models)).tokenizer
    avoid = "".join(path.read_text() for path in options.avoid)
    prose: list[Request] = read_requests(options.prose, tokenizer)
    pieces = [
        Request(r.completion[at : at + 300], r.completion[at + 300 : at + 700])
        for r in prose[:12]
        for at in range(0, 3400, 700)
    ]
    samples = {
        "random": kept(options.work / "random.npy", random_samples),
        "prose": kept(
            options.work / "prose.npy", partial(replayed_samples, pieces, prose[12:], 30_000)
        ),
    }
    for path in options.workloads:
        make = partial(
            replayed_samples, read_requests(path, tokenizer), prose, SAMPLES_PER_WORKLOAD
        )
        parts = [kept(options.work / f"{path.stem}.npy", make)]
        for model, count in models.items() if options.live else ():
            make = partial(live_samples, model, live_prompts(path, count, avoid), LIVE_TOKENS)
            # Live samples are few, and the only ones with logits, so they count twice.
            parts += [kept(options.work / f"{path.stem}-{model.gguf.name}.npy", make)] * 2
        samples[path.stem] = np.concatenate(parts)
        print(f"{path.stem}: {[len(part) for part in parts]} samples", flush=True)
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path, nargs="+")
    parser.add_argument("--prose", type=Path, required=True, help="a megabyte of plain text")
    parser.add_argument("--avoid", type=Path, nargs="*", default=[], help="benchmark prompts")
    parser.add_argument(
        "--work", type=Path, default=Path("build/training"), help="keeps the samples"
    )
    parser.add_argument("--live", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)

    by_name = collect(options)
    names = np.repeat(list(by_name), [len(part) for part in by_name.values()])
    samples = np.concatenate(list(by_name.values()))
    outputs = {
        options.work / f"without-{path.stem}.npy": names != path.stem for path in options.workloads
    }
    outputs[SHIPPED] = np.ones(len(samples), bool)

    def train(path: Path) -> None:
        np.save(path, fit(samples, np.flatnonzero(outputs[path]), options.epochs))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(train, outputs))


if __name__ == "__main__":
    main()
