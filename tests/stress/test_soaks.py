"""Many mixed requests at once, and a long chat: answers stay right, and memory stays level."""

import itertools
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.rig.basics import ROOT
from tests.rig.servers import CHAT, Server, user
from tests.rig.tiny_models import write_model
from tests.stress import STRESS

NUM_CLIENTS, NUM_BODIES = 16, min(240, 24 * STRESS)
SCHEMA = {"type": "object", "properties": {"size": {"type": "integer"}}, "required": ["size"]}
TOPICS = ("rivers", "bread", "Python lists", "the moon", "chess", "bicycles", "été à Paris", "猫")


def chat(text, **fields):
    return {"messages": user(text), "temperature": 0, **fields}


EXTRAS = [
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


FAULTS = [
    {"messages": 3},
    {"top_p": 9},
    {"grammar": "root ::= ("},
    {"json_schema": {"type": "nope"}},
    {"top_a": 1},
    chat("word " * 9000),
]


def some_bodies(rng):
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


def essence(response):
    """What was said, whatever the chunks. Ids and timings differ from one time to the next."""
    events = [line[6:] for line in response.text.split("\n") if line.startswith("data: {")]
    said = {}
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


def megabytes(process):
    return psutil.Process(process.pid).memory_info().rss / 1e6


def test_each_of_many_mixed_requests_gets_what_it_gets_alone_with_plain_decoding(model_path):
    bodies, numbers = some_bodies(random.Random(0)), itertools.count()
    with Server("-m", model_path, "-t", 1, "--spec-type", "none") as server:
        alone = [essence(server.http.post(CHAT, json=body)) for body in bodies]

    def send(number):
        rng, http = random.Random(number), server.http
        body = bodies[which := rng.randrange(NUM_BODIES)]
        if number % 10 == 0:
            content = rng.choice([json.dumps(body | fault) for fault in FAULTS] + ['{"messa'])
            assert http.post(CHAT, content=content).status_code == 400
            return "refused"
        if number % 10 == 1:
            longer = body | {"stream": True, "max_tokens": 300}
            with http.stream("POST", CHAT, json=longer) as response:
                lines = response.raise_for_status().iter_lines()
                list(itertools.islice(lines, rng.randrange(8)))
            return "dropped"
        assert essence(http.post(CHAT, json=body).raise_for_status()) == alone[which]
        return "identical"

    def client(deadline):
        return Counter(map(send, itertools.takewhile(lambda _: time.time() < deadline, numbers)))

    with Server("-m", model_path, "-t", 1) as server, ThreadPoolExecutor(NUM_CLIENTS) as pool:
        counts, sizes = Counter(), []
        for _ in range(2):
            counts += sum(pool.map(client, [time.time() + 8 * STRESS] * NUM_CLIENTS), Counter())
            sizes.append(megabytes(server.process))
    print(dict(counts), sizes)
    assert set(counts) == {"refused", "dropped", "identical"}
    assert sizes[1] < 1.25 * sizes[0]


def test_a_long_chat_with_a_dynamic_cache_does_not_grow(spawn, model_path):
    lines = (ROOT / "data/corpus.txt").read_text().splitlines()
    questions = itertools.cycle(line for line in lines if line.endswith("?"))
    process = spawn("generate", "-m", model_path, "-n", 24, "-s", 1, "-c", 512, "-lcd", "chat.lkc")
    sizes = []
    for turn in range(30 * STRESS):
        process.stdin.write(f"Number {turn}: {next(questions)}\n".encode())
        process.stdin.flush()
        next(line for line in process.stderr if b"tokens/s" in line)
        process.stdout.read1()
        sizes.append(megabytes(process))
    process.communicate()
    assert sizes[-1] < 1.05 * sizes[len(sizes) * 2 // 3]


def test_refused_bodies_are_not_kept():
    text, sizes = "ab " * 1_000_000, []
    image = {"type": "image_url", "image_url": {"url": "file:///etc/hostname"}, "a": text}
    bodies = [{"messages": user(text)}, {"messages": user([image])}, {"n": text}]
    tiny = write_model("tiny.gguf", "llama", context=1 << 20)
    with Server("-m", tiny, "-t", 1, "-np", 2, "-c", 200_000) as server:
        for body in bodies * 20 * STRESS:
            assert server.http.post(CHAT, json=body).status_code == 400
            sizes.append(megabytes(server.process))
    assert sizes[-1] - sizes[15] < 20 * len(text) / 1e6
