from types import SimpleNamespace

import numpy as np
import pytest

from cache_formats.support.files import user_cache_folder
from lookup_cli.base.drafts import Limits
from lookup_cli.cli.report.terminal import show_log
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.kv.sequence import Share
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.spec.costs.curve import PER_TOKEN, CostCurve
from lookup_cli.spec.costs.pricing import Pricing
from lookup_cli.spec.settings import DraftFiles, Speculation
from tests.rig.basics import steady, steady_model
from tests.rig.tiny_models import write_model


def true_seconds(size, length):
    """An entry fee, a dip at 8, and attention that grows with the context."""
    return 0.01 * (1 if size == 1 else 1.8 + 0.2 * size - 0.7 * (size == 8)) + 6e-6 * size * length


def test_noisy_steps_reveal_the_curve_and_its_growth():
    rng, curve = np.random.default_rng(0), CostCurve.guess(0.01, true_seconds(8, 0))
    for step in range(1500):
        size, length = (1 if step % 2 else rng.choice([2, 4, 7, 8, 16, 32])), 2 * step
        slowdown = (1.3 if step // 100 % 2 else 1) * (20 if rng.random() < 0.01 else 1)
        curve.observe(size, length, true_seconds(size, length) * slowdown * rng.lognormal(0, 0.05))
    for length in (100, 3000):
        for size in (2, 7, 8, 32):
            cheapest = min(true_seconds(more, length) for more in range(size, 64))
            expected = cheapest / true_seconds(1, length)
            assert curve.relative(length)[size - 1] == pytest.approx(expected, rel=0.12)


@pytest.mark.parametrize(("plain", "others"), [(1, 1), (2, 1), (1, 2), (1, 0.5), (2, 2)])
def test_one_answer_overrules_a_wrong_curve(plain, others):
    truth, errors, num_plain = CostCurve.guess(0.04, 0.085), [], 0
    for rng in map(np.random.default_rng, range(20)):
        curve = CostCurve(
            truth.logs + np.log([plain, *[others] * 63, 1, 1, 1, 1]), uncertainty=0.08
        )
        for _ in range(40):
            size = 1 if curve.wants_plain_step else rng.choice([4, 8, 16])
            num_plain += size == 1
            curve.observe(size, 200, truth.seconds(200)[size - 1] * rng.lognormal(0, 0.04))
        errors.append(curve.relative(200)[[3, 7, 15]].sum() / truth.relative(200)[[3, 7, 15]].sum())
    assert errors == pytest.approx([1] * 20, abs=0.15)
    assert 20 <= num_plain <= (25 if plain == others == 1 else 80)


@pytest.mark.parametrize("guessed_depth", [2000, 9000, 30_000])
def test_a_long_prefill_prices_the_first_draft(guessed_depth):
    truth, rng = CostCurve.guess(0.06, 0.12, 9000), np.random.default_rng(0)
    curve = CostCurve(CostCurve.guess(0.06, 0.12, guessed_depth).logs, uncertainty=0.08)
    for length in range(0, 16_384, 128):
        seconds = 128 * (0.01 + (length + 64) * np.exp(truth.logs[PER_TOKEN]))
        curve.observe_prefill(128, length, seconds * rng.lognormal(0, 0.07))
    added = [np.diff(c.seconds(16_384, 8)).mean() for c in (curve, truth)]
    assert added[0] == pytest.approx(added[1], rel=0.25)
    assert added[0] > 2 * np.diff(curve.seconds(100, 8)).mean()


def test_the_engine_shows_the_curve_each_prefill_chunk(monkeypatch):
    seen, model = (
        [],
        steady_model(write_model("a.gguf", "llama"), Engine(threads=1, ubatch_size=100)),
    )
    monkeypatch.setattr(model.costs.curve, "observe_prefill", lambda *chunk: seen.append(chunk[:2]))
    request = Request(prompt=np.full(301, 100, np.int32), max_tokens=1)
    Session(model, Speculation(), DraftFiles()).generate(request).finish()
    assert seen == [(100, 0), (100, 100), (100, 200)]


def answer_after_a_wrong_plain_step(factor, max_tokens):
    model = steady_model(write_model("a.gguf", "llama"), Engine(threads=1))
    model.measured_curve().logs[0] += np.log(factor)
    prompt, sampling = np.arange(100, 106, dtype=np.int32), Sampling(seed=1, ignore_eos=True)
    request = Request(prompt=prompt, max_tokens=max_tokens, sampling=sampling)
    return Session(model, Speculation(), DraftFiles()).generate(request).finish()


def test_an_answer_is_priced_by_the_curve_that_its_steps_corrected():
    answer = answer_after_a_wrong_plain_step(2, 120)
    real = sum((1 + n / 7) * count for n, count in answer.figures.steps_by_sent.items())
    assert answer.figures.num_drafted > 20
    assert answer.cost == pytest.approx(real, rel=0.15)


def test_no_estimate_passes_the_tokens_a_step():
    answer = answer_after_a_wrong_plain_step(4, 60)
    assert answer.cost >= answer.figures.num_steps


def test_a_curve_from_a_stalled_machine_is_monotonic():
    stalled = CostCurve(CostCurve.guess(0.01, 0.02).logs + np.log([4, *[1] * 67]), uncertainty=0.08)
    for load in ((1, 0), (4, 0), (2, 16)):
        assert np.all(np.diff(stalled.seconds(512, 100, *load)) >= 0)


@pytest.fixture
def own_cache_folder(monkeypatch, tmp_path):
    (tmp_path / "machine-code").symlink_to(user_cache_folder() / "machine-code")
    monkeypatch.setenv("LOOKUP_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("is_crowded", [False, True])
def test_a_curve_is_kept_unless_the_machine_was_busy(own_cache_folder, monkeypatch, is_crowded):
    monkeypatch.setattr("lookup_cli.llama.backend.Backend.is_crowded", is_crowded)
    path = write_model("a.gguf", "llama")
    curve = LoadedModel(path, Engine(threads=1)).measured_curve()
    again = LoadedModel(path, Engine(threads=1)).costs.curve
    assert np.array_equal(again.logs, curve.logs) != is_crowded


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-n", 1], "left no room"),
        (["-n", 2, "--spec-type", "prompt-lookup"], "prompt-lookup found no guess"),
        (["-n", 4, "--draft-min", 5], "5 tokens of --draft-min"),
        (["-n", 2], "likely enough to pay"),
        (["-n", 2, "--spec-type", "none"], ""),
    ],
)
def test_the_summary_says_why_nothing_was_drafted(lookup, flags, cause):
    said = lookup(
        "-m",
        write_model("a.gguf", "llama"),
        "-p",
        "xyz",
        "--seed",
        1,
        *flags,
        modelled=steady((0.01, 0.9)),
    ).err
    assert (cause in said, "nothing drafted" in said) == (True, bool(cause))


