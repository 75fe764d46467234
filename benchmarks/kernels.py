"""Prefill and steps at several depths, with each side in turn, beside the machine's limits.

The sides are our kernels with each cache type, and llama.cpp's or another checkout's.
"""

import itertools
import json
import statistics
from pathlib import Path
from typing import Any

from benchmarks.harness import ROOT, Worker, alternate, arguments, print_markdown, ratios
from benchmarks.kernel_probe import Mode
from benchmarks.machine_limits import Machine
from lookup_cli.kernels.ir.isa import available
from lookup_cli.llama.settings import Engine, round_context

CHUNK = 512
Timing = dict[str, float]


class Side(Worker):
    def __init__(self, name: str, checkout: Path, options: Any, **settings: object) -> None:
        size = round_context(max(options.depths) + CHUNK)
        given = [str(options.model), options.text and str(options.text.resolve()), size]
        settings["threads"] = options.threads
        super().__init__(checkout, "-m", "benchmarks.kernel_side", json.dumps([*given, settings]))
        self.name, self.facts = name, self.ask("facts")

    def time(self, batch: tuple[int, int]) -> Timing:
        """A batch is a depth and a size. Up to 64 tokens are a step, and each gives logits."""
        depth, size = batch
        return self.ask("time", depth, size, size if size <= 64 else 0)


def prefill(sides: list[Side], num_tokens: int, peak: float) -> None:
    """The sides take turns on each chunk. The last side is the baseline."""
    batches = ((at, min(CHUNK, num_tokens - at)) for at in range(0, num_tokens, CHUNK))
    chunks = alternate(sides, batches, Side.time)
    rows = []
    for side in sides:
        seconds, attention = (sum(c[key] for c in chunks[side]) for key in ("all", "attention"))
        ratio = sum(chunk["all"] for chunk in chunks[sides[-1]]) / seconds
        first = min(CHUNK, num_tokens) / chunks[side][0]["all"]
        shares = f"{first * side.facts['parameters'] / peak:.0%}", f"{attention / seconds:.0%}"
        rows.append([side.name, f"{num_tokens / seconds:.1f}", f"{ratio:.2f}", *shares])
    header = [f"a prompt of {num_tokens:,}", "tokens/s", "times as fast"]
    print_markdown([*header, "its first chunk, of the multiply peak", "attention's share"], rows)


def steps(sides: list[Side], depth: int, options: Any, machine: Machine) -> None:
    speed, rows = statistics.median(machine.bytes_a_second() for _ in range(options.rounds)), []
    cases = itertools.product(options.sizes, sides)
    found = alternate(cases, range(options.rounds), lambda it, _: it[1].time((depth, it[0])))
    for (size, side), timings in found.items():
        own, base = ([t["all"] for t in each] for each in (timings, found[size, sides[-1]]))
        seconds, attention = (
            statistics.median(t[k] for t in timings) for k in ("all", "attention")
        )
        read = side.facts["weight_bytes"] + depth * side.facts["cell_bytes"]
        limit = f"{read / seconds / speed:.0%}" if size == 1 else ""
        share = f"{attention / seconds:.0%}" if attention else ""
        ratio = ratios(base, own) if side is not sides[-1] else ""
        rows.append([size, side.name, f"{1e3 * seconds:,.0f}", limit, ratio, share])
    header = [f"tokens, after {depth:,}", "", "ms", f"of the memory limit ({speed / 1e9:.0f} GB/s)"]
    print_markdown([*header, "times as fast", "attention's share"], rows)


def shares(side: Side, depth: int, num_threads: int, options: Any) -> None:
    """Model many cores: each thread's share of each phase of our kernels runs alone.

    llama.cpp's own operations are not timed so. They are taken to divide their work by tokens.
    """
    rows = []
    for size in options.sizes:
        timings, is_step = [], size <= 64
        for count in (1, num_threads):
            side.ask("set_threads", count)
            passes = options.rounds if is_step else 3
            timings.append(side.ask("time", depth, size, size * is_step, Mode.ALONE, passes))
        one, many = timings
        whole = (one["ours"] + one["rest"]) / (many["ours"] + one["rest"] / min(size, num_threads))
        gains = one["attention"] / many["attention"], one["ours"] / many["ours"], whole
        rows.append([size, f"{1e3 * one['all']:,.0f}", *(f"{gain:.1f}" for gain in gains)])
    header = [f"tokens, after {depth:,}", "one thread, ms"]
    header += [
        f"modelled on {num_threads}, times as fast: attention",
        "all our kernels",
        "the pass",
    ]
    print_markdown(header, rows)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("text", type=Path, help="prose to prefill")
    parser.add_argument("--depths", type=int, nargs="+", default=[512], help="tokens before steps")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32])
    parser.add_argument("--prompt", type=int, help="tokens to prefill; further cells are copies")
    parser.add_argument("--caches", nargs="+", default=["f16"], help="a side for each cache type")
    parser.add_argument("--against", type=Path, help="a checkout, in place of llama.cpp's kernels")
    parser.add_argument("--shares", type=int, metavar="THREADS", help="model so many threads")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=Engine().num_threads)
    options = parser.parse_args()
    sides = [
        Side(f"ours, {kind}", ROOT, options, kernels="own", cache_type_k=kind, cache_type_v=kind)
        for kind in options.caches
    ]
    if options.against:
        sides.append(Side(options.against.name, options.against, options, kernels="own"))
    elif not options.shares:
        sides.append(Side("llama.cpp's", ROOT, options, kernels="llama"))
    machine = Machine(available()[-1], options.threads, sides[0].facts["weight_bytes"])
    peak = statistics.median(machine.multiplies_a_second() for _ in range(5))
    print(f"Our kernels use {sides[0].facts['kernels']}. Multiply peak: {peak / 1e9:.0f} G/s.\n")
    prefill(sides, num_real := options.prompt or max(options.depths), peak)
    for side in sides:
        side.ask("repeat_cells", num_real, max(options.depths))
    # A step cuts the KV cache back to its depth, so the deepest go first.
    for depth in sorted(options.depths, reverse=True):
        if options.shares:
            shares(sides[0], depth, options.shares, options)
        else:
            steps(sides, depth, options, machine)
    print_markdown(
        ["", "peak memory, MB"], [[s.name, f"{s.ask('facts')['peak_mb']:,.0f}"] for s in sides]
    )


if __name__ == "__main__":
    main()
