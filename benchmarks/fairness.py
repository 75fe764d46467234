"""What one request costs another in `lookup serve`: a long prompt, and a prompt of 10 MB."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from clients import CHAT, OURS, Running, chat, running, stream
from harness import arguments, print_machine, print_markdown, spread

LONG_TOKENS, SHORT_TOKENS = 6000, 16
QUESTIONS = ("Name three rivers.", "What is a comet?", "Explain tides.", "Who was Euclid?")


def long_prompt(server: Running, words: list[str], seed: int) -> str:
    """Each prompt begins at another word, so that none finds a cached prefix."""
    start = random.Random(seed).randrange(len(words) - LONG_TOKENS)
    sample = chat(" ".join(words[start : start + 300]), max_tokens=0, cache_salt=str(seed))
    empty = stream(server.http, chat("a", max_tokens=0)).usage["prompt_tokens"]
    per_word = (stream(server.http, sample).usage["prompt_tokens"] - empty) / 300
    return " ".join(words[start : start + int((LONG_TOKENS - empty) / per_word)])


def behind_a_long_prompt(server: Running, words: list[str], num_rounds: int) -> None:
    """The long prompt runs alone and disturbed in turn. The short one comes later each round."""
    rows, alone = [], 0.0
    for number in range(num_rounds):
        text, seconds = long_prompt(server, words, number), {}
        question = chat(QUESTIONS[number % len(QUESTIONS)], max_tokens=SHORT_TOKENS)
        for is_disturbed in (False, True)[:: -1 if number % 2 else 1]:
            body = chat(text, max_tokens=1, cache_prompt=False)
            with ThreadPoolExecutor(1) as pool:
                long = pool.submit(stream, server.http, body)
                if is_disturbed:
                    time.sleep(alone * (number + 0.5) / (num_rounds + 0.5))
                    short = stream(server.http, question)
            seconds[is_disturbed] = long.result().seconds
            alone = seconds.get(False, alone)
        shares = (short.first_seconds / alone, short.seconds / alone, seconds[True] / alone - 1)
        size = long.result().usage["prompt_tokens"]
        rows.append([f"{size:,}", f"{alone:.1f}", *(f"{share:.1%}" for share in shares)])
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
    parser.add_argument("text", type=Path, help="prose of 10,000 words or more")
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    print_machine()
    with running(*OURS, "-m", options.model) as server:
        huge_prompts(server)
        behind_a_long_prompt(server, options.text.read_text().split(), options.rounds)


if __name__ == "__main__":
    main()
