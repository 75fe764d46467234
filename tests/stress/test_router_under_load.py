"""A router with room for two of three models, under mixed load, cancellations and kills."""

import contextlib
import json
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil

from lookup_cli.api import Model, Sampling
from tests.rig.servers import Server, has_ended
from tests.rig.tiny_models import write_model

STRESS = int(os.environ.get("STRESS") or 1)
MODELS = {"a": "llama", "b": "qwen35", "c": "gemma3"}


def test_each_model_gives_its_own_tokens_through_swaps_cancellations_and_kills():
    alone = {}
    for seed, (name, architecture) in enumerate(MODELS.items()):
        model = Model(write_model(f"{name}.gguf", architecture, seed=seed))
        for number in range(4):
            options = {"max_tokens": 60, "sampling": Sampling(seed=number, ignore_eos=True)}
            alone[name, number] = (
                model.session().generate("abcab" * (number + 1), **options).result()["tokens"]
            )
    killed, whole, lock = set(), [], threading.Lock()

    def client(seed):
        chance = random.Random(seed)
        for turn in range(10 * STRESS):
            (name, number), tokens = chance.choice(list(alone)), []
            body = {"model": name, "prompt": "abcab" * (number + 1), "seed": number}
            body |= {"n_predict": 60, "ignore_eos": True, "stream": True}
            leaves_after = chance.choice([0, 5, 99, 99, 99])
            with server.http.stream("POST", "/completion", json=body) as response:
                lines = (it.removeprefix("data: ") for it in response.iter_lines() if "{" in it)
                for chunk in map(json.loads, lines):
                    if "error" in chunk:
                        assert name in killed, chunk
                        break
                    if len(tokens := tokens + chunk["tokens"]) > leaves_after:
                        break
                else:
                    assert tokens == alone[name, number]
                    whole.append(name)
            assert tokens == alone[name, number][: len(tokens)]
            with lock, contextlib.suppress(psutil.NoSuchProcess):
                workers = server.workers()
                seen.extend(workers.values())
                assert len(workers) <= 2
                if seed == 0 and turn % 4 == 1 and "a" in workers:
                    killed.add("a")
                    workers["a"].kill()

    flags, seen = [word for name in MODELS for word in ("-m", f"{name}.gguf")], []
    with Server(*flags, "--models-max", 2, "-t", 1, "--spec-type", "prompt-lookup") as server:
        list(ThreadPoolExecutor(5).map(client, range(5)))
        status, log = server.stop()
    assert {*whole} == {*MODELS} and len(whole) > 15 and log.count("Unloaded") > 3
    assert status == 0 and "Traceback" not in log and all(map(has_ended, seen))
