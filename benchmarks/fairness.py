"""What one request costs another in `lookup serve`: heavy loads, a long prompt, and a huge one."""

import contextlib
import itertools
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.clients import CHAT, OURS, Running, Streamed, chat, running, stream
from benchmarks.harness import alternate, arguments, print_markdown, spread

LONG_WORDS, SHORT_TOKENS = 4000, 16

Body = dict[str, Any]


ENDLESS = {"ignore_eos": True, "temperature": 0.8}


def story(number: int, num_words: int = 4, **fields: object) -> Body:
    words = random.Random(number).choices(["fox", "river", "clock", "bread", "storm"], k=num_words)
    return chat(f"Story {number}: tell of {' '.join(words)}.", seed=number, **ENDLESS, **fields)


# Each load's number of clients, and what they send over and over.
LOADS: dict[str, tuple[int, Callable[[int], Body]]] = {
    "nothing": (0, story),
    "`n: 8` with no limit": (1, lambda number: story(number, n=8)),
    "two long answers, in a KV cache that holds one": (2, lambda number: story(number, 1500)),
    "24 clients of a higher priority": (24, lambda number: story(number, max_tokens=64)),
}


@contextlib.contextmanager
def under(http: httpx.Client, num_clients: int, body: Callable[[int], Body]) -> Iterator[None]:
    has_ended, numbers = threading.Event(), itertools.count()

    def client() -> None:
        while not has_ended.is_set():
            with http.stream("POST", CHAT, json=body(next(numbers)) | {"stream": True}) as response:
                any(has_ended.is_set() for _ in response.raise_for_status().iter_lines())

    with ThreadPoolExecutor(num_clients + 1) as pool:
        clients = [pool.submit(client) for _ in range(num_clients)]
        try:
            yield
        finally:
            has_ended.set()
    for finished in clients:
        finished.result()


def beside_loads(http: httpx.Client, count: int) -> None:
    rows = []
    for name, load in LOADS.items():
        seconds = []
        with under(http, *load):
            for number in range(10_000, 10_000 + count):
                time.sleep(1)
                seconds.append(stream(http, story(number, max_tokens=4, priority=1)).seconds)
        rows.append([name, spread(seconds)])
    print_markdown(["4 tokens of a low priority, beside", "seconds"], rows)


def behind_a_long_prompt(http: httpx.Client, words: list[str], num_rounds: int) -> None:
    """The long prompt runs alone and disturbed in turn. The short one comes later each round."""

    def measure(is_disturbed: bool, number: int) -> tuple[Streamed, Streamed | None]:
        text = " ".join(words[number * LONG_WORDS :][:LONG_WORDS])
        with ThreadPoolExecutor(1) as pool:
            long = pool.submit(stream, http, chat(text, max_tokens=1, cache_prompt=False))
            if is_disturbed:
                time.sleep(1 + number)
                short = stream(http, story(number, max_tokens=SHORT_TOKENS))
        return long.result(), short if is_disturbed else None

    found, rows = alternate((False, True), range(num_rounds), measure), []
    for (alone, _), (long, short) in zip(*found.values(), strict=True):
        shares = short.first_seconds, short.seconds, long.seconds - alone.seconds
        size, seconds = alone.usage["prompt_tokens"], alone.seconds
        rows.append([f"{size:,}", f"{seconds:.1f}", *(f"{it / seconds:.1%}" for it in shares)])
    short_columns = ["the short one's first token", f"all {SHORT_TOKENS} of its tokens"]
    print_markdown(["long prompt", "alone, s", *short_columns, "the long one is slower by"], rows)


def refusal(server: Running, path: str, body: dict[str, object]) -> tuple[float, float]:
    """Return the seconds until the 400, and the most memory that it added, in MB."""
    process, is_done = psutil.Process(server.process.pid), threading.Event()
    request, before = server.http.build_request("POST", path, json=body), process.memory_info().rss

    def peak() -> int:
        most = before
        while not is_done.wait(0.002):
            most = max(most, process.memory_info().rss)
        return most

    with ThreadPoolExecutor(1) as pool:
        most, started = pool.submit(peak), time.perf_counter()
        status = server.http.send(request).status_code
        seconds = time.perf_counter() - started
        is_done.set()
    assert status == 400, status
    return seconds, (most.result() - before) / 1e6


def huge_prompts(server: Running) -> None:
    text, rows = "1 2 " * 2_500_000, []
    for name, path, body in (
        ("10 MB as a prompt", "/v1/completions", {"prompt": text}),
        ("10 MB as a message", CHAT, chat(text)),
        ("300,000 messages", CHAT, {"messages": chat("a")["messages"] * 300_000}),
    ):
        seconds, added = zip(*(refusal(server, path, body) for _ in range(3)), strict=True)
        rows.append([name, spread(seconds), f"{max(added):.0f}"])
    print_markdown(["", "seconds to refuse", "most added memory, MB"], rows)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("text", type=Path, help="prose of 4,000 words for each round")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    with running(*OURS, "-m", options.model) as server:
        huge_prompts(server)
        behind_a_long_prompt(server.http, options.text.read_text().split(), options.rounds)
    with running(*OURS, "-m", options.model, "-c", 2048) as server:
        beside_loads(server.http, 4 * options.rounds)


if __name__ == "__main__":
    main()
