"""No answer waits for the drafter, and no process outlives its command."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from cache_formats.support.files import user_cache_folder
from lookup_cli.engine import session as sessions
from lookup_cli.engine.events import Token
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.jobs import precompile
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.spec.costs.curve import CostCurve
from lookup_cli.spec.settings import DraftFiles, Speculation
from tests.rig.servers import Server, until

COUNTING = Request(
    prompt=b"1 2 3 4 5 6 7 8 9 " * 6, max_tokens=120, sampling=Sampling(temperature=0)
)


@pytest.fixture(scope="module")
def model(model_path):
    return LoadedModel(model_path, Engine(ctx_size=1024))


def test_a_drafter_joins_in_mid_answer_and_changes_nothing(model, gate):
    session = Session(model, Speculation(), DraftFiles(), background=True)
    plain = session.generate(COUNTING).finish()
    assert not plain.figures.num_drafted and "before the drafter was ready" in plain.why_no_draft
    generation, take = session.generate(COUNTING), session._drafters.take
    asked = iter(range(10**6))
    gate.set()
    until(session._drafters.preparation.poll)
    session._drafters.take = lambda prompt: take(prompt) if next(asked) > 40 else None
    sources = [event.source for event in generation if isinstance(event, Token)]
    assert generation.answer.tokens == plain.tokens
    assert len(set(sources[:40])) == 1 and generation.answer.figures.num_accepted > 50


def test_a_drafter_that_cannot_be_made_costs_only_its_drafts(model, monkeypatch, caplog):
    monkeypatch.setattr(sessions, "make_drafter", lambda *_: 1 / 0)
    session = Session(model, Speculation(), DraftFiles(), background=True)
    assert len(session.generate(replace(COUNTING, max_tokens=9)).finish().tokens) == 9
    until(lambda: "division by zero" in caplog.text)


@pytest.mark.parametrize("each", [0.01, 0.12, 0.45])
def test_an_unmeasured_curve_learns_from_an_answers_own_steps(each):
    real, curve = CostCurve.guess(0.003, 0.003 * (1 + 7 * each)), CostCurve.guess(0.05, 0.1)
    for step in range(60):
        size = 1 if curve.wants_plain_step else 2 + step % 7
        curve.observe(size, 100, real.seconds(100)[size - 1])
    assert curve.seconds(100, 8) * curve.slowdown == pytest.approx(real.seconds(100, 8), rel=0.15)


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_first_run_answers_while_a_child_compiles_and_takes_that_along(
    model_path, spawn, is_killed
):
    Path("kept").mkdir()
    Path("kept/machine-code").symlink_to(user_cache_folder() / "machine-code")
    environment = {**os.environ, "LOOKUP_CACHE_DIR": os.path.abspath("kept")}
    process = spawn("-m", model_path, "-p", "a b a b", "-i", "-n", 12, "--json", env=environment)
    until(lambda: psutil.Process(process.pid).children())
    (compiler,) = psutil.Process(process.pid).children()
    if is_killed:
        process.kill()
        process.communicate()
        until(lambda: not compiler.is_running() or compiler.status() == psutil.STATUS_ZOMBIE)
        return
    compiler.suspend()
    out, err = process.communicate(b"And again\n")
    assert process.returncode == 0 and b"in the background" in err and not compiler.is_running()
    assert [turn["n_drafted"] for turn in json.loads(out)["turns"] if turn["tokens"]] == [0, 0]


def test_after_compiling_ahead_a_run_compiles_no_drafter(model_path):
    precompile.drafter()
    flags = ("-m", model_path, "-md", model_path, "-lcd", "a.lkc")
    with Server(*flags) as server:
        body = {"prompt": "a b c " * 9, "max_tokens": 20, "temperature": 0}
        assert server.http.post("/v1/completions", json=body).json()["timings"]["draft_n"]
    assert "It drafts with" in (log := "".join(server.lines)) and "the drafter" not in log


def test_a_cache_folder_that_takes_nothing_is_named(tmp_path):
    (tmp_path / "file").touch()
    variables = os.environ | {"LOOKUP_CACHE_DIR": str(tmp_path / "file/cache")}
    program = "from lookup_cli.engine.drafters import _compile_in_a_child as run; run()"
    said = subprocess.run(
        [sys.executable, "-c", program], env=variables, capture_output=True, text=True
    ).stderr
    assert "file/cache: cannot keep the compiled drafter" in said and "first time" not in said
