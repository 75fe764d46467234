"""Large bodies that are refused; many mixed requests at once for a long time; and kills."""

import contextlib
import itertools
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
            max_tokens=rng.randint(1, 32) * (1 if number % 8 else 4),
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


def resident_megabytes(process_id: int) -> str:
    return f"{psutil.Process(process_id).memory_info().rss / 1e6:.0f}"


def refuse(server: tuple[object, ...], num_bodies: int) -> None:
    text = "word " * 3_000_000
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": text}}]}
    bodies = [
        json.dumps(it).encode() for it in (chat(text), {"messages": [image]}, chat(text, n=0))
    ]
    with running(*server) as (process, http), ThreadPoolExecutor(4) as pool:
        rows, size = [[0, 0, resident_megabytes(process.pid)]], num_bodies // NUM_PARTS
        for end in range(size, num_bodies + 1, size):
            sent = pool.map(lambda n: http.post(CHAT, content=bodies[n % 3]), range(size))
            num_refused = sum(response.status_code == 400 for response in sent)
            rows.append([end, num_refused, resident_megabytes(process.pid)])
    print_markdown(["bodies of 15 MB", "refused", "memory, MB"], rows)


def soak(server: tuple[object, ...], seconds: float) -> None:
    bodies = some_bodies(random.Random(0))
    with running(*server, "--spec-type", "none") as (_, http):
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

    def client(deadline: float) -> Counter[str]:
        return Counter(
            map(send, itertools.takewhile(lambda _: time.monotonic() < deadline, numbers))
        )

    def row(part: int) -> list[object]:
        deadlines = [time.monotonic() + seconds / NUM_PARTS] * NUM_CLIENTS
        counts = sum(pool.map(client, deadlines), Counter())
        minutes = f"{(part + 1) * seconds / NUM_PARTS / 60:g}"
        return [minutes, *(counts[kind] for kind in kinds), resident_megabytes(process.pid)]

    kinds, numbers = ("identical", "dropped", "refused", "wrong"), itertools.count()
    with running(*server) as (process, http), ThreadPoolExecutor(NUM_CLIENTS) as pool:
        print_markdown(["minutes", *kinds, "memory, MB"], map(row, range(NUM_PARTS)))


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
    parser.add_argument("--bodies", type=int, default=500)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--threads", type=int, default=-1)
    options = parser.parse_args()
    print_machine()
    server = (*OURS, "-m", options.model, "-t", options.threads)
    if options.bodies:
        refuse(server, options.bodies)
    if options.minutes:
        soak(server, 60 * options.minutes)
    if options.kills:
        with tempfile.TemporaryDirectory() as folder:
            kill(options.model, Path(folder, "soak.lkc"), options.kills)


if __name__ == "__main__":
    main()
