"""Train the weights that `auto` ships, and a set for each workload that has not seen it.

A workload is a .jsonl of prompts and completions. Only weights are written: no text or counts.
The shipped ones saw the five workloads of docs/benchmarks.md, WikiText, names and numbers taken
from it, random tokens, and live answers of SmolLM2-135M, SmolLM2-360M and SmolLM3-3B:

    python training/train.py workloads/*.jsonl --prose wikitext/wiki.valid.raw \\
        --avoid prompts/*.jsonl --large-model SmolLM3-3B.gguf

That takes about 20 minutes on two cores. After changing a feature, delete build/training/*.samples;
the models' answers beside them stay valid. Weights that a .lkc learned under an earlier shape of
the network are kept, with zeros for the new features.
"""

import argparse
import itertools
import json
import os
import pickle
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from extractions import extractions
from fit import fit
from samples import live_samples, lone_samples, random_samples, read_requests, replayed_samples
from transcripts import transcribe

from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.llama.settings import Engine
from lookup_cli.llama.tokenizer import Tokenizer
from lookup_cli.models.hub import fetch_model
from lookup_cli.spec.draft_files import common_tokens
from lookup_cli.spec.replay import Recording

SHIPPED = Path(__file__).parent.parent / "lookup_cli/spec/auto/weights.npy"
# Each model, and how many prompts of each workload it answers. Prose gets twice as many.
LIVE_MODELS = {"HuggingFaceTB/SmolLM2-135M-Instruct": 10, "HuggingFaceTB/SmolLM2-360M-Instruct": 6}
LARGE_MODEL_PROMPTS = 6
LIVE_TOKENS = 128
LIVE_REPEATS = 3  # Live samples are few, and the only ones with logits.
MAX_LIVE_PROMPT = 1200
PROSE_TASKS = (
    "Summarize this:\n\n{}",
    "{}\n\nWho or what is this about, and what do we learn?",
    "Write this out again, with any mistakes corrected:\n\n{}",
    "{}\n\nList the main facts above.",
    "Explain this to a child:\n\n{}",
)
SAMPLES_PER_WORKLOAD, NUM_EXTRACTIONS = 90_000, 700


def kept(path: Path, make: Callable[[], Any]) -> Any:
    if not path.exists():
        path.write_bytes(pickle.dumps(make()))
    return pickle.loads(path.read_bytes())


def workload_prompts(path: Path, avoid: str) -> list[str]:
    """Take the ends of a workload's last prompts, but none whose text a live benchmark has."""
    prompts = [json.loads(line)["prompt"] for line in path.read_text().splitlines()]
    fresh = [p[-MAX_LIVE_PROMPT:] for p in prompts if json.dumps(p[-150:])[1:-1] not in avoid]
    return fresh[::-3]


def paragraphs_of(path: Path) -> list[str]:
    """Return paragraphs, without the spaces that WikiText puts around punctuation."""
    lines = [line.strip() for line in path.read_text().splitlines() if 700 < len(line) < 1100]
    return [re.sub(r" @(.)@ | (?=[,.;:)']\W|'s|\.$)|(?<=\() ", r"\1", line) for line in lines]


def prose_prompts(paragraphs: list[str]) -> list[str]:
    return [task.format(text) for task, text in zip(itertools.cycle(PROSE_TASKS), paragraphs[::8])]


def collect(options: argparse.Namespace) -> dict[str, np.ndarray]:
    models = {fetch_model(name): count for name, count in LIVE_MODELS.items()}
    models[options.large_model] = LARGE_MODEL_PROMPTS
    tokenizer, load = (
        Tokenizer.open(next(iter(models))),
        cache(partial(LoadedModel, engine=Engine())),
    )
    common = common_tokens(tokenizer)
    avoid = "".join(path.read_text() for path in options.avoid)
    prose: list[Recording] = read_requests(options.prose, tokenizer)
    pieces = [
        Recording(r.completion[at : at + 300], r.completion[at + 300 : at + 700])
        for r in prose[:12]
        for at in range(0, 3400, 700)
    ]

    def with_live(name: str, make: Callable[[], np.ndarray], prompts: list[str]) -> np.ndarray:
        parts, waiting = [kept(options.work / f"{name}.samples", make)], iter(prompts)
        for model, count in models.items():
            chosen = list(itertools.islice(waiting, count * (2 if name == "prose" else 1)))
            transcripts = kept(
                options.work / f"{name}-{model.stem}.transcripts",
                lambda m=model, texts=chosen: transcribe(load(m), texts, LIVE_TOKENS),  # type: ignore[misc]
            )
            parts += [live_samples(transcripts, Tokenizer.open(model))] * LIVE_REPEATS
        print(f"{name}: {[len(part) for part in parts]} samples", flush=True)
        return np.concatenate(parts)

    make = partial(replayed_samples, pieces, prose[12:], tokenizer, 30_000)
    paragraphs = paragraphs_of(options.prose)
    asked = (
        Recording(*(tokenizer.encode(text.encode()) for text in pair))
        for pair in extractions(paragraphs, NUM_EXTRACTIONS)
    )
    samples = {
        "random": kept(options.work / "random.samples", partial(random_samples, common)),
        "prose": with_live("prose", make, prose_prompts(paragraphs)),
        "extraction": kept(
            options.work / "extraction.samples", partial(lone_samples, asked, tokenizer)
        ),
    }
    for path in options.workloads:
        recordings = read_requests(path, tokenizer)
        make = partial(replayed_samples, recordings, prose, tokenizer, SAMPLES_PER_WORKLOAD)
        samples[path.stem] = with_live(path.stem, make, workload_prompts(path, avoid))
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path, nargs="+")
    parser.add_argument("--prose", type=Path, required=True, help="a megabyte of plain text")
    parser.add_argument("--large-model", type=Path, required=True, help="a GGUF that reasons")
    parser.add_argument("--avoid", type=Path, nargs="*", default=[], help="benchmark prompts")
    parser.add_argument(
        "--work", type=Path, default=Path("build/training"), help="keeps the samples"
    )
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--held-out-only", action="store_true", help="keep the shipped weights")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)

    by_name = collect(options)
    names = np.repeat(list(by_name), [len(part) for part in by_name.values()])
    samples = np.concatenate(list(by_name.values()))
    outputs = {
        options.work / f"without-{path.stem}.npy": names != path.stem for path in options.workloads
    }
    if not options.held_out_only:
        outputs[SHIPPED] = np.ones(len(samples), bool)

    def train(path: Path) -> None:
        np.save(path, fit(samples, np.flatnonzero(outputs[path]), options.epochs))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(train, outputs))


if __name__ == "__main__":
    main()
