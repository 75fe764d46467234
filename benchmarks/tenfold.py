"""Time and memory when a job is ten times as large: a corpus, a replay, a history, a merge.

Each size is a whole process. What a tiny job costs is start-up, and is taken off.
"""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

from harness import Run, arguments, ours, print_markdown
from scale import write_prefix

Job = Callable[[int], Run]
TURN_BYTES = 2000


def jobs(model: Path, corpus: Path, folder: Path) -> dict[str, tuple[Job, int]]:
    """Return each job, which takes a size, with its base size."""
    text, log, output = folder / "text", folder / "log.jsonl", folder / "out.lkc"

    def create(megabytes: int) -> Run:
        write_prefix(corpus, megabytes, text)
        if not megabytes:
            text.write_text("A few words will do.")
        return ours("create", "-m", model, "-f", text, "-lcs", output, "--memory", "256M")

    def replay(spec_type: str, num_requests: int) -> Run:
        with corpus.open(errors="ignore") as source, log.open("w") as lines:
            for _ in range(max(num_requests, 1)):
                turn = source.read(TURN_BYTES)
                print(json.dumps({"prompt": turn[:1500], "completion": turn[1500:]}), file=lines)
        return ours("stats", "-m", model, "-f", log, "--spec-type", spec_type)

    def merge(num_files: int) -> Run:
        write_prefix(corpus, 10, text)
        ours("create", "-m", model, "-f", text, "-lcs", folder / "part.bin")
        return ours("merge", *[folder / "part.bin"] * max(num_files, 1), output, "--memory", "256M")

    return {
        "`create --memory 256M`, MB": (create, 20),
        "`stats`, requests": (lambda size: replay("ngram-cache", size), 1000),
        "`stats` with `auto`'s history, requests": (lambda size: replay("auto", size), 200),
        "`merge --memory 256M`, files": (merge, 30),
    }


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("corpus", type=Path, help="200 MB of text")
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, (job, size) in jobs(options.model, options.corpus, Path(folder)).items():
            _compiling, *runs = (job(times * size) for times in (0, 0, 1, 10))
            tiny, base, large = (run.seconds for run in runs)
            rows.append(
                [
                    name,
                    f"{size:,} and {10 * size:,}",
                    f"{base - tiny:.1f} and {large - tiny:.1f}",
                    f"{(large - tiny) / (base - tiny):.1f}×",
                    " and ".join(f"{run.peak_mb:.0f}" for run in runs[1:]),
                ]
            )
    print_markdown(["job", "sizes", "seconds", "ratio", "peak memory, MB"], rows)


if __name__ == "__main__":
    main()
