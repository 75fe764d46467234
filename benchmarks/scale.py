"""Build, open and replay static caches of growing corpora, beside llama.cpp in the same run."""

import filecmp
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import (
    Failed,
    arguments,
    median,
    our_replay,
    ours,
    peer,
    peer_replay,
    print_machine,
    print_markdown,
    spread,
)

REPEATS = 3
DRAFTING, OPENING = "t_draft_us_per_token", "t_draft_flat_ms"
NO_MEMORY = "out of memory"

Result = dict[str, Any]


def write_prefix(corpus: Path, megabytes: int, output: Path) -> None:
    with corpus.open("rb") as source, output.open("wb") as target:
        for _ in range(megabytes):
            target.write(source.read(10**6))
        target.write(source.readline())


def unless_out_of_memory(call: Any, *args: object) -> Any:
    try:
        return call(*args)
    except Failed as error:
        if "bad_alloc" not in str(error):
            raise
        return None


def build(model: Path, folder: Path) -> Result:
    """Make both sides' caches. Where the peer cannot, it replays ours."""
    text, theirs, mapped, flat = (folder / n for n in ("text", "peer.bin", "ours.lkc", "ours.bin"))
    flags = ("-m", model, "-f", text, "--no-escape", "-lcs")
    their_run = unless_out_of_memory(peer, "llama-lookup-create", *flags, theirs)
    our_run = ours("create", *flags, flat)
    bounded = ours("create", *flags, mapped, "--memory", "1G")
    if their_run:
        ours("merge", theirs, folder / "sorted.bin")
        if not filecmp.cmp(flat, folder / "sorted.bin", shallow=False):
            sys.exit("The counts differ from llama.cpp's.")
    else:
        flat.replace(theirs)
    return {
        "peer_create": their_run and (their_run.seconds, their_run.peak_mb),
        "our_create": (our_run.seconds, our_run.peak_mb),
        "bounded_create": (bounded.seconds, bounded.peak_mb),
        "peer_mb": theirs.stat().st_size / 1e6,
        "our_mb": mapped.stat().st_size / 1e6,
    }


def measure(model: Path, corpus: Path, text: Path, megabytes: int, folder: Path) -> Result:
    result: Result = {"size": megabytes, "peer": [], "mapped": [], "flat": []}
    if megabytes:
        write_prefix(corpus, megabytes, folder / "text")
        result |= build(model, folder)
    theirs, mapped = (
        [] if not megabytes else ["-lcs", folder / n] for n in ("peer.bin", "ours.lkc")
    )
    for _ in range(REPEATS):
        result["peer"] += filter(None, [unless_out_of_memory(peer_replay, model, text, *theirs)])
        result["mapped"].append(our_replay(model, text, *mapped))
        result["flat"].append(our_replay(model, text, *theirs))
    print(json.dumps(result), file=sys.stderr, flush=True)
    return result


def compared(result: Result, key: str, side: str, digits: int) -> list[str]:
    """Return the peer's figure, ours, and how many times faster we are."""
    mine = spread([run[key] for run in result[side]], digits)
    if not result["peer"]:
        return [NO_MEMORY, mine, ""]
    faster = median(result["peer"], key) / median(result[side], key)
    return [spread([run[key] for run in result["peer"]], 1), mine, f"{faster:,.1f}×"]


def memory_row(result: Result, baseline: Result) -> list[object]:
    mine = median(result["mapped"], "peak_mb") - median(baseline["mapped"], "peak_mb")
    sizes = [
        f"{result['peer_mb']:.0f}",
        f"{result['our_mb']:.0f}",
        f"{result['our_mb'] / result['peer_mb']:.2f}",
    ]
    if not result["peer"]:
        return [result["size"], *sizes, NO_MEMORY, f"{mine:.0f}", ""]
    theirs = median(result["peer"], "peak_mb") - median(baseline["peer"], "peak_mb")
    return [result["size"], *sizes, f"{theirs:,.0f}", f"{mine:.0f}", f"{mine / theirs:.3f}"]


def create_row(result: Result) -> list[object]:
    runs = [result[f"{side}_create"] for side in ("peer", "our", "bounded")]
    faster = f"{runs[0][0] / runs[1][0]:.1f}×" if runs[0] else ""
    cells = [f"{run[0]:.1f} s, {run[1]:,.0f} MB" if run else NO_MEMORY for run in runs]
    return [result["size"], *cells[:2], faster, cells[2]]


def report(results: list[Result]) -> None:
    built = results[1:]
    print_markdown(
        ["corpus, MB", "llama.cpp, µs per drafted token", "ours", "faster"],
        ([r["size"], *compared(r, DRAFTING, "mapped", 3)] for r in results),
    )
    print_markdown(
        [
            "corpus, MB",
            "llama.cpp opens, ms",
            "we open `.lkc`",
            "faster",
            "we open its file",
            "faster",
        ],
        (
            [r["size"], *compared(r, OPENING, "mapped", 2), *compared(r, OPENING, "flat", 0)[1:]]
            for r in built
        ),
    )
    print_markdown(
        [
            "corpus, MB",
            "its file, MB",
            "`.lkc`",
            "ratio",
            "memory that it adds, MB",
            "ours",
            "ratio",
        ],
        (memory_row(r, results[0]) for r in built),
    )
    print_markdown(
        [
            "corpus, MB",
            "llama-lookup-create",
            "lookup-create",
            "faster",
            "`.lkc` with `--memory 1G`",
        ],
        map(create_row, built),
    )


def plot(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = [
        (DRAFTING, "µs per drafted token", results),
        (OPENING, "ms to open the cache", results[1:]),
    ]
    for axes, (key, title, shown) in zip(figure.subplots(1, 2), panels, strict=True):
        for side, label in (
            ("peer", "llama.cpp 9222"),
            ("mapped", "lookup, .lkc"),
            ("flat", "lookup, llama.cpp's file"),
        ):
            points = [(r["size"], sorted(run[key] for run in r[side])) for r in shown if r[side]]
            sizes = [size for size, _ in points]
            axes.plot(sizes, [values[len(values) // 2] for _, values in points], "o-", label=label)
            axes.fill_between(
                sizes, [v[0] for _, v in points], [v[-1] for _, v in points], alpha=0.2
            )
        axes.set(yscale="log", xlabel="corpus, MB", title=title)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument(
        "corpus", type=Path, help="WikiText-103's wiki.train.raw, or debian_corpus.py's"
    )
    parser.add_argument("text", type=Path, help="the text to replay: wiki.test.raw")
    parser.add_argument(
        "--sizes", type=int, nargs="+", default=[25, 50, 100, 200, 541], metavar="MB"
    )
    parser.add_argument("--plot", type=Path, default=Path("docs/scale.png"))
    options = parser.parse_args()
    if max(options.sizes) > options.corpus.stat().st_size / 1e6 + 1:
        parser.error(f"{options.corpus} is smaller than {max(options.sizes)} MB")
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for cache in ("warm.bin", "warm.lkc"):  # Compile the kernels.
            ours("create", "-m", options.model, "-f", options.text, "-lcs", folder / cache)
            our_replay(options.model, options.text, "-lcs", folder / cache)
        results = [
            measure(options.model, options.corpus, options.text, size, folder)
            for size in (0, *options.sizes)
        ]
    results.sort(key=lambda result: result["size"])
    report(results)
    plot(results, options.plot)


if __name__ == "__main__":
    main()