def test_a_curve_is_measured_once_for_each_setting(own_cache_folder, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("lookup_cli.llama.backend.Backend.is_crowded", False)
    show_log()
    said = ""
    path = write_model("tiny.gguf", "llama")
    for threads, num_measured in ((1, 1), (1, 1), (2, 2)):
        LoadedModel(path, Engine(threads=threads)).measured_curve()
        said += capsys.readouterr().err
        assert said.count("Measuring") == len(list(tmp_path.glob("costs/*"))) == num_measured
    for file in tmp_path.glob("costs/*"):
        file.write_text("[1, 2")
    assert LoadedModel(path, Engine(threads=1)).measured_curve().relative(0)[0] == 1
    assert "Measuring" in capsys.readouterr().err


def test_sizes_that_are_priced_too_high_are_tried_again():
    """Half of all guesses are right. At the stored prices, none would ever be sent."""
    truth = CostCurve.guess(0.04, 0.06)
    curve, gains = (
        CostCurve(CostCurve.guess(0.04, 0.6).logs, uncertainty=0.08),
        2 - 0.5 ** np.arange(8),
    )
    accounting, sizes = Pricing(SimpleNamespace(curve=curve), Speculation()), []
    kv = SimpleNamespace(
        pending=[0], length=200, keeps_branches=True, limits=lambda *_: Limits(62, 62, 1)
    )
    for _ in range(150):
        limits = accounting.limits(kv, Share(64, 64, 1), 999)
        sizes.append(1 + int((gains / limits.cost[:8])[: limits.max_nodes + 1].argmax()))
        curve.observe(sizes[-1], 200, truth.seconds(200)[sizes[-1] - 1])
    assert max(sizes[:10]) == 1 and np.median(sizes[-20:]) >= 3
