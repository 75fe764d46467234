"""Servers are killed at random while they write a dynamic cache or a prompt cache."""

import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from tests.rig.servers import CHAT, Server, user
from tests.rig.tiny_models import write_model
from tests.stress import STRESS

PAGE = 4096


def prompts(count):
    """They share some openings, as chats with one system prompt do."""
    rng = random.Random(0)
    openings = [rng.choices(range(100, 125), k=200) for _ in range(3)]
    return [
        rng.choice(openings) + rng.choices(range(100, 125), k=rng.randrange(200))
        for _ in range(count)
    ]


def ask(http, prompt):
    """The logprobs show any bit that differs."""
    body = {"prompt": prompt, "max_tokens": 3, "temperature": 0, "logprobs": 1}
    answer = http.post("/v1/completions", json=body).raise_for_status().json()
    return answer["choices"], answer["timings"]["cache_n"]


def size_of(folder):
    total = 0
    for path in folder.glob("*/*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def zero_a_page(folder, rng):
    path = rng.choice(list(folder.glob("*/*")))
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        size = path.stat().st_size
        start = file.seek(rng.randrange(size // PAGE + 1) * PAGE)
        file.write(bytes(min(PAGE, size - start)))


def kill_in_a_write(process, folder, seconds):
    time.sleep(seconds)
    deadline = time.monotonic() + 1
    while time.monotonic() < deadline and not any(folder.glob("*/*.tmp")):
        pass
    process.kill()


def test_two_servers_on_one_prompt_cache_stay_right_through_kills_and_zeroed_pages():
    flags = ("-m", write_model("a.gguf", "llama"), "-c", 512, "-t", 1, "--spec-type", "none")
    with Server(*flags) as server:
        right = [(prompt, ask(server.http, prompt)[0]) for prompt in prompts(20)]
    folder, cached = Path("cache"), []

    def ask_until_killed(server, rng):
        delay = rng.uniform(0.2, 1)
        threading.Thread(target=kill_in_a_write, args=[server.process, folder, delay]).start()
        with contextlib.suppress(httpx.TransportError):
            while True:
                prompt, expected = rng.choice(right)
                found, num_cached = ask(server.http, prompt)
                assert found == expected
                assert size_of(folder) <= 1 << 20
                cached.append(num_cached)
                if rng.random() < 0.2 and any(folder.glob("*/*")):
                    zero_a_page(folder, rng)

    def restart_again_and_again(rng):
        for _ in range(2 * STRESS):
            with Server(*flags, "--prompt-cache", folder, "--prompt-cache-size", "1M") as server:
                ask_until_killed(server, rng)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(restart_again_and_again, map(random.Random, (0, 1))))
    assert any(cached)


def test_a_server_that_saves_all_the_time_loses_no_run_when_it_is_killed(lookup, model_path):
    rng, runs = random.Random(0), []
    for _ in range(2 * STRESS):
        with Server("-m", model_path, "-lcd", "mine.lkc", "--save-every", 0.01) as server:
            killer = threading.Timer(rng.uniform(0.3, 1.5), server.process.kill)
            with contextlib.suppress(httpx.TransportError):
                while True:
                    body = {"messages": user(f"Count from {rng.random()}."), "max_tokens": 20}
                    server.http.post(CHAT, json=body)
                    if Path("mine.lkc").exists() and killer.ident is None:
                        killer.start()
        runs.append(lookup("inspect", "mine.lkc", "--check", "--json").json["history_runs"])
    assert runs[0] > 0
    assert runs == sorted(runs)
