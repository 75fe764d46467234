"""No fault leaves a request hanging, a dead engine looking healthy, or the history unsaved."""

import shutil
from pathlib import Path

import pytest

from cache_formats.cache import Cache
from tests.rig.basics import ROOT
from tests.rig.servers import CHAT, Server, until, user
from tests.rig.tiny_models import write_model

SHORT = {"messages": user("abc"), "max_tokens": 4, "temperature": 0}
ENDLESS = {"messages": user("abc"), "ignore_eos": True}
FAULTY = [ROOT / "tests/rig/faulty_lookup.py"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "tiny.gguf", "llama", context=1 << 20)


@pytest.fixture(scope="module")
def lasting(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    flags = ("-t", 1, "-lcd", "d.lkc", "--save-every", 0.05)
    with Server(tiny, *flags, program=FAULTY, cwd=folder) as server:
        yield server, folder


def text(server):
    return server.http.post(CHAT, json=SHORT).json()["choices"][0]["message"]["content"]


def answer_lengths(path=Path("d.lkc")):
    return Cache(path).learned.history.lengths[:, 1].tolist() if path.exists() else []


@pytest.mark.parametrize(
    "stage",
    [
        *("parsing", "tokenizing", "scheduling", "admitting", "leasing", "drafting", "the step"),
        *("llama.cpp", "sampling", "learning", "finishing", "responding"),
    ],
)
def test_a_fault_is_a_logged_500_and_the_server_goes_on(lasting, tiny, stage):
    server, folder = lasting
    expected, num_lines = text(server), len(server.lines)
    cancelled = server.metric("lookup_answers_total", reason="cancelled")
    (folder / "faults").write_text(stage)
    try:
        whole = server.http.post(CHAT, json=SHORT)
        streamed = server.http.post(CHAT, json=SHORT | {"stream": True})
    finally:
        (folder / "faults").unlink()
    assert whole.status_code == 500
    for response in (whole, streamed):
        assert "server_error" in response.text
        assert "secret" not in response.text and str(tiny.parent) not in response.text
    until(lambda: "".join(server.lines[num_lines:]).count("A request failed") == 2)
    assert (server.http.get("/health").status_code, text(server)) == (200, expected)
    server.wait_for("lookup_requests_running", 0)
    if stage != "responding":
        assert server.metric("lookup_answers_total", reason="cancelled") == cancelled


def test_a_failed_save_is_tried_again(lasting):
    """Tokens are counted, since a save that began during the answer stores it in two parts."""
    server, folder = lasting
    (folder / "faults").write_text("saving")
    wanted = sum(answer_lengths(folder / "d.lkc")) + 37
    server.http.post(CHAT, json=ENDLESS | {"max_tokens": 37})
    until(lambda: "Saving failed: RuntimeError" in "".join(server.lines))
    assert sum(answer_lengths(folder / "d.lkc")) < wanted
    (folder / "faults").unlink()
    until(lambda: sum(answer_lengths(folder / "d.lkc")) >= wanted)
    assert "secret" not in "".join(server.lines)


def test_an_engine_that_cannot_recover_fails_its_requests_saves_and_exits(tiny):
    with Server(tiny, "-t", 1, "-lcd", "d.lkc", program=FAULTY) as server:
        text(server)
        Path("faults").write_text("scheduling\nrecovering")
        assert server.http.post(CHAT, json=SHORT).status_code == 500
        status, log = server.wait()
    assert (status, "The engine has stopped" in log, answer_lengths()[0]) == (1, True, 4)


def test_a_step_that_hangs_fails_health_and_sigterm_still_saves(tiny):
    Path("faults").write_text("impatient")
    with Server(tiny, "-t", 1, "-lcd", "d.lkc", program=FAULTY) as server:
        text(server)
        Path("faults").write_text("hang the step")
        with server.http.stream("POST", CHAT, json=SHORT | {"stream": True}) as response:
            until(lambda: server.http.get("/health").status_code == 503)
            server.process.terminate()
            assert "shutting down" in response.read().decode()
        assert (server.wait()[0], answer_lengths()[0]) == (1, 4)


def test_sigterm_does_not_wait_for_a_request_that_is_being_prepared(tiny):
    with Server(tiny, "-t", 1, "-lcd", "d.lkc", program=FAULTY) as server:
        text(server)
        Path("faults").write_text("hang tokenizing")
        with server.unread(SHORT):
            until(Path("hanging").exists)
            assert (server.stop()[0], answer_lengths()) == (0, [4])


def test_sigterm_ends_a_server_whose_save_hangs(tiny):
    Path("faults").write_text("hasty")
    with Server(tiny, "-t", 1, "-lcd", "d.lkc", program=FAULTY) as server:
        text(server)
        Path("faults").write_text("hang saving")
        status, log = server.stop()
    assert (status, "stays as it was last saved" in log) == (1, True)


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_model_that_is_overwritten_in_use_gives_a_clear_error(tiny, is_busy):
    shutil.copy(tiny, "model.gguf")
    with Server("model.gguf", "-t", 1, "-lcd", "d.lkc") as server:
        text(server)
        if is_busy:
            with server.http.stream("POST", CHAT, json=ENDLESS | {"stream": True}) as response:
                next(lines := response.iter_lines())
                Path("model.gguf").write_bytes(b"GGUF")
                said = "".join(lines)
        else:
            Path("model.gguf").write_bytes(Path("model.gguf").read_bytes()[::-1])
            said = server.http.post(CHAT, json=SHORT).text
        status, log = server.wait()
    assert "was overwritten" in said and "model.gguf: the model's file was overwritten" in log
    assert (status, answer_lengths()[0]) == (1, 4)


def test_a_model_that_is_replaced_by_renaming_gives_the_same_answers(tiny):
    shutil.copy(tiny, "model.gguf")
    with Server("model.gguf", "-t", 1) as server:
        expected = text(server)
        write_model("other.gguf", "gemma2").replace("model.gguf")
        assert text(server) == expected
