"""The scripts that make the shipped weights, on a few samples."""

import numpy as np

from lookup_cli.spec.auto.layout import WIDTH
from lookup_cli.spec.auto.network import TRAINED_ROWS
from tests.rig.basics import ROOT


def test_live_samples_can_be_trained_on(model, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "training")
    from fit import blank_weights, fit, mean_loss
    from samples import live_samples
    from transcripts import transcribe

    samples = live_samples(
        transcribe(model, ["Repeat this three times: one two three four five six"], 24),
        model.tokenizer,
    )
    assert (samples["truth"] >= 0).any()
    weights = fit(samples, np.arange(len(samples)), epochs=3000)
    assert weights.shape == (TRAINED_ROWS, WIDTH)
    assert mean_loss(weights, samples) < 0.5 * mean_loss(blank_weights(), samples)
