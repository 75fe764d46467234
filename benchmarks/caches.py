"""Build, open and replay static caches of growing corpora, beside llama.cpp's programs."""

import filecmp
import re
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import alternate, arguments, ours, peer, print_markdown, ratios

ROUNDS = 3
Figures = dict[str, float]


def write_prefix(corpus: Path, megabytes: int, output: Path) -> None:
    with corpus.open("rb") as source, output.open("wb") as target:
        for _ in range(megabytes):
            target.write(source.read(10**6))
        target.write(source.readline())


def build(model: Path, folder: Path) -> list[str]:
    """Make both sides' caches, and check that they hold the same counts."""
    text, theirs, mapped, flat = (folder / n for n in ("text", "peer.bin", "ours.lkc", "ours.bin"))
    flags = ("-m", model, "-f", text, "--no-escape", "-lcs")
    runs = peer("llama-lookup-create", *flags, theirs), ours("create", *flags, mapped)
    ours("merge", theirs, folder / "sorted.bin")
    ours("merge", mapped, flat)
    if not filecmp.cmp(flat, folder / "sorted.bin", shallow=False):
        sys.exit("The counts differ from llama.cpp's.")
    return [
        *(f"{run.seconds:.1f} s, {run.peak_mb:,.0f} MB" for run in runs),
        f"{runs[0].seconds / runs[1].seconds:.1f}",
        " and ".join(f"{path.stat().st_size / 1e6:.0f}" for path in (theirs, mapped)),
    ]


def replay(side: str, flags: list[object]) -> Figures:
    if side != "peer.bin":
        run = ours("stats", "--drop-last", *flags)
        return run.json | {"peak_mb": run.peak_mb}
    run = peer("llama-lookup-stats", "--no-escape", *flags)
    found = {name: float(value) for name, value in re.findall(r"(\w+) += ([\d.]+)", run.stderr)}
    return found | {
        "t_draft_flat_ms": found["t_draft_flat"],
        "t_draft_us_per_token": 1e3 * found["t_draft"] / found["n_drafted"],
        "peak_mb": run.peak_mb,
    }


def replays(model: Path, text: Path, folder: Path | None) -> list[str]:
    """Each side is named by its cache in `folder`. Without a folder they have none."""
    flags = ["-m", model, "-f", text, "-c", 4096, "--spec-draft-n-max", 8]
    found = alternate(
        ("peer.bin", "ours.lkc"),
        range(ROUNDS),
        lambda side, _: replay(side, [*flags, "-lcs", folder / side] if folder else flags),
    )

    def column(key: str) -> list[list[float]]:
        return [[run[key] for run in runs] for runs in found.values()]

    def medians(key: str, form: str) -> str:
        return " and ".join(format(statistics.median(side), form) for side in column(key))

    return [
        medians("t_draft_us_per_token", ".2f"),
        ratios(*column("t_draft_us_per_token"), 0),
        medians("t_draft_flat_ms", ",.1f") if folder else "",
        medians("peak_mb", ",.0f"),
        medians("n_accept", ",.0f"),
    ]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("corpus", type=Path, help="a large text, such as debian_corpus.py's")
    parser.add_argument("text", type=Path, help="the text to replay: wiki.test.raw")
    parser.add_argument("--sizes", type=int, nargs="+", default=[5, 50], metavar="MB")
    options = parser.parse_args()
    if max(options.sizes) > options.corpus.stat().st_size / 1e6:
        parser.error(f"{options.corpus} is smaller than {max(options.sizes)} MB")
    built, replayed = [], [[0, *replays(options.model, options.text, None)]]
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as folder:
            write_prefix(options.corpus, size, Path(folder, "text"))
            built.append([size, *build(options.model, Path(folder))])
            replayed.append([size, *replays(options.model, options.text, Path(folder))])
    header = ["llama-lookup-create", "`lookup create`", "times as fast", "its file and `.lkc`, MB"]
    print_markdown(["corpus, MB", *header], built)
    header = ["µs a drafted token, its and ours", "times as fast", "opening, ms", "memory, MB"]
    print_markdown(["corpus, MB", *header, "accepted"], replayed)


if __name__ == "__main__":
    main()
