import numpy as np
import pytest
from tiny_models import write_model

from lookup_cli.decoding.cost_curve import CostCurve
from lookup_cli.engine import loaded_model, measuring
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.llama.settings import Engine
from lookup_cli.report.terminal import show_log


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
            expected = true_seconds(size, length) / true_seconds(1, length)
            assert curve.relative(length)[size - 1] == pytest.approx(expected, rel=0.12)


def test_a_curve_is_measured_once_for_each_setting(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("LOOKUP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(loaded_model, "load_curve", measuring.load_curve)
    monkeypatch.setattr(loaded_model, "save_curve", measuring.save_curve)
    show_log()
    said = ""
    path = write_model("tiny.gguf", "llama")
    for threads, num_measured in ((1, 1), (1, 1), (2, 2)):
        LoadedModel(path, Engine(threads=threads)).cost_curve()
        said += capsys.readouterr().err
        assert said.count("Measuring") == len(list(tmp_path.glob("costs/*"))) == num_measured
    for file in tmp_path.glob("costs/*"):
        file.write_text("[1, 2")
    assert LoadedModel(path, Engine(threads=1)).cost_curve().relative(0)[0] == 1
    assert "Measuring" in capsys.readouterr().err
