"""Closed streams, forks, progress, and wrong arguments to the Python API."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from cache_formats.support.errors import UsageError
from lookup_cli.api import Cache, Model
from lookup_cli.cli.report import progress
from lookup_cli.llama.settings import Engine, Sampling
from tests.rig.tiny_models import write_model

GREEDY = Sampling(temperature=0)
FORKING = """
import os, signal, sys
from lookup_cli.api import Engine, Model, Sampling, UsageError
load = lambda: Model(sys.argv[1], engine=Engine(threads=2)).session()
session = load()
answer = lambda: session.generate("abc", max_tokens=5, sampling=Sampling(temperature=0)).result()["tokens"]
first = answer()
if not os.fork():
    signal.alarm(60)
    try:
        answer()
    except UsageError:
        session = load()
        os._exit(7 if all(answer() == first for _ in range(30)) else 1)
    os._exit(2)
is_same = all(answer() == first for _ in range(30))
print(os.waitstatus_to_exitcode(os.wait()[1]), is_same)
"""


@pytest.fixture
def tiny():
    return Model(write_model("a.gguf", "llama"))


@pytest.mark.parametrize("closed", [">&-", "<&-", "2>&-", ">&- <&- 2>&-"])
def test_a_closed_stream_is_no_failure(closed):
    np.save("a.npy", np.arange(9))
    line = f"{sys.executable} -m lookup_cli create -f a.npy -lcs a.lkc -ngl 1 {closed}"
    done = subprocess.run(line, shell=True, capture_output=True, text=True, check=False)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False)
    assert "no effect" not in done.stdout
    assert Cache("a.lkc").summary().total_count == 7


def test_a_chat_on_a_closed_input_says_that_there_is_no_prompt():
    line = f"{sys.executable} -m lookup_cli -m {write_model('a.gguf', 'llama')} <&-"
    done = subprocess.run(line, shell=True, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.splitlines()[-1][:26]) == (2, "lookup: there is no prompt")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems ignore the limit")
def test_too_little_address_space_names_what_needed_it(model_path):
    line = f"ulimit -v 600000; {sys.executable} -m lookup_cli -m {model_path} -p a -n 1"
    done = subprocess.run(line, shell=True, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert f"out of memory for {model_path}" in done.stderr and "ulimit -v" in done.stderr


def test_a_forked_child_is_told_to_load_its_own_model():
    command = [sys.executable, "-c", FORKING, write_model("a.gguf", "llama")]
    assert subprocess.check_output(command, text=True) == "7 True\n"


def test_no_estimate_until_there_is_a_rate(monkeypatch, capsys):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with progress.showing_progress() as lines:
        lines.begin("Counting", 4_000_000)
        for clock.now, amount in ((2, 16), (8, 1_000_000), (14, 1_500_000)):
            lines.advance(amount)
    first, second, third = capsys.readouterr().err.splitlines()
    assert "left" not in first + second
    assert third.endswith("250.0 kB/s, 6 s left")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("prompt", {"prompt": np.ones((2, 3), int)}),
        ("prompt", {"prompt": [[1], [2, 3]]}),
        ("prompt", {"prompt": [1.5, 2.0]}),
        ("prompt", {"prompt": ["one", "two"]}),
        ("prompt", {"prompt": None}),
        ("prompt", {"prompt": [{"content": "no role"}]}),
        ("prompt", {"prompt": [{"role": "user", "content": 5}]}),
        ("max_tokens", {"max_tokens": 2.5}),
        ("max_tokens", {"max_tokens": "3"}),
        ("stop", {"stop": [1]}),
        ("sampling", {"sampling": {"temperature": 0}}),
        ("grammar", {"grammar": 5}),
    ],
    ids=repr,
)
def test_a_wrong_argument_is_named_and_harms_nothing(tiny, name, arguments):
    session, usual = (
        tiny.session(dynamic="d.lkc"),
        {"prompt": "abc", "max_tokens": 4, "sampling": GREEDY},
    )
    expected = session.generate(**usual).result()["tokens"]
    with pytest.raises(UsageError, match=name):
        session.generate(**usual | arguments).result()
    assert session.generate(**usual).result()["tokens"] == expected
    session.save()
    assert Cache("d.lkc").followers(tiny.tokenize("ab")[1:])[3 + ord("c")] >= 1


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [(Sampling, "top_k", 1.5), (Sampling, "temperature", "0"), (Engine, "threads", "2")],
)
def test_a_wrong_setting_is_named(kind, name, value):
    with pytest.raises(UsageError, match=name):
        kind(**{name: value})


def test_the_obvious_meaning_is_taken(tiny):
    def result(prompt, session=None, max_tokens=30.0):
        session = session or tiny.session()
        return session.generate(prompt, max_tokens=max_tokens, sampling=GREEDY).result()

    def chat(first, second):
        return result(
            [{"role": "user", "content": first}, {"role": "assistant", "content": second}]
        )

    plain, parts = chat("abc", ""), chat([{"type": "text", "text": "abc"}], None)
    assert (parts["n_prompt"], parts["tokens"]) == (plain["n_prompt"], plain["tokens"])
    Path("one.txt").write_text("abc" + result("abc")["text"])
    assert "reference" in result("abc", tiny.session(references="one.txt"))["sources"]
