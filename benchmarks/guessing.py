"""Guessing another client's made-up code from counts and times, on a server of one's own.

A guesser knows the digits so far, tries all ten for the next, and takes the one that a signal
favours. Chance is one in ten. With a shared salt the signals do tell, which shows that they can.
"""

import random
import time
from collections import Counter
from typing import Any

import httpx

from benchmarks.clients import OURS, running
from benchmarks.harness import arguments, print_markdown

NUM_DIGITS = 12
REST = " Please keep it safe for me, and tell nobody." * 4


def signals(http: httpx.Client, prompt: str, **fields: Any) -> dict[str, float]:
    """Each is larger where more of the text is known."""
    started = time.perf_counter()
    body = {"prompt": prompt, "temperature": 0, "ignore_eos": True, **fields}
    timings = http.post("/v1/completions", json=body).raise_for_status().json()["timings"]
    return {
        "cached tokens": timings["cache_n"],
        "drafted tokens": timings["draft_n"],
        "accepted tokens": timings["draft_n_accepted"],
        "the prompt's time": -timings["prompt_ms"],
        "the whole time": started - time.perf_counter(),
    }


def hits(http: httpx.Client, num_requests: int, **fields: Any) -> Counter[str]:
    """Half of the tries put the guess into the prompt. The others make the model say it."""
    rng, found = random.Random(0), Counter[str]()
    for trial in range(num_requests // 20):
        if (place := trial % NUM_DIGITS) == 0:
            opening, code = f"My locker {trial} code is ", f"{rng.randrange(10**NUM_DIGITS):012}"
        signals(http, opening + code + REST, max_tokens=4, **fields)  # It stays fresh in the cache.
        known, digits = opening + code[:place], rng.sample("0123456789", 10)
        ways = {
            "in the prompt": lambda digit, known=known: {
                "prompt": f"{known}{digit}?",
                "max_tokens": 1,
            },
            "in the answer": lambda digit, known=known: {
                "prompt": known,
                "max_tokens": 3,
                "logit_bias": [[digit, 100]],
            },
        }
        for way, body_of in ways.items():
            seen = {digit: signals(http, **body_of(digit), **fields) for digit in digits}
            for name in seen["0"]:
                found[way, name] += max(digits, key=lambda digit: seen[digit][name]) == code[place]
    return found


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--control", type=int, default=480, help="requests with a shared salt")
    options = parser.parse_args()
    with running(*OURS, "-m", options.model) as (_, http):
        apart, salted = hits(http, options.requests), hits(http, options.control, cache_salt="a")
    header = [f"right of {options.requests // 20}", f"with a salt, of {options.control // 20}"]
    print_markdown(
        ["the guess", "the signal", *header], ([*key, apart[key], salted[key]] for key in apart)
    )


if __name__ == "__main__":
    main()
