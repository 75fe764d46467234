"""The attention kernel beside numpy, and beside itself in other cells, batches and sets."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.rig.kernel_cases import LAYERS, Layer, Text
from tests.rig.kernel_rig import (
    EVERY_SET,
    FULL_SIZE,
    THREADS,
    allow_simulated_registers,
    needs_kernels,
)

pytestmark = needs_kernels


@pytest.fixture(autouse=True)
def simulated_registers(monkeypatch):
    allow_simulated_registers(monkeypatch)


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("name", LAYERS)
@settings(max_examples=8)
@given(st.integers(1, 150), st.integers(0, 99))
def test_attention_is_right_and_the_same_everywhere(name, length, seed):
    text, random = Text(LAYERS[name], length, seed), np.random.default_rng(seed)
    in_order = np.arange(length)
    whole = text.by_kernel(in_order, in_order)
    layer = text.layer
    tolerance = (0.02 if layer.cache == "Q8_0" else 5e-4) * max(1, layer.spread / 2)
    assert error(whole, text.by_numpy()) < tolerance
    for isa in FULL_SIZE if name == "plain" else EVERY_SET:
        tokens = random.permutation(length)[: random.choice([1, 3, 9, 40])]
        cells = random.permutation(length + seed)[:length]
        threads = THREADS[seed % len(THREADS)]
        part = text.by_kernel(tokens, cells, isa, threads, rewrites=seed % 3 * 2)
        assert np.array_equal(part, whole[tokens]), isa.name
        assert text.by_kernel(tokens[:0], cells, isa, threads).size == 0


@pytest.mark.parametrize("name", ["plain", "window and sinks", "q8_0", "heavy cells", "q4_0"])
@pytest.mark.parametrize("num_queries", [1, 8, 150])
def test_threads_that_divide_the_cells_give_the_same_bits(name, num_queries):
    length, random = 9000 if num_queries < 100 else 2500, np.random.default_rng(0)
    text, tokens = Text(LAYERS[name], length, 0, num_queries), np.arange(num_queries)
    alone = text.by_kernel(tokens, np.arange(length))
    assert error(alone, text.by_numpy()) < (0.03 if name == "q8_0" else 7e-4)
    for isa, threads in zip(itertools.cycle(EVERY_SET), (*THREADS[1:], 3)):
        cells = random.permutation(length + 700)[:length]
        assert np.array_equal(text.by_kernel(tokens, cells, isa, threads), alone), isa.name


@pytest.mark.parametrize("scale", [0, 3e-8, 1e-6, 1e-3, 1e4])
def test_stamps_overflow_no_number_of_any_size(scale):
    text, tokens = Text(LAYERS["stamped"], 70, 0), np.arange(70)
    text.keys, text.values, text.queries = (
        scale * text.keys,
        scale * text.values,
        text.queries / max(1, scale),
    )
    exact = text.by_numpy()
    assert np.allclose(text.by_kernel(tokens, tokens), exact, rtol=0, atol=0.01 * scale + 1e-7)


def with_outliers(text):
    """A few channels of every key are large, and nearly the same in all cells."""
    text.keys[:, [3, 70]] += np.float32([150, -60])
    text.keys[:, 40] *= 20


def with_a_strong_first_token(text):
    """The other cells each weigh under 2**-15 of the first, and have a third of the mass."""
    text.queries[:] = text.queries[0, 0]
    direction = text.queries[0, 0] / np.square(text.queries[0, 0]).sum()
    text.keys *= 0.2
    text.keys[0] = direction * np.log(2 * len(text.keys)) / text.layer.scale
    text.values += 1


def with_near_equal_weights(text):
    text.keys *= 0.01


@pytest.mark.parametrize(
    ("length", "change"),
    [
        (300, lambda text: None),
        (16_384, lambda text: None),
        (16_384, with_outliers),
        (40_000, with_a_strong_first_token),
        (100_000, with_near_equal_weights),
    ],
    ids=["short", "long", "outliers", "a strong first token", "near-equal weights"],
)
def test_the_error_is_no_larger_than_llama_cpps(length, change):
    ours, theirs = errors_after(change, length)
    assert ours < min(theirs, 3e-3)


def test_outliers_that_the_queries_ignore_cost_some_precision():
    """They set the step of a whole key, where F16 rounds each number by its own size."""

    def ignoring(text):
        with_outliers(text)
        text.queries[..., [3, 40, 70]] *= 0.2

    ours, theirs = errors_after(ignoring, 16_384)
    assert ours < 2.5 * theirs


def with_key_biases(text):
    """As in Qwen2.5, whose first layers' keys are mostly their bias."""
    text.keys += np.random.default_rng(1).normal(0, 8, text.keys.shape[1]).astype(np.float32)


def with_large_channels(text):
    text.keys[:, 3] += 60
    text.keys[:, 40] *= 8
    text.values[:, 7] *= 20


def with_one_cell_ahead(text):
    """Only the rounding of the values counts."""
    text.queries *= 30


@pytest.mark.parametrize("size", [64, 96, 128, 256])
@pytest.mark.parametrize(
    "change",
    [
        lambda text: None,
        with_key_biases,
        with_large_channels,
        with_near_equal_weights,
        with_one_cell_ahead,
    ],
    ids=["plain", "key biases", "large channels", "near-equal weights", "one cell ahead"],
)
def test_a_q8_0_caches_error_is_no_larger_than_llama_cpps_without_its_rotation(size, change):
    ours, theirs = errors_after(change, 1000, Layer(size, 16, 4, "Q8_0"), num_queries=16)
    assert ours < theirs


def errors_after(change, length, layer=Layer(size=128, heads=2, kv_heads=1), num_queries=4):
    """Return our error and llama.cpp's, against arithmetic in doubles on the unrounded floats."""
    text = Text(layer, length, 0, num_queries)
    change(text)
    exact, places = text.by_numpy(), (np.arange(num_queries), np.arange(length))
    found = [error(text.by_kernel(*places, is_ours=flag), exact) for flag in (True, False)]
    print("{:.1e} against {:.1e}".format(*found))
    return found
