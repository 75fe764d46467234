"""What the server refuses, whom it lets in, and how it starts and ends."""

import json
import os
import random
import resource
import signal
import socket
from pathlib import Path

import httpx
import openai
import pytest

from cache_formats.cache import Cache
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.llama.settings import Engine
from lookup_cli.protocol.errors import ApiError
from lookup_cli.server.listening import MAX_BODY_BYTES
from lookup_cli.server.service import Service
from lookup_cli.spec.settings import PLAIN, DraftFiles
from tests.rig.basics import steady_model
from tests.rig.bodies import TOOLS, with_odd_value
from tests.rig.servers import CHAT, PATIENCE, Server, until, user
from tests.rig.tiny_models import write_model

SHORT = {"messages": user("abc"), "max_tokens": 4}
ENDLESS = {"messages": user("abc"), "ignore_eos": True}
IMAGE = {"type": "image_url", "image_url": {"url": "file:///etc/hostname"}}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "tiny.gguf", "llama", context=1 << 20)


@pytest.fixture(scope="module")
def server(tiny):
    flags = ("-t", 1, "-np", 2, "--max-queue", 1, "--cors-origins", "https://Mine.test/")
    with Server("-m", tiny, *flags, "--max-model-len=200000", "--jinja") as up:
        yield up


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("messages", []),
        ("messages", "abc"),
        ("messages", [{"role": "wizard", "content": "a"}]),
        ("messages", [{"role": "user"}]),
        ("messages", user([IMAGE])),
        ("n", 17),
        ("n", True),
        ("temperature", "hot"),
        ("temprature", 0),
        ("top_p", 2),
        ("max_tokens", -5),
        ("stop", ["a"] * 65),
        ("logit_bias", {"99999": 1}),
        ("top_logprobs", 2),
        ("response_format", {"type": "yaml"}),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"type": "nope"}}}),
        ("json_schema", {"description": "a" * (1 << 20)}),
        ("grammar", "root ::= ("),
        ("tools", [{"type": "custom", "custom": {"name": "a"}}]),
        ("tool_choice", "required"),
        ("prediction", {"type": "content", "content": [IMAGE]}),
        ("modalities", ["text", "audio"]),
        ("functions", [{"name": "f"}]),
        ("top_a", 0.2),
        ("tfs_z", 0.5),
        ("mirostat", 3),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_field_that_cannot_be_honoured_is_named(server, name, value):
    with pytest.raises(openai.BadRequestError) as caught:
        server.client.chat.completions.create(model="any", **SHORT, extra_body={name: value})
    assert name in caught.value.body["message"]
    assert caught.value.type == "invalid_request_error"


def test_neutral_values_are_taken(server):
    neutral = {
        "mirostat": 0,
        "typical_p": 1.0,
        "tools": [],
        "stop": None,
        "audio": None,
        "seed": -9,
    }
    assert server.http.post(CHAT, json=SHORT | neutral).json()["usage"]["completion_tokens"] == 4


def test_bad_bodies_and_routes(server):
    def refusal(response):
        return response.status_code, response.json()["error"]["message"]

    for content, status, word in (
        (b"{", 400, "not valid JSON"),
        (b"[1]", 400, "object"),
        (b"\xff{}", 400, "UTF-8"),
        (b"[" * 100_000, 400, "100 levels"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "limit"),
        (iter([b" " * MAX_BODY_BYTES, b"{}"]), 413, "limit"),
    ):
        found = refusal(server.http.post(CHAT, content=content))
        assert found[0] == status and word in found[1]
    assert refusal(server.http.get(CHAT))[0] == 405
    assert refusal(server.http.get("/v1/images"))[0] == 404
    for name, value in (("suffix", "b"), ("best_of", 3)):
        response = server.http.post("/v1/completions", json={"prompt": "a", name: value})
        assert response.json()["error"]["param"] == name
    error = server.http.post("/v1/completions", json={"prompt": [5] * 200_500}).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "200500" in error["message"] and "200192" in error["message"]


def test_no_odd_value_is_a_server_error(server):
    call = {"id": "1", "type": "function", "function": {"name": "rain", "arguments": "{}"}}
    earlier = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "\ud800"}]
    body = {
        "messages": [*user([{"type": "text", "text": "a"}]), *earlier],
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "rain"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "string"}}},
        "prediction": {"type": "content", "content": [{"type": "text", "text": "a"}]},
        "chat_template_kwargs": {"a": 1},
        "stream_options": {"include_usage": True},
        "stop": ["zz"],
    }
    rng = random.Random(0)
    names = rng.choices(list(body), k=200)
    odd = (json.dumps(body | {n: with_odd_value(body[n], rng), "max_tokens": 2}) for n in names)
    assert {server.http.post(CHAT, content=text).status_code for text in odd} == {200, 400}


def test_a_full_queue_and_clients_that_leave(server):
    with server.unread(ENDLESS), server.unread(ENDLESS | {"stream": True}), server.unread(ENDLESS):
        server.wait_for("lookup_requests_running", 2)
        server.wait_for("lookup_requests_waiting", 1)
        response = server.http.post(CHAT, json=SHORT)
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    server.wait_for("lookup_answers_total", 3, reason="cancelled")
    server.wait_for("lookup_requests_running", 0)
    assert server.http.post(CHAT, json=SHORT).status_code == 200


def test_a_request_that_is_being_made_ready_holds_one_place(tiny):
    model = steady_model(tiny, Engine(threads=1, ctx_size=256, parallel=1))
    options = {"name": "tiny", "max_queue": 1, "on_answer": print}
    service = Service(Session(model, PLAIN, DraftFiles()), Request(), **options)
    with service.places_for(1):
        service.start([Request(prompt=b"abc", max_tokens=4)], print, streams=False)
        with (
            service.places_for(1),
            pytest.raises(ApiError, match="with 2 answers"),
            service.places_for(1),
        ):
            pass


