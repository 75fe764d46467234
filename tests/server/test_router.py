"""Many models on one port, each in a process of its own."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import anthropic
import httpx
import openai
import psutil
import pytest

from cache_formats.cache import Cache
from lookup_cli.api import Model, Sampling
from lookup_cli.protocol.apis import EMBEDDING_APIS
from lookup_cli.server.router.routes import RELAYED
from lookup_cli.server.routes import POSTS
from tests.rig.servers import CHAT, Server, has_ended, until, user
from tests.rig.tiny_models import write_model

QUICK = ("--spec-type", "prompt-lookup", "-t", 1, "-c", 20000)
ENDLESS = {"messages": user("abc"), "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    (folder / "b").mkdir()
    write_model(folder / "a.gguf", "llama", context=1 << 20)
    write_model(folder / "b/other.gguf", "llama", context=1 << 20, seed=1, tags=["<x>"])
    shutil.copy(folder / "a.gguf", folder / "b/mmproj-F16.gguf")
    (folder / "broken.gguf").write_bytes((folder / "a.gguf").read_bytes()[:9000])
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server("--models-dir", folder, *QUICK, "--api-key", "k,l", key="k") as up:
        yield up


def tokens_of(server, name, **fields):
    body = {"model": name, "prompt": "abcabc", "n_predict": 20, "seed": 3, "return_tokens": True}
    return server.http.post("/completion", json=body | fields).raise_for_status().json()["tokens"]


def test_the_router_relays_every_route_of_a_model_and_imports_no_engine():
    assert sorted(RELAYED) == sorted(POSTS | EMBEDDING_APIS)
    probe = "import sys, lookup_cli.cli.commands.offers, lookup_cli.server.router.routes; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", probe], text=True).split()
    assert "starlette" in modules and not {"numpy", "llama_cpp", "numba"} & {*modules}


def test_each_name_gets_its_own_models_tokens(server, folder):
    assert [it.id for it in server.client.models.list()] == ["a", "broken", "b"]
    for name, path in ("a", "a.gguf"), ("B:latest", "b/other.gguf"):
        alone = (
            Model(folder / path)
            .session()
            .generate("abcabc", max_tokens=20, sampling=Sampling(seed=3))
        )
        assert tokens_of(server, name) == alone.result()["tokens"]
    assert tokens_of(server, "a") != tokens_of(server, "b")
    assert server.client.models.retrieve("a").meta["n_ctx"] > 20000
    assert server.http.get("/props", params={"model": "b"}).json()["model_path"] == "other.gguf"


def test_openais_and_anthropics_packages_reach_both(server):
    claude = anthropic.Anthropic(base_url=server.url, api_key="k")
    for name in "ab":
        given = {"model": name, "messages": user("abc"), "max_tokens": 9, "temperature": 0}
        chat = server.client.chat.completions
        text = (whole := chat.create(**given)).choices[0].message.content
        assert whole.model == name and text
        chunks = chat.create(**given, stream=True)
        assert "".join(it.choices[0].delta.content or "" for it in chunks) == text
        response = server.client.responses.create(
            model=name, input="abc", max_output_tokens=9, temperature=0
        )
        del given["temperature"]
        with claude.messages.stream(**given, extra_body={"temperature": 0}) as stream:
            assert stream.get_final_text() == text == response.output_text
        count = claude.messages.count_tokens(model=name, messages=user("abc")).input_tokens
        assert count == whole.usage.prompt_tokens


def test_a_name_is_never_a_path_or_a_download(server, folder):
    for name in "c", str(folder / "a.gguf"), "../a", "HuggingFaceTB/SmolLM2-135M-Instruct", "-m":
        with pytest.raises(openai.NotFoundError, match="the models here are a, broken, b"):
            server.client.chat.completions.create(model=name, messages=user("a"))
    for body, cause in ({}, "one of a, broken, b"), ({"model": 3}, "not a text"), ([], "object"):
        response = server.http.post(CHAT, json=body)
        assert response.status_code == 400 and cause in response.text
    response = server.http.post(CHAT, json={"model": "broken", "messages": user("a")})
    assert response.status_code == 500 and "broken did not load: broken.gguf" in response.text


def test_the_door_is_the_only_way_in(server):
    long = {"prompt": "abc" * 99, "n_predict": 1, "model": "a"}
    for key, is_cached in ("k", False), ("l", False), ("k", True):
        answer = server.http.post(
            "/completion", json=long, headers={"authorization": f"Bearer {key}"}
        )
        assert (answer.json()["tokens_cached"] > 200) == is_cached
    for path in "/v1/models", "/api/tags", "/metrics?model=a", "/props?model=a":
        assert httpx.get(server.url + path).status_code == 401
    for path in CHAT, "/models/unload", "/api/chat":
        assert httpx.post(server.url + path, json=long).status_code == 401
        assert (
            server.http.post(path, json=long, headers={"origin": "http://a.test"}).status_code
            == 403
        )
    worker = server.workers()["a"]
    assert not [it for it in worker.net_connections("all") if it.laddr]
    assert "k,l" not in worker.cmdline()


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/api/chat"])
def test_a_killed_model_fails_only_its_own_requests(server, path):
    expected, body = tokens_of(server, "a"), ENDLESS | {"max_tokens": 19000}
    if path == "/api/chat":
        del body["max_tokens"]
    with (
        server.http.stream("POST", CHAT, json=ENDLESS | {"model": "b"}) as other,
        server.http.stream("POST", path, json=body | {"model": "a"}) as doomed,
    ):
        other_worker, lines = server.workers()["other"], doomed.iter_lines()
        next(lines)
        server.workers()["a"].kill()
        last = json.loads(list(filter(None, lines))[-1].removeprefix("data: "))
        assert "the process of a has ended" in str(last["error"])
        assert tokens_of(server, "a") == expected
        assert '"error"' not in next(other.iter_lines()) and not has_ended(other_worker)


def test_a_client_that_leaves_cancels_its_answer(server):
    def cancelled():
        lines = server.http.get("/metrics", params={"model": "b"}).text.splitlines()
        return [it for it in lines if it.startswith('lookup_answers_total{reason="cancelled"}')]

    tokens_of(server, "b")
    for streams in True, False:
        before = cancelled()
        with pytest.raises(httpx.ReadTimeout) if not streams else contextlib.nullcontext():
            body = ENDLESS | {"model": "b", "stream": streams}
            with server.http.stream("POST", CHAT, json=body, timeout=None if streams else 0.3):
                pass
        until(lambda before=before: cancelled() != before)


def test_sleep_swaps_and_sigkill_lose_no_history_and_leave_no_process(folder, model_path):
    flags = "-m", folder / "a.gguf", "-m", model_path, "-lcd", "mine.lkc", "--models-max", 1
    with Server(*flags, "--spec-type", "ngram-cache", "--sleep-idle-seconds", 1) as server:
        assert not server.workers()
        first = tokens_of(server, "a")
        until(lambda: not server.workers())
        assert server.http.get("/props", params={"model": "a"}).json()["is_sleeping"]
        assert not server.workers()
        body = {"model": "a", "prompt": "def", "keep_alive": -1, "options": {"num_predict": 1}}
        server.http.post("/api/generate", json=body).raise_for_status()
        body["model"] = model_path.stem
        server.http.post("/api/generate", json=body).raise_for_status()
        assert list(server.workers()) == server.loaded() == [model_path.stem]
        family = psutil.Process(server.process.pid).children(recursive=True)
        server.process.kill()
        until(lambda: all(map(has_ended, family)))
    (sibling,) = Path().glob("mine.*.lkc")
    own, other = Cache(Path("mine.lkc")), Cache(sibling)
    assert bytes(first) in bytes(own.learned.history.tokens.astype("u1"))
    assert other.vocabulary.size == 49152 and len(other.learned.history.tokens) > 20


def test_one_sleepy_model_answers_to_any_name_and_ends_cleanly(folder):
    flags = "-m", folder / "a.gguf", "--alias", "shop", "--sleep-idle-seconds", 99
    with Server(*flags, *QUICK) as server:
        assert server.loaded() == ["shop"] and tokens_of(server, "gpt-4") == tokens_of(server, None)
        assert server.metric("lookup_generated_tokens_total") == 40
        (worker,) = server.workers().values()
        with server.http.stream("POST", CHAT, json=ENDLESS) as response:
            server.process.send_signal(signal.SIGINT)
            assert response.read().endswith(b"data: [DONE]\n\n")
        status, log = server.wait()
        assert status == 0 and "Traceback" not in log and has_ended(worker)
    with pytest.raises(AssertionError, match="gguf: cannot load"):
        Server("-m", folder / "broken.gguf", "--sleep-idle-seconds", 9)


def test_alone_it_offers_the_machines_models_and_other_names_get_the_default(folder, tmp_path):
    Path("presets.ini").write_text(
        f"[*]\nmodel = {folder}/a.gguf\napi-key = k\nn = 3\n[mine]\nmodel = {folder}/b/other.gguf\nn = 5\n"
    )
    variables = {"LOOKUP_PRESETS": "presets.ini", "LLAMA_CACHE": str(folder / "b")}
    variables |= dict.fromkeys(("OLLAMA_MODELS", "HF_HUB_CACHE"), str(tmp_path))
    with Server(*QUICK, key="k", env=os.environ | variables) as server:
        names = [it.id for it in server.client.models.list()]
        assert names[0] == "a" and {"other.gguf", "mine"} < {*names}
        for name, used, count in ("gpt-4", "a", 3), ("mine", "mine", 5):
            answer = server.client.completions.create(model=name, prompt="a", max_tokens=None)
            assert (answer.model, answer.usage.completion_tokens) == (used, count)
        assert httpx.get(f"{server.url}/v1/models").status_code == 401


def test_bad_lines_are_refused_before_anything_loads(lookup, folder):
    a = folder / "a.gguf"
    shutil.copy(a, "a.gguf")
    os.mkdir("empty")
    for flags, words, status in (
        (("-m", a, "-m", "a.gguf"), ["both be named a"], 2),
        (("-m", a, "-m", "none.gguf"), ["none.gguf", "cannot read"], 1),
        (("-m", a, "-m", folder / "broken.gguf", "-a", "x"), ["--alias", "several"], 2),
        (("-m", a, "true"), ["true", "no flag"], 2),
        (("--models-dir", "none"), ["none", "cannot list"], 1),
        (("--models-dir", "empty"), ["empty", "no model"], 1),
        (("--models-preset", "none.ini"), ["none.ini"], 1),
    ):
        lookup("serve", "--port", 0, *flags).assert_refused(*words, status=status)
