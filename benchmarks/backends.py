"""Our kernels beside llama.cpp's: start-up, memory, and a busy machine."""

import statistics
import subprocess
import sys
from pathlib import Path

import psutil
from harness import arguments, ours, print_machine, print_markdown

from lookup_cli.llama.context import Context
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.settings import Engine

KERNELS = ("own", "llama")
NUM_LOADS, ROUNDS = 50, 3


def first_token(model: Path) -> list[list[str]]:
    flags = ("generate", "-m", model, "-p", "Hello", "-n", 1, "--kernels")
    # The first round compiles, and measures the cost curves.
    rounds = [[ours(*flags, name) for name in KERNELS] for _ in range(ROUNDS + 1)][1:]
    sides = list(zip(*rounds, strict=True))
    return [
        ["first token, s", *(f"{statistics.median(r.seconds for r in s):.2f}" for s in sides)],
        ["peak memory, MB", *(f"{max(run.peak_mb for run in side):,.0f}" for side in sides)],
    ]


def beside_a_busy_process(model: Path) -> str:
    flags = ("generate", "-m", model, "-p", "Once upon a time", "-n", 48, "--temp", 0)
    busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        rounds = [
            [ours(*flags, *more).json["tokens_per_second"] for more in (("-t", 1), (), ("-t", 2))]
            for _ in range(ROUNDS)
        ]
    finally:
        busy.kill()
    free, two = (statistics.median(run[side] / run[0] for run in rounds) for side in (1, 2))
    return f"Beside one busy process, of the speed of `-t 1`: {free:.0%}; with `-t 2`, {two:.0%}."


def after_many_loads(model: Path) -> str:
    sizes = []
    for _ in range(NUM_LOADS):
        Context(GgufModel(model, Engine()), Engine(), 256, 1).decode([0], [0], 1)
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    return f"Memory after 10 and {NUM_LOADS} loads: {sizes[9]:.0f} and {sizes[-1]:.0f} MB."


def main() -> None:
    args = arguments(__doc__).parse_args()
    print_machine()
    rows = first_token(args.model)
    print(beside_a_busy_process(args.model), after_many_loads(args.model), "", sep="\n", flush=True)
    print_markdown(["", "ours", "llama.cpp's"], rows)


if __name__ == "__main__":
    main()