def test_a_client_that_stops_reading_holds_up_nobody(server):
    wordy = {"stream": True, "logprobs": True, "top_logprobs": 20, "max_tokens": 3000, "n": 2}
    with server.unread(ENDLESS | wordy):
        server.wait_for("lookup_requests_running", 2)
        assert server.http.post(CHAT, json=SHORT).status_code == 200


def test_a_web_page_cannot_use_it_unasked(server):
    def status(**headers):
        return server.http.post(CHAT, json=SHORT, headers=headers).status_code

    for host in ("other.test", "localhost.other.test:80", "127.0.0.1@other.test"):
        assert status(Host=host) == 403
    for origin in ("https://other.test", "null", "http://localhost:3"):
        assert status(Origin=origin) == 403
    assert status(Host="LocalHost:1") == status(Host="[::1]") == status(Origin=server.url) == 200
    for origin, allowed in (("https://mine.test",) * 2, ("https://other.test", None)):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        headers = server.http.options(CHAT, headers=asking).headers
        assert headers.get("Access-Control-Allow-Origin") == allowed
    assert status(Origin="https://mine.test") == 200


def test_a_refused_origin_gives_the_flag_to_paste(server):
    asking = {"Origin": "https://notes.test:8443", "Access-Control-Request-Method": "POST"}
    for method in ("OPTIONS", "POST"):
        error = server.http.request(method, CHAT, headers=asking).json()["error"]
        assert error["message"].endswith("--cors-origins https://notes.test:8443")
    until(lambda: "".join(server.lines).count("--cors-origins https://notes.test:8443") == 1)


def test_limits_count_the_bytes_that_were_sent(server):
    def status(size):
        body = SHORT | {"json_schema": {"type": "null", "description": "ж" * (size // 2)}}
        return server.http.post(CHAT, content=json.dumps(body, ensure_ascii=False)).status_code

    assert (status(1_000_000), status(1_100_000)) == (200, 400)


def test_silent_connections_lock_nobody_out(tiny):
    def few_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    program = "import lookup_cli.server.listening as it; it.HEADER_SECONDS = 1; import lookup_cli.__main__"
    flags = (tiny, "-t", 1, "-c", 256, "--spec-type", "none")
    with Server(*flags, program=("-c", program), preexec_fn=few_descriptors) as server:
        silent = [
            socket.create_connection(("127.0.0.1", server.port), PATIENCE) for _ in range(200)
        ]
        silent[-1].sendall(b"POST /v1/chat/comp")
        assert server.http.post(CHAT, json=SHORT).status_code == 200
        assert [connection.recv(1) for connection in silent] == [b""] * 200
        log = server.stop()[1]
    assert (log.count("ulimit -n"), "Traceback" in log) == (1, False)


def test_a_key_and_a_log_without_the_requests_text(tiny):
    env = {**os.environ, "LLAMA_API_KEY": "one,two", "TMPDIR": os.getcwd()}
    with Server(tiny, "-v", key="two", env=env) as server:
        for path in (CHAT, "/v1/models", "/metrics", "/other"):
            for headers in ({}, {"Authorization": "Bearer on"}, {"Authorization": b"Bearer \xff"}):
                assert httpx.get(server.url + path, headers=headers).status_code == 401
        health = httpx.get(f"{server.url}/health")
        assert health.status_code == 200 and "access-control" not in str(health.headers)
        schema = {"type": "string", "format": "tulip"}
        for more in ({"json_schema": schema}, {"grammar": "root ::= tulip ("}, {"tulip": 1}):
            server.http.post(CHAT, json={"messages": user("tulip"), "max_tokens": 3, **more})
        assert server.client.models.list().data[0].id == "tiny"
        status, log = server.stop()
    assert (status, "3 tokens" in log, "tulip" in log, os.listdir()) == (0, True, False, [])


def test_mistakes_come_before_the_model_loads(lookup):
    def serve(*flags):
        return lookup("serve", "-m", "gone.gguf", "--port", 0, *flags)

    with socket.create_server(("127.0.0.1", 0)) as taken:
        serve("--port", port := taken.getsockname()[1]).assert_refused(f"--port {port}", "in use")
    serve("--api-key", "").assert_refused("--api-key", status=2)
    serve("--cors-origins", "mine.test").assert_refused("--cors-origins", status=2)
    serve("other.gguf").assert_refused("other.gguf", status=2)
    assert "Give --api-key" in serve("--host", "0.0.0.0").err
    assert "Give --api-key" not in serve("--host", "0.0.0.0", "--api-key", "a").err + serve().err


def test_two_servers_learn_into_one_file(tiny):
    def num_runs():
        return len(Cache(Path("d.lkc")).learned.history.lengths) if Path("d.lkc").exists() else 0

    flags = (tiny, "-t", 1, "-lcd", "d.lkc", "--save-every")
    with Server(*flags, 0.05) as often, Server(*flags, 3600) as at_the_end:
        at_the_end.http.post(CHAT, json=SHORT)
        often.http.post(CHAT, json=SHORT)
        until(num_runs)
        often.process.send_signal(signal.SIGHUP)
        assert often.process.wait() == 0
        before = num_runs()
        with at_the_end.http.stream("POST", CHAT, json=ENDLESS | {"stream": True}) as response:
            at_the_end.process.terminate()
            assert "shutting down" in response.read().decode()[-200:]
        assert at_the_end.process.wait() == 0
    short, *endless = Cache(Path("d.lkc")).learned.history.lengths[before:, 1]
    assert short == 4 < sum(endless)  # An answer that a save overtakes is stored in two parts.
