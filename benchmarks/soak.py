"""Many mixed requests at once, some dropped and some malformed; then killing the server."""

import contextlib
import json
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import psutil
from clients import CHAT, OURS, chat, running
from harness import arguments, ours, print_machine, print_markdown

NUM_CLIENTS, NUM_BODIES, NUM_PARTS = 16, 240, 5
SCHEMA = {"type": "object", "properties": {"size": {"type": "integer"}}, "required": ["size"]}
TOPICS = ("rivers", "bread", "Python lists", "the moon", "chess", "bicycles", "été à Paris", "猫")
EXTRAS: list[dict[str, Any]] = [
    {},
    {"temperature": 0.8},
    {"temperature": 1, "n": 2, "presence_penalty": 1},
    {"stop": [".", " and"]},
    {"logprobs": True, "top_logprobs": 2},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
    {"tools": [{"function": {"name": "f", "parameters": SCHEMA}}], "tool_choice": "required"},
    {"grammar": "root ::= [a-z ]+"},
    {"prediction": {"type": "content", "content": "Here is a fact about it: it is"}},
]
FAULTS: list[dict[str, Any]] = [
    {"messages": 3},
    {"top_p": 9},
    {"grammar": "root ::= ("},
    {"json_schema": {"type": "nope"}},
    {"mirostat": 1},
    chat("word " * 9000),
]


def some_bodies(rng: random.Random) -> list[dict[str, Any]]:
    return [
        chat(
            f"{'Be brief. ' * rng.randrange(8)}{rng.randrange(99)} facts on {rng.choice(TOPICS)}.",
            seed=number,
            max_tokens=rng.randint(1, 32),
            stream=rng.random() < 0.5,
        )
        | rng.choice(EXTRAS)
        for number in range(NUM_BODIES)
    ]


def essence(response: httpx.Response) -> object:
    """What was said, whatever the chunks. Ids and timings differ from one time to the next."""
    events = [line[6:] for line in response.text.split("\n") if line.startswith("data: {")]
    said: dict[int, list[Any]] = {}
    for chunk in map(json.loads, events or [response.text]):
        for choice in chunk["choices"]:
            part, own = (
                choice.get("message") or choice["delta"],
                said.setdefault(choice["index"], ["", [], None]),
            )
            own[0] += part.get("content") or ""
            own[0] += "".join(call["function"]["arguments"] for call in part.get("tool_calls", ()))
            own[1] += (choice["logprobs"] or {}).get("content", [])
            own[2] = choice["finish_reason"]
    return said


def soak(model: Path, cache: Path, num_requests: int) -> None:
    bodies = some_bodies(random.Random(0))
    with running(*OURS, "-m", model, "--spec-type", "none") as (_, http):
        alone = [essence(http.post(CHAT, json=body)) for body in bodies]

    def send(number: int) -> str:
        rng = random.Random(number)
        body = bodies[which := rng.randrange(NUM_BODIES)]
        if number % 10 == 0:
            content = rng.choice([json.dumps(body | fault) for fault in FAULTS] + ['{"messa'])
            return "refused" if http.post(CHAT, content=content).status_code == 400 else "wrong"
        if number % 10 == 1:
            longer = body | {"stream": True, "max_tokens": 300}
            with http.stream("POST", CHAT, json=longer) as response:
                list(zip(range(rng.randrange(8)), response.iter_lines(), strict=False))
            return "dropped" if response.is_success else "wrong"
        response = http.post(CHAT, json=body)
        return "identical" if response.is_success and essence(response) == alone[which] else "wrong"

    def row(numbers: range) -> list[object]:
        started, counts = time.perf_counter(), Counter(pool.map(send, numbers))
        memory = psutil.Process(process.pid).memory_info().rss
        figures = (f"{time.perf_counter() - started:.0f}", f"{memory / 1e6:.0f}")
        return [numbers.stop, *(counts[kind] for kind in kinds), *figures]

    kinds, size = ("identical", "dropped", "refused", "wrong"), num_requests // NUM_PARTS
    with (
        running(*OURS, "-m", model, "-lcd", cache, "--save-every", 5) as (process, http),
        ThreadPoolExecutor(NUM_CLIENTS) as pool,
    ):
        parts = (range(start, start + size) for start in range(0, num_requests, size))
        print_markdown(["requests", *kinds, "seconds", "memory, MB"], map(row, parts))


def kill(model: Path, cache: Path, num_kills: int) -> None:
    """It saves all the time, so that many kills land in a save."""
    rng, runs, num_in_a_save = random.Random(0), [], 0
    for _ in range(num_kills):
        with running(*OURS, "-m", model, "-lcd", cache, "--save-every", 0.01) as (process, http):
            threading.Timer(rng.uniform(0.3, 1.5), process.kill).start()
            with contextlib.suppress(httpx.TransportError):
                while True:
                    http.post(CHAT, json=chat(f"Count from {rng.random()}.", max_tokens=20))
        num_in_a_save += len(list(cache.parent.iterdir())) > 2  # The cache, and its lock.
        runs.append(ours("inspect", cache, "--check").json["history_runs"])
    row = [num_kills, num_in_a_save, len(runs), runs == sorted(runs)]
    print_markdown(["kills", "left a temporary file", "caches whole", "no run lost"], [row])


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--kills", type=int, default=20)
    options = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        soak(options.model, Path(folder, "soak.lkc"), options.requests)
        kill(options.model, Path(folder, "soak.lkc"), options.kills)


if __name__ == "__main__":
    main()
