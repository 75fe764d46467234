"""Each weight type in a published shape: our kernels in turns with llama.cpp's."""

import argparse
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from harness import ROOT, print_machine, print_markdown, spread
from kernels import CHUNK, Side, in_turns
from published_shapes import SHAPES, write_shape

from lookup_cli.kernels.matmul.formats import FORMATS
from lookup_cli.kernels.matmul.grid_formats import GRID_FORMATS
from lookup_cli.llama.settings import Engine

TYPES = [*GRID_FORMATS, "TQ1_0", "TQ2_0", "Q1_0", "Q2_0", "NVFP4", "F8_E4M3", "Q4_K"]


def timings(sides: list[Side], options: argparse.Namespace) -> dict[tuple[Side, int], list[float]]:
    """Time the prompt's last chunk, and steps after it. Each round's step has other tokens."""
    found: dict[tuple[Side, int], list[float]] = defaultdict(list)
    start = options.depth - options.chunk
    for side in sides:
        for at in range(0, start, CHUNK):
            side.ask("time", at, min(CHUNK, start - at), 0)
    for number in range(options.prompts):
        for side in in_turns(sides, number):
            found[side, options.chunk].append(side.ask("time", start, options.chunk, 0)["all"])
    depth = options.depth
    for number in range(options.rounds):
        for size in (1, 8):
            for side in in_turns(sides, number):
                found[side, size].append(side.ask("time", depth, size, size)["all"])
            depth += size
    return found


def rows_for(weights: str, options: argparse.Namespace) -> list[list[str]]:
    cache = {"cache_type_k": options.cache, "cache_type_v": options.cache}
    packings = options.packings or ["auto", "compact"][: 1 + (weights in GRID_FORMATS)]
    write_shape(options.model, SHAPES[options.shape], weights)
    sides = [Side(name, ROOT, options, kernels="own", packing=name, **cache) for name in packings]
    kernels = "own" if options.against else "llama"
    sides.append(peer := Side("", options.against or ROOT, options, kernels=kernels, **cache))
    found, rows = timings(sides, options), []
    for side in sides[:-1]:
        facts, sizes = side.ask("facts"), (1, 8, options.chunk)
        ratios = [spread(np.divide(found[peer, size], found[side, size])) for size in sizes]
        one, eight, chunk = (statistics.median(found[side, size]) for size in sizes)
        ours = f"{1e3 * one:.1f}, {1e3 * eight:.0f}; {options.chunk / chunk:.0f}"
        rows.append([weights, facts["packing"], *ratios, ours, f"{facts['held']:.2f}"])
    for side in sides:
        side.close()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="Qwen3-4B")
    parser.add_argument("--types", nargs="+", choices=FORMATS, default=TYPES, metavar="TYPE")
    parser.add_argument("--packings", nargs="+", help="[default: auto, and compact if it differs]")
    parser.add_argument("--cache", default="f16", help="the KV cache's type")
    parser.add_argument("--against", type=Path, help="a checkout, in place of llama.cpp's kernels")
    parser.add_argument("--depth", type=int, default=512, help="the prompt's tokens")
    parser.add_argument("--chunk", type=int, default=512, help="the last so many are timed")
    parser.add_argument("--prompts", type=int, default=2, help="rounds of that")
    parser.add_argument("--rounds", type=int, default=11, help="of steps")
    parser.add_argument("--threads", type=int, default=Engine().num_threads)
    options = parser.parse_args()
    options.depths, options.text = [options.depth], None
    print_machine()
    header = [options.shape, "packing", "a plain step", "a step of 8", "a prompt"]
    with tempfile.TemporaryDirectory() as folder:
        options.model = Path(folder, "random.gguf")
        print_markdown(
            [*header, "ours: ms, ms; tokens/s", "memory, of the file"],
            (row for weights in options.types for row in rows_for(weights, options)),
        )


if __name__ == "__main__":
    main()
