"""The prompt cache: the first token after a restart, what storing costs, and many entries."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.clients import OURS, running
from benchmarks.harness import alternate, arguments, print_markdown, ratios, spread
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.kv.disk import Folder
from lookup_cli.kv.entries import NOTHING, Entry
from lookup_cli.llama.settings import Engine
from lookup_cli.llama.tokenizer import Tokenizer
from lookup_cli.spec.settings import PLAIN, DraftFiles

ROUNDS, PIECE = 2, 128


def read_files(folder: Path, *, is_cold: bool) -> float:
    """Return the seconds that reading all entries into one buffer takes."""
    buffer, paths = bytearray(64 << 20), list(folder.glob("*/*.kv"))
    if is_cold:
        forget(folder)
    started = time.perf_counter()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            file.readinto(buffer)
    return time.perf_counter() - started


def forget(folder: Path) -> None:
    """Drop the entries from the system's file cache."""
    for path in folder.glob("*/*.kv"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def after_a_restart(model: Path, prompt: list[int], folder: Path) -> None:
    def first_token(*, is_cold: bool = False) -> tuple[float, float, float, str]:
        """Return the seconds from the server's start, from the request, and of its prefill."""
        started, flags = time.perf_counter(), ("-c", len(prompt) + 256, "--prompt-cache", folder)
        with running(*OURS, "-m", model, *flags) as server:
            if is_cold:
                forget(folder)
            asked, body = time.perf_counter(), {"prompt": prompt, "max_tokens": 1, "temperature": 0}
            answer, now = server.http.post("/v1/completions", json=body).json(), time.perf_counter()
            server.process.terminate()
            server.process.wait()
        return (
            now - started,
            now - asked,
            answer["timings"]["prompt_ms"] / 1e3,
            answer["choices"][0]["text"],
        )

    first = first_token()
    rows = [["not yet stored", *(f"{seconds:.1f}" for seconds in first[:2]), "", ""]]
    for is_cold in (False, True):
        runs = [
            (first_token(is_cold=is_cold), read_files(folder, is_cold=is_cold))
            for _ in range(ROUNDS)
        ]
        assert all(run[3] == first[3] for run, _ in runs)
        rows.append(
            [
                "from the disk" if is_cold else "from the file cache",
                *(spread([run[column] for run, _ in runs]) for column in (0, 1)),
                spread([first[1] / run[1] for run, _ in runs], 0),
                spread([reading / run[2] for run, reading in runs]),
            ]
        )
    header = [f"a prompt of {len(prompt):,}", "first token from the server's start, s"]
    print_markdown(
        [*header, "from the request, s", "times sooner", "of the files' reading speed"], rows
    )


def cost_of_storing(model: Path, prompt: list[int], folder: Path) -> None:
    """One model reads new pieces of text, with and without storing in turn."""
    loaded = LoadedModel(model, Engine(prompt_cache=folder))
    session = Session(loaded, PLAIN, DraftFiles())
    session.warm_up()

    def seconds(stores: bool, start: int) -> float:
        started, piece = time.perf_counter(), np.array(prompt[start:][:PIECE], np.int32)
        session.generate(Request(prompt=piece, max_tokens=1, cache_prompt=stores)).finish()
        loaded.disk.flush()
        return time.perf_counter() - started

    found = alternate((True, False), range(1, 2 * ROUNDS), seconds)
    print(f"Storing, until all is written: {ratios(*found.values(), 3)} times as long.\n")


def lookups(folder: Path) -> None:
    cache, keys, rows = Folder(folder, 8 << 30), [], []
    for count in (1000, 10_000):
        started, num_added = time.perf_counter(), count - len(keys)
        while len(keys) < count:
            keys.append(os.urandom(32))
            cache.write(keys[-1], Entry(NOTHING, NOTHING, NOTHING, 0), time.time_ns())
        written = time.perf_counter()
        for key in keys[:1000]:  # A hit and a miss.
            assert cache.read(key) and not cache.has(key[::-1])
        seconds = (written - started) / num_added, (time.perf_counter() - written) / 1000
        rows.append([f"{count:,}", *(f"{1e6 * each:.0f}" for each in seconds)])
    print_markdown(["entries", "a write, µs", "a lookup, µs"], rows)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=8192)
    options = parser.parse_args()
    text = options.text.read_bytes()[: 8 * options.tokens]
    prompt = Tokenizer.open(options.model).encode(text)[: options.tokens].tolist()
    with tempfile.TemporaryDirectory() as scratch:
        after_a_restart(options.model, prompt, Path(scratch, "restart"))
        cost_of_storing(options.model, prompt, Path(scratch, "storing"))
        lookups(Path(scratch, "lookups"))


if __name__ == "__main__":
    main()
