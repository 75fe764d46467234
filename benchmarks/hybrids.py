"""A random hybrid of Qwen3.5-0.8B's shape: four requests at once, and what a step costs."""

import sys
import time
from pathlib import Path

import numpy as np
from harness import ROOT, print_machine, print_markdown, spread

from cache_formats.support.files import user_cache_folder
from lookup_cli.api import Model
from lookup_cli.llama.settings import Sampling
from lookup_cli.spec.settings import Speculation

ROUNDS, PROMPT, ANSWER = 3, 32, 96


def random_model() -> Path:
    sys.path.append(str(ROOT / "tests"))
    from tiny_models import Shape, write_model

    if not (path := user_cache_folder() / "random-qwen35-0.8b.gguf").exists():
        shape = Shape(1024, 3584, 8, 2, 256, layers=24, interval=4, rank=16, groups=16, state=128)
        write_model(
            path, "qwen35", shape=shape, weights="Q4_K", padding=248_320 - 259, context=8192
        )
    return path


def main() -> None:
    print_machine()
    model, random = Model(random_model()), np.random.default_rng(0)
    settings = {"max_tokens": ANSWER, "sampling": Sampling(temperature=0, ignore_eos=True)}
    rows = []
    for spec_type in ("none", "auto"):
        ratios, num_same = [], 0
        for number in range(-1, ROUNDS):  # The first round warms up.
            prompts = random.integers(100, 250, (4, PROMPT if number >= 0 else 2)).tolist()
            seconds, tokens = {}, {}
            for parallel in (4, 1)[:: -1 if number % 2 == 0 else 1]:
                session = model.session(Speculation(spec_type=spec_type))
                records = [{"prompt": prompt} for prompt in prompts]
                model._loaded.allow_parallel(4)
                model._loaded.core.call(model._loaded.runner.slots.clear)
                started = time.perf_counter()
                results = session.generate_many(
                    records,
                    parallel=parallel,
                    **settings | ({"max_tokens": 2} if number < 0 else {}),
                )
                tokens[parallel] = [result["tokens"] for result in results]
                seconds[parallel] = time.perf_counter() - started
            ratios += [seconds[1] / seconds[4]] * (number >= 0)
            num_same += number >= 0 and tokens[1] == tokens[4]
        rows.append([spec_type, spread(ratios), f"{num_same} of {ROUNDS}"])
    print_markdown(["drafting", "four at once, times sooner than one by one", "identical"], rows)
    seconds = model._loaded.cost_curve().seconds(100)
    costs = ", ".join(f"{seconds[size - 1] / seconds[0]:.2f}" for size in (2, 4, 8))
    print(f"A plain step takes {1e3 * seconds[0]:.0f} ms. Steps of 2, 4 and 8 cost {costs}.")


if __name__ == "__main__":
    main()
