"""Each weight type in a published shape: our kernels in turns with llama.cpp's."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.harness import ROOT, alternate, machine, print_markdown, ratios
from benchmarks.kernels import CHUNK, Side
from benchmarks.published_shapes import SHAPES, write_shape
from lookup_cli.kernels.matmul.formats import FORMATS
from lookup_cli.kernels.matmul.grid_formats import GRID_FORMATS
from lookup_cli.llama.settings import Engine

TYPES = [*GRID_FORMATS, "TQ1_0", "TQ2_0", "Q1_0", "Q2_0", "NVFP4", "F8_E4M3", "Q4_K"]


def timings(sides: list[Side], options: argparse.Namespace) -> list[dict[Side, list[float]]]:
    """Time steps of 1 and of 8, and the prompt's last chunk. Each step has other tokens."""
    depth, start = options.depth, options.depth - options.chunk
    alternate(sides, ((at, min(CHUNK, start - at)) for at in range(0, start, CHUNK)), Side.time)
    jobs = [
        [(start, options.chunk)] * options.prompts,
        [(depth + number, 1) for number in range(options.rounds)],
        [(depth + options.rounds + 8 * number, 8) for number in range(options.rounds)],
    ]
    chunk, one, eight = (alternate(sides, it, lambda s, batch: s.time(batch)["all"]) for it in jobs)
    return [one, eight, chunk]


def rows_for(weights: str, options: argparse.Namespace) -> list[list[str]]:
    cache = {"cache_type_k": options.cache, "cache_type_v": options.cache}
    packings = options.packings or ["auto", "compact"][: 1 + (weights in GRID_FORMATS)]
    write_shape(options.model, SHAPES[options.shape], weights)
    sides = [Side(name, ROOT, options, kernels="own", packing=name, **cache) for name in packings]
    kernels = "own" if options.against else "llama"
    sides.append(peer := Side("", options.against or ROOT, options, kernels=kernels, **cache))
    found, rows = timings(sides, options), []
    for side in sides[:-1]:
        facts, gains = side.ask("facts"), [ratios(each[peer], each[side]) for each in found]
        rows.append([weights, facts["packing"], *gains, f"{facts['held']:.2f}"])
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
    print(machine(), end="\n\n")
    header = [options.shape, "packing", "a plain step", "a step of 8", "a prompt"]
    with tempfile.TemporaryDirectory() as folder:
        options.model = Path(folder, "random.gguf")
        print_markdown(
            [*header, "memory, of the file"],
            (row for weights in options.types for row in rows_for(weights, options)),
        )


if __name__ == "__main__":
    main()
