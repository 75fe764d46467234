"""From the command to its first token and to its end, and the memory that it takes."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import (
    LOOKUP,
    ROOT,
    alternate,
    arguments,
    peer_path,
    print_markdown,
    ratios,
    run,
    spread,
)

PROMPT = "The history of the bicycle begins"


def measure(*command: object) -> tuple[float, float, float]:
    """Return the seconds to the first token and to the end, and the peak memory in MB."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    started = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), **pipes) as process:
        assert process.stdout and process.stdout.read(1), f"{command} gave no token"
        first = time.perf_counter() - started
        process.stdout.read()
        peak = os.wait4(process.pid, 0)[2].ru_maxrss / 1e3
    return first, time.perf_counter() - started, peak


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--against", type=Path, help="a checkout, in place of llama.cpp")
    options = parser.parse_args()
    flags = ["-m", options.model, "-p", PROMPT, "-n", options.tokens, "--temp", 0]
    ours = [*LOOKUP, "generate", *flags]
    if options.against:
        sides = {options.against.name: ["env", "-C", options.against, *ours]}
    else:
        sides = {"llama.cpp": [peer_path("llama-completion"), *flags, "-no-cnv"]}
        sides["llama.cpp"].append("--no-display-prompt")
    sides["ours"] = ["env", "-C", ROOT, *ours]
    run(sys.executable, "-m", "lookup_cli.jobs.precompile", "drafter")
    found = alternate(sides, range(options.rounds + 1), lambda side, _: measure(*sides[side]))
    found = {side: runs[1:] for side, runs in found.items()}  # The first round fills caches.
    base_firsts, base_ends, _ = zip(*next(iter(found.values())), strict=True)
    rows = []
    for side, runs in found.items():
        firsts, ends, peaks = zip(*runs, strict=True)
        cells = spread(firsts), ratios(firsts, base_firsts), spread(ends), ratios(ends, base_ends)
        rows.append([side, *cells, f"{max(peaks):,.0f}"])
    header = ["first token, s", "times as long", "the end, s", "times as long", "memory, MB"]
    print_markdown(["", *header], rows)
    with tempfile.TemporaryDirectory() as empty:
        cold = measure("env", f"LOOKUP_CACHE_DIR={empty}", *ours)[0]
    helping = spread([run(*LOOKUP, "--help").seconds for _ in range(5)])
    print(f"With an empty cache folder, the first token took {cold:.1f} s. `--help`: {helping} s.")


if __name__ == "__main__":
    main()
