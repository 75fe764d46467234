"""Two servers on one prompt cache, killed at random while they write, with pages zeroed between."""

import contextlib
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from clients import OURS, running
from harness import arguments, print_machine, print_markdown

PAGE = 4096


def prompts(count: int) -> list[list[int]]:
    """They share some openings, as chats with one system prompt do."""
    rng = random.Random(0)
    openings = [rng.choices(range(100, 125), k=200) for _ in range(3)]
    return [
        rng.choice(openings) + rng.choices(range(100, 125), k=rng.randrange(200))
        for _ in range(count)
    ]


def ask(http: httpx.Client, prompt: list[int]) -> tuple[object, int]:
    """The logprobs show any bit that differs."""
    body = {"prompt": prompt, "max_tokens": 3, "temperature": 0, "logprobs": 1}
    answer = http.post("/v1/completions", json=body).raise_for_status().json()
    return answer["choices"], answer["timings"]["cache_n"]


def size_of(folder: Path) -> int:
    total = 0
    for path in folder.glob("*/*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def zero_a_page(folder: Path, rng: random.Random) -> None:
    path = rng.choice(list(folder.glob("*/*")))
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        size = path.stat().st_size
        start = file.seek(rng.randrange(size // PAGE + 1) * PAGE)
        file.write(bytes(min(PAGE, size - start)))


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--size", type=int, default=64, help="of the cache, in MiB")
    options = parser.parse_args()
    print_machine()
    serve = (*OURS, "-m", options.model, "-c", 1024, "-t", 1, "--spec-type", "none")
    with running(*serve) as server:
        right = [(prompt, ask(server.http, prompt)[0]) for prompt in prompts(20)]
    counts, sizes = [Counter[str](), Counter[str]()], [0]

    def kill_again_and_again(side: int) -> None:
        rng, flags = (
            random.Random(side),
            ("--prompt-cache", folder, "--prompt-cache-size", f"{options.size}M"),
        )
        for _ in range(options.kills // 2):
            with running(*serve, *flags) as server, contextlib.suppress(httpx.TransportError):
                threading.Thread(
                    target=kill_in_a_write, args=[server.process, rng.uniform(0.2, 1)]
                ).start()
                while True:
                    prompt, expected = rng.choice(right)
                    found, num_cached = ask(server.http, prompt)
                    counts[side].update(answers=1, wrong=found != expected, cached=num_cached > 0)
                    sizes.append(size_of(folder))
                    if rng.random() < 0.2:
                        zero_a_page(folder, rng)
            counts[side].update(kills=1, half_written=any(folder.glob("*/*.tmp")))

    def kill_in_a_write(process, seconds: float) -> None:
        time.sleep(seconds)
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline and not any(folder.glob("*/*.tmp")):
            pass
        process.kill()

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        folder = Path(scratch)
        list(pool.map(kill_again_and_again, (0, 1)))
    total, names = counts[0] + counts[1], ("kills", "half_written", "answers", "cached", "wrong")
    header = ["kills", "that left half a file", "answers", "with cached tokens", "wrong"]
    largest = f"{max(sizes) / (options.size << 20):.1%}"
    print_markdown([*header, "largest size, of the bound"], [[*(total[n] for n in names), largest]])


if __name__ == "__main__":
    main()
