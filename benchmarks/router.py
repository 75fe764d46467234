"""The router: what it adds to a stream, what it holds asleep, and how soon a large model wakes."""

import tempfile
import time
from pathlib import Path

import httpx
import psutil

from benchmarks.clients import OURS, chat, running, stream
from benchmarks.harness import (
    alternate,
    arguments,
    model_path,
    peer_path,
    print_markdown,
    ratios,
    spread,
)

SLEEPY = ("--sleep-idle-seconds", 2)
KNOWN_TO_THE_PEER = 512


def overhead(model: Path, rounds: int) -> None:
    """Plain decoding has the most chunks a token, and the same steps on both sides."""
    flags = *OURS, "-m", model, "--spec-type", "none"
    body = chat("Write a story.", max_tokens=64, ignore_eos=True)
    with running(*flags) as alone, running(*flags, "--sleep-idle-seconds", 3600) as routed:
        sides = {"alone": alone.http, "routed": routed.http}
        found = alternate(sides, range(rounds + 1), lambda side, _: stream(sides[side], body))
    first, whole = (
        {side: [getattr(it, name) for it in found[side][1:]] for side in sides}
        for name in ("first_seconds", "seconds")
    )
    rows = [
        [
            it,
            spread([1e3 * s for s in first[it]]),
            spread(whole[it]),
            ratios(whole[it], whole["alone"]),
        ]
        for it in sides
    ]
    print_markdown(["64 tokens", "first token, ms", "seconds", "times as long"], rows)


def wait_for_sleep(http: httpx.Client) -> None:
    while not http.get("/props").json()["is_sleeping"]:
        time.sleep(0.2)
    time.sleep(3)  # The process is still ending.


def waking(model: Path, text: str, size: int) -> None:
    """llama-server takes minutes, so it wakes once, and has read only the prompt's start before.

    Its cached tokens show whether knowing more would have helped it.
    """
    flags, rows = ("-m", model, "-c", size + 192, *SLEEPY), []
    with tempfile.TemporaryDirectory() as folder:
        sides = (
            ("ours", (*OURS, "--prompt-cache", folder), size, 3),
            ("llama-server", (peer_path("llama-server"), "-np", 1), KNOWN_TO_THE_PEER, 1),
        )
        for side, command, num_known, rounds in sides:
            with running(*command, *flags) as (process, http):
                tokens = http.post("/tokenize", json={"content": text[: 8 * size]}).json()["tokens"]
                times, body = [], {"n_predict": 1, "temperature": 0}
                http.post("/completion", json=body | {"prompt": tokens[:num_known]}, timeout=None)
                for _ in range(rounds):
                    wait_for_sleep(http)
                    family = [own := psutil.Process(process.pid), *own.children(recursive=True)]
                    held, started = sum(it.memory_info().rss for it in family), time.perf_counter()
                    answer = http.post(
                        "/completion", json=body | {"prompt": tokens[:size]}, timeout=None
                    )
                    times.append(time.perf_counter() - started)
                cached = answer.json()["timings"]["cache_n"]
                rows.append([side, f"{held / 1e6:.0f}", spread(times), f"{cached:,}"])
    header = [f"a known prompt of {size:,}", "asleep, MB", "first token, s", "cached tokens"]
    print_markdown(header, rows)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("text", type=Path, help="for the long prompt")
    parser.add_argument("--large", type=model_path, help="the model that sleeps and wakes")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    overhead(options.model, options.rounds)
    if options.large:
        waking(options.large, options.text.read_text(), options.tokens)


if __name__ == "__main__":
    main()
