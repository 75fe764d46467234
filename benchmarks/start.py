"""From the command to its first token and to its end, beside llama.cpp, and with nothing cached."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from harness import arguments, peer_path, print_machine, print_markdown, spread

PROMPT = "The history of the bicycle begins"


def seconds(command: list[object], cache: str | None = None) -> tuple[float, float]:
    environment = os.environ | ({"LOOKUP_CACHE_DIR": cache} if cache else {})
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    started = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), env=environment, **pipes) as process:
        assert process.stdout and process.stdout.read(1), f"{command[0]} gave no token"
        first = time.perf_counter() - started
        helpers = psutil.Process(process.pid).children()
        process.stdout.read()
    whole = time.perf_counter() - started
    for helper in helpers:  # One that compiles would slow the next run.
        helper.kill()
    return first, whole


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--first-runs", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--against", type=Path, help="a checkout of another release")
    options = parser.parse_args()
    print_machine()
    flags = ["-m", options.model, "-p", PROMPT, "-n", options.tokens, "--temp", 0]
    ours = [sys.executable, "-P", "-m", "lookup_cli", "generate", *flags]
    sides = {
        "llama.cpp": [peer_path("llama-completion"), *flags, "-no-cnv", "--no-display-prompt"],
        "ours": ours,
    }
    if options.against:
        sides["the other release"] = ["env", f"PYTHONPATH={options.against}", *ours]
    subprocess.run([sys.executable, "-m", "lookup_cli.jobs.precompile", "drafter"], check=True)
    rounds = [[seconds(side) for side in sides.values()] for _ in range(options.rounds + 1)][1:]
    times = dict(zip(sides, zip(*rounds, strict=True), strict=True))
    first_runs = []
    for _ in range(options.first_runs):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            first_runs.append(seconds(ours, folder))
    if first_runs:
        times["ours, with an empty cache folder"] = tuple(first_runs)
    rows = []
    for name, runs in times.items():
        firsts, wholes = zip(*runs, strict=True)
        base = times["ours" if name not in sides else "llama.cpp"]
        ratios = [first / other for first, (other, _) in zip(firsts, base, strict=False)]
        rows.append([name, spread(firsts), spread(ratios), spread(wholes)])
    print_markdown(
        ["", "first token, s", "times llama.cpp's, or a later run's", "the end, s"], rows
    )


if __name__ == "__main__":
    main()
