"""`--log-requests`, and what `stats` makes of such a log."""

import json
from pathlib import Path

from tests.rig.servers import CHAT, Server, user
from tests.rig.tiny_models import write_model


def test_answers_of_any_route_and_model_are_logged_for_their_owner_alone(lookup):
    for name in "ab":
        write_model(f"{name}.gguf", "llama")
    Path("log.jsonl").touch(0o644)
    flags = "-m", "a.gguf", "-m", "b.gguf", "-n", 30, "--spec-type", "prompt-lookup"
    with Server(*flags, "--ignore-eos", "--log-requests", "log.jsonl") as server:
        chat = server.http.post(CHAT, json={"model": "a", "messages": user("abé")}).json()
        server.http.post(CHAT, json={"model": "a", "messages": user("secret"), "cache_salt": "s"})
        raw = server.http.post("/completion", json={"model": "b", "prompt": "abc"}).json()
        status, log = server.stop()
    assert status == 0 and log.count("tokens/s") == 3 and "abé" not in log
    first, second = sorted(
        map(json.loads, Path("log.jsonl").read_text().splitlines()), key=lambda it: it["model"]
    )
    assert (first["messages"], first["completion"]) == (
        user("abé"),
        chat["choices"][0]["message"]["content"],
    )
    assert (second["prompt"].strip(), second["completion"]) == ("abc", raw["content"])
    assert Path("log.jsonl").stat().st_mode & 0o777 == 0o600
    printed = lookup("stats", "-m", "a.gguf", "-f", "log.jsonl").out
    live = 60 / (first["n_steps"] + second["n_steps"])
    assert f"Live, these answers took {live:.3f} tokens a step. A replay leaves out" in printed
    assert lookup("create", "-m", "a.gguf", "-f", "log.jsonl", "-lcs", "a.lkc").status == 0
    for name, cause in (
        ("a.gguf", "holds something else"),
        ("no/log", "cannot write"),
        (".", "cannot write"),
    ):
        lookup("serve", "-m", "a.gguf", "--log-requests", name).assert_refused(name, cause)
