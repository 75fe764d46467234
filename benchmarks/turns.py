"""A request of 4 tokens beside each kind of load, and the throughput beside another release's."""

import contextlib
import itertools
import random
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
from clients import CHAT, OURS, chat, running, stream
from harness import ROOT, arguments, print_machine, print_markdown, spread

Body = dict[str, Any]
CONTEXT = 2048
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


def short_seconds(http: httpx.Client, count: int) -> list[float]:
    seconds = []
    for number in range(count):
        time.sleep(1)
        seconds.append(stream(http, story(10_000 + number, max_tokens=4, priority=1)).seconds)
    return seconds


def throughput(http: httpx.Client, first: int) -> float:
    """Twelve long answers come at once, and then short requests one by one. Return tokens/s."""

    def shorts() -> int:
        bodies = (story(first + 50 + number, max_tokens=4) for number in range(4))
        return sum(time.sleep(0.5) or stream(http, body).num_tokens for body in bodies)

    started = time.perf_counter()
    with ThreadPoolExecutor(13) as pool:
        bodies = (story(first + number, max_tokens=60 + 10 * number) for number in range(12))
        long, short = pool.map(lambda body: stream(http, body), bodies), pool.submit(shorts)
        total = sum(answer.num_tokens for answer in long) + short.result()
    return total / (time.perf_counter() - started)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--against", type=Path, help="another release's checkout")
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    print_machine()

    def server(root: Path, context: int) -> Any:
        return running("env", "-C", root, *OURS, "-m", options.model.resolve(), "-c", context)

    with server(ROOT, CONTEXT) as (_, http):
        rows = []
        for name, load in LOADS.items():
            with under(http, *load):
                rows.append([name, spread(short_seconds(http, 2 * options.rounds))])
        print_markdown(["beside", "4 tokens, s"], rows)
    if options.against:
        with server(ROOT, 8192) as ours, server(options.against, 8192) as theirs:
            speeds: dict[Any, list[float]] = {ours.http: [], theirs.http: []}
            for number in range(options.rounds):
                for http in list(speeds)[:: -1 if number % 2 else 1]:
                    speeds[http].append(throughput(http, 100 * number))
        ratios = [own / other for own, other in zip(*speeds.values(), strict=True)]
        medians = (f"{statistics.median(each):.0f}" for each in speeds.values())
        print_markdown(["tokens/s", "the other release's", "ratio"], [[*medians, spread(ratios)]])


if __name__ == "__main__":
    main()
