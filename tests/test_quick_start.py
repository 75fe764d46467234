"""No answer waits for the drafter, and small jobs need no compiler."""

import json
import os
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from conftest import FixedCurve
from servers import Server, until

from cache_formats.support.files import user_cache_folder
from lookup_cli.engine import session as sessions
from lookup_cli.engine.drafters import DrafterPool, compiled_mark
from lookup_cli.engine.events import Token
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.jobs import precompile
from lookup_cli.llama.settings import Sampling
from lookup_cli.spec.costs.curve import UnmeasuredCurve
from lookup_cli.spec.draft_files import DraftFiles
from lookup_cli.spec.settings import PLAIN, Speculation

COUNTING = Request(
    prompt=b"1 2 3 4 5 6 7 8 9 " * 6, max_tokens=120, sampling=Sampling(temperature=0)
)
# It prints whether numba was imported.
TELLING = "import sys; from lookup_cli.cli.main import run; run(sys.argv[1:]); print('numba' in sys.modules)"


@pytest.fixture
def gate(monkeypatch):
    """The drafter is made in the background, and only once the gate is open."""
    opened, make = threading.Event(), sessions.make_drafter
    monkeypatch.setattr(sessions, "DrafterPool", DrafterPool)
    monkeypatch.setattr("lookup_cli.engine.drafters._start_compiling", lambda: None)
    monkeypatch.setattr(
        sessions,
        "make_drafter",
        lambda choice, *rest: (choice == PLAIN or opened.wait()) and make(choice, *rest),
    )
    yield opened
    opened.set()


def test_a_drafter_joins_in_mid_answer_and_changes_nothing(model, gate):
    session = Session(model, Speculation(), DraftFiles(), waits=False)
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


def test_a_drafter_that_cannot_be_made_costs_only_its_drafts(model, gate, monkeypatch, caplog):
    monkeypatch.setattr(sessions, "make_drafter", lambda *_: 1 / 0)
    session = Session(model, Speculation(), DraftFiles(), waits=False)
    assert len(session.generate(replace(COUNTING, max_tokens=9)).finish().tokens) == 9
    until(lambda: "division by zero" in caplog.text)


@pytest.mark.parametrize("each", [0.01, 0.12, 0.45])
def test_an_unmeasured_curve_learns_from_an_answers_own_steps(each):
    real, curve = FixedCurve.guess(0.003, 0.003 * (1 + 7 * each)), UnmeasuredCurve.guess(0.05, 0.1)
    for step in range(60):
        size = 1 if curve.wants_plain_step else 2 + step % 7
        curve.observe(size, 100, real.seconds(100)[size - 1])
    assert curve.seconds(100, 8) * curve.slowdown == pytest.approx(real.seconds(100, 8), rel=0.15)
    assert curve.num_drafted_steps > 40


def test_a_first_run_answers_while_another_process_compiles(model_path, spawn):
    Path("kept/kernels").mkdir(parents=True)
    for file in (user_cache_folder() / "kernels").glob("*.o"):  # The model's own kernels.
        Path("kept/kernels", file.name).symlink_to(file)
    environment = {**os.environ, "LOOKUP_CACHE_DIR": os.path.abspath("kept")}
    process = spawn("-m", model_path, "-p", "a b a b a b a b", "-n", 12, "--json", env=environment)
    until(lambda: psutil.Process(process.pid).children())
    (compiler,) = psutil.Process(process.pid).children()
    try:
        compiler.suspend()
        out, err = process.communicate()
    finally:
        compiler.kill()
    assert process.returncode == 0 and b"in the background" in err
    assert (len(json.loads(out)["tokens"]), json.loads(out)["n_drafted"]) == (12, 0)


def test_after_compiling_ahead_a_run_compiles_no_drafter(model_path):
    precompile.drafter()
    flags = ("-m", model_path, "-md", model_path, "-lcd", "a.lkc")
    with Server(*flags) as server:
        body = {"prompt": "a b c " * 9, "max_tokens": 20, "temperature": 0}
        assert server.http.post("/v1/completions", json=body).json()["timings"]["draft_n"]
    assert compiled_mark().exists() and "It drafts with" in "".join(server.lines)


def test_small_caches_are_merged_and_inspected_without_the_compiler(lookup):
    def uncompiled(*args):
        done = subprocess.run(
            [sys.executable, "-c", TELLING, *args], capture_output=True, text=True
        )
        assert done.stdout.endswith("False\n") and "Compiling" not in done.stderr, done
        return done.stdout.removesuffix("False\n")

    random = np.random.default_rng(0)
    np.save("a.npy", np.append(random.zipf(1.4, 3000) * 2003 % 50_000, [7] * 5000))
    np.save("b.npy", np.insert(random.integers(999, size=400), slice(0, None, 2), 5))
    assert lookup("create", "-f", "a.npy", "-lcs", "a.lkc").status == 0
    assert lookup("create", "-f", "b.npy", "-lcs", "b.bin").status == 0
    Path("b.bin").write_bytes(2 * Path("b.bin").read_bytes())
    for name in ("sum.lkc", "sum.bin"):
        uncompiled("merge", "a.lkc", "b.bin", name)
        assert lookup("merge", "a.lkc", "b.bin", f"compiled-{name}").status == 0
        assert Path(name).read_bytes() == Path(f"compiled-{name}").read_bytes()
        flags = (
            "inspect",
            name,
            "--check",
            "--json",
            *(("--after", "7 7") if "lkc" in name else ()),
        )
        assert json.loads(uncompiled(*flags)) == lookup(*flags).json
