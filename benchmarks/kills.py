"""Kill `create`, `merge` and a dynamic save at random moments, and fill the disk under them.

Each job runs in a fork of a warm process, so that the kills land in its work and not in imports.
"""

import argparse
import errno
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from harness import print_markdown

from cache_formats.dynamic import add_to_dynamic
from cache_formats.identity import Vocabulary
from cache_formats.learned import History, Learned, Run
from cache_formats.support.errors import InputError
from lookup_cli.api import create_cache, merge_caches

TOKENS = (np.random.default_rng(0).zipf(1.2, 600_000) % 40_000).astype(np.int32)
VOCABULARY = Vocabulary("test", "0" * 64, 40_000)
REFUSED, CRASHED = 1, 2

Job = Callable[[Path], object]


def jobs(inputs: Path) -> dict[str, tuple[Job, str]]:
    """Return each job with its output's name. The small budget makes them spill to scratch."""
    np.save(inputs / "corpus.npy", TOKENS)
    create_cache([inputs / "corpus.npy"], inputs / "other.bin")
    create = partial(create_cache, [inputs / "corpus.npy"], memory="4M")
    learned = Learned(History.of([Run(TOKENS[:1000], TOKENS[1000:100_000])]))
    save = partial(add_to_dynamic, learned=learned, vocabulary=VOCABULARY)
    return {
        "`create`": (create, "out.lkc"),
        "`merge`": (lambda out: merge_caches([inputs / "other.bin", out], out, memory="4M"), "out"),
        "a dynamic save, `.lkc`": (save, "out.lkc"),
        "a dynamic save, llama.cpp's format": (save, "out.bin"),
    }


def in_child(job: Job, output: Path, kill_after: float | None = None) -> int:
    if child := os.fork():
        if kill_after is not None:
            time.sleep(kill_after)
            os.kill(child, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = CRASHED
    try:
        job(output)
        status = 0
    except InputError as error:
        status = REFUSED if os.strerror(errno.ENOSPC) in str(error) else CRASHED
    finally:
        os._exit(status)


def leftovers(output: Path) -> int:
    return sum(
        path != output and path.suffix not in (".lock", ".bak") for path in output.parent.iterdir()
    )


def old_and_new(job: Job, output: Path, inputs: Path) -> tuple[bytes, bytes]:
    np.save(inputs / "old.npy", TOKENS[:200_000])
    create_cache([inputs / "old.npy"], output)
    old = output.read_bytes()
    job(output)
    return old, output.read_bytes()


def kill(job: Job, output: Path, inputs: Path, num_kills: int) -> list[object]:
    old, new = old_and_new(job, output, inputs)
    rng, found, most_left = random.Random(0), Counter[str](), 0
    output.write_bytes(old)
    started = time.perf_counter()
    in_child(job, output)
    seconds = time.perf_counter() - started
    while found.total() < num_kills:
        output.write_bytes(old)
        if in_child(job, output, rng.uniform(0, 1.1 * seconds)) == -signal.SIGKILL:
            found[{old: "old", new: "new"}.get(output.read_bytes(), "damaged")] += 1
        most_left = max(most_left, leftovers(output))
    in_child(job, output)
    return [found["old"], found["new"], found["damaged"], most_left, leftovers(output)]


def fill(job: Job, output: Path, inputs: Path) -> list[object]:
    """Give the job more and more room, until it succeeds."""
    old, new = old_and_new(job, output, inputs)
    output.write_bytes(old)
    filler, num_refused, num_wrong = output.with_name("filler.lock"), 0, 0
    disk = os.statvfs(output.parent)
    filler.write_bytes(bytes(disk.f_bavail * disk.f_frsize))
    while (status := in_child(job, output)) and filler.stat().st_size:
        num_refused += 1
        num_wrong += status != REFUSED or output.read_bytes() != old or leftovers(output) > 0
        os.truncate(filler, max(0, filler.stat().st_size - len(new) // 4))
    return [num_refused, num_wrong + (output.read_bytes() != new)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--small-disk", type=Path, help="an empty file system of 64 MB, to fill")
    options = parser.parse_args()
    header = ["job", "old file", "new file", "damaged", "most files left", "after the next run"]
    rows = []
    with tempfile.TemporaryDirectory() as inputs:
        for name, (job, output) in jobs(Path(inputs)).items():
            with tempfile.TemporaryDirectory() as folder:
                rows.append([name, *kill(job, Path(folder, output), Path(inputs), options.kills)])
            if options.small_disk:
                with tempfile.TemporaryDirectory(dir=options.small_disk) as folder:
                    rows[-1] += fill(job, Path(folder, output), Path(inputs))
    print_markdown(header + ["full disks", "handled wrongly"] * bool(options.small_disk), rows)
    sys.exit(any(row[3] or row[5] or any(row[7:]) for row in rows))


if __name__ == "__main__":
    main()
