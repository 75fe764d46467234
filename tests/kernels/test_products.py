"""Matrix kernels beside numpy, and beside themselves in other batches and instruction sets."""

import itertools

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lookup_cli.kernels.ggml import hook
from lookup_cli.kernels.matmul.activations import half_group_limit
from lookup_cli.kernels.matmul.formats import FORMATS
from lookup_cli.kernels.matmul.weight_blocks import Codes
from tests.rig.kernel_cases import multiply, normal
from tests.rig.kernel_rig import (
    EVERY_SET,
    FULL_SIZE,
    THREADS,
    Rig,
    allow_simulated_registers,
    needs_kernels,
)
from tests.rig.weights import TYPES, block_of, dequantized, quantized

pytestmark = needs_kernels
CODES = [name for name, format_ in FORMATS.items() if isinstance(format_, Codes)]


@pytest.fixture(autouse=True)
def simulated_registers(monkeypatch):
    allow_simulated_registers(monkeypatch)


def assert_close(name, result, rows, inputs):
    """Tuned types are held to their own rounding of the activations; others to its bound."""
    weights, format_ = dequantized(rows, name), FORMATS.get(name)
    # A weight may be a small difference of large terms.
    allowed = 2e-5 * np.abs(inputs).sum(-1, keepdims=True) * np.abs(weights).max(-1) + 1e-30
    if isinstance(format_, Codes):
        blocks = inputs.reshape(-1, inputs.shape[-1] // format_.block, format_.block)
        top = np.abs(blocks).max(-1, keepdims=True)
        if limit := half_group_limit(format_):
            sizes = np.abs(blocks).reshape(
                *blocks.shape[:2], format_.num_groups, format_.group // 4, 2, 2
            )
            top = np.maximum(top, sizes.sum((3, 5)).max((2, 3))[..., None] * (127 / limit))
        inputs = (np.rint(blocks * (127 / np.maximum(top, 1e-30))) * (top / 127)).reshape(
            inputs.shape
        )
    elif format_ is None or inputs.shape[-1] % format_.block:
        allowed += np.abs(inputs).max(-1, keepdims=True) / 127 * np.abs(weights).sum(-1)
    assert np.all(np.abs(result - inputs @ weights.T) <= allowed)


@pytest.mark.parametrize("name", TYPES)
@settings(max_examples=8)
@given(st.integers(1, 70), st.integers(1, 3), st.integers(0, 19), st.integers(0, 99))
@example(height=17, blocks=2, tokens=0, seed=1)
def test_ragged_products_are_right_and_the_same_everywhere(name, height, blocks, tokens, seed):
    width = blocks * max(block_of(name), 32)
    rows, inputs = quantized(normal(seed, height, width), name), normal(seed + 100, tokens, width)
    alone = np.reshape([multiply(name, rows, token[None]) for token in inputs], (tokens, height))
    assert_close(name, alone, rows, inputs)
    for isa, packs in itertools.product(EVERY_SET, (True, False)):
        how = {"isa": isa, "threads": THREADS[seed % 5], "at_start": seed % 2, "packs": packs}
        assert np.array_equal(multiply(name, rows, inputs, **how), alone), how


@pytest.mark.parametrize("name", CODES)
def test_extreme_codes_and_activations_overflow_nothing(name):
    width, random = 2 * block_of(name), np.random.default_rng(0)
    rows = quantized(normal(0, 40, width), name)
    fillings = random.integers(256, size=rows.shape, dtype=np.uint8)
    fillings[:8] = np.array([0x00, 0xFF, 0x80, 0x7F, 0x77, 0x88, 0x0F, 0xF0])[:, None]
    # All but the factors, which could become infinite.
    with np.errstate(invalid="ignore"):
        for place in range(rows.shape[1]):
            tried = rows.copy()
            tried[:, place] = fillings[:, place]
            rows = tried if np.abs(dequantized(tried, name)).max() < 1e5 else rows
    ones, signs = np.ones(width), random.choice([-1, 1], width)
    spike = np.where(np.arange(width) == 5, 1e6, 1e-3)
    inputs = np.array([ones, -ones, signs, 0 * ones, 1e25 * signs, 1e-38 * ones, spike], "f4")
    results = [multiply(name, rows, inputs, isa=isa) for isa in EVERY_SET]
    assert_close(name, results[0], rows, inputs)
    assert all(np.array_equal(results[0], result) for result in results)


@pytest.mark.parametrize("name", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("width", [1, 4, 33, 100])
def test_odd_widths_take_the_general_path(name, width):
    rows, inputs = quantized(normal(0, 21, width), name), normal(1, 11, width)
    together = multiply(name, rows, inputs, threads=2)
    assert_close(name, together, rows, inputs)
    assert np.array_equal(together[4:5], multiply(name, rows, inputs[4:5]))


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=4)
@given(st.integers(1, 40), st.integers(1, 24), st.booleans(), st.integers(0, 99))
def test_an_expert_gives_what_it_would_as_a_dense_layer(name, height, tokens, shares_input, seed):
    random, width = np.random.default_rng(seed), max(block_of(name), 64)
    rows = quantized(normal(seed, 5, height, width), name)
    inputs = normal(seed + 100, tokens, 1 if shares_input else 2, width)
    chosen = np.array([random.permutation(5)[:2] for _ in range(tokens)], np.int32)
    dense = np.array([multiply(name, expert, inputs.reshape(-1, width)) for expert in rows])
    dense = np.broadcast_to(dense.reshape(5, tokens, -1, height), (5, tokens, 2, height))
    expected = dense[chosen, np.arange(tokens)[:, None], [0, 1]]
    for isa in EVERY_SET:
        how = {"isa": isa, "threads": THREADS[seed % 5], "packs": seed % 2 == 0}
        assert np.array_equal(multiply(name, rows, inputs, chosen, **how)[0], expected), how
        assert multiply(name, rows, inputs[:0], chosen[:0], **how).size == 0


@pytest.mark.parametrize("name", ["Q8_0", "IQ3_S"])
def test_a_stack_of_matrices_is_shared_between_heads(name):
    rows, inputs = quantized(normal(0, 2, 19, 256), name), normal(1, 6, 3, 256)
    result = multiply(name, rows, inputs, threads=2)[0]
    for head in range(6):
        assert np.array_equal(result[head], multiply(name, rows[head // 3], inputs[head]))


@pytest.mark.parametrize("name", ["Q4_K", "Q8_0", "IQ2_XS"])
@pytest.mark.sweep
def test_a_long_prompt_passes_over_many_chunks_of_the_largest_tiles(name):
    rows, inputs = quantized(normal(0, 700, 1024), name), normal(1, 150, 1024)
    ways = itertools.product(FULL_SIZE[: 1 if name == "IQ2_XS" else None], (True, False))
    results = [multiply(name, rows, inputs, isa=isa, threads=3, packs=p) for isa, p in ways]
    assert_close(name, results[0], rows, inputs)
    assert all(np.array_equal(results[0], result) for result in results)


def test_every_weight_type_is_tuned():
    assert set(TYPES) == set(FORMATS)


@pytest.mark.parametrize("name", FORMATS)
def test_no_weight_is_rounded(name):
    """An input with a single 127 is exact in bytes, and picks out one weight of each row."""
    width = max(block_of(name), 32)
    rows = quantized(normal(0, 400, width), name)
    found, weights = multiply(name, rows, 127 * np.eye(width, dtype="f4")), dequantized(rows, name)
    assert np.abs(found.T / 127 - weights).max() < 1e-6 * np.abs(weights).max()


@pytest.mark.parametrize("name", ["IQ2_XXS", "IQ2_XS", "IQ3_XXS"])
def test_the_largest_codes_meet_the_largest_activations(name):
    """Each input has the signs of the row whose weights are largest in some group."""
    rows = quantized(normal(0, 2000, 256), name)
    weights = dequantized(rows, name).reshape(2000, 8, 32)
    fullness = (np.abs(weights).mean(-1) / np.abs(weights).max(-1)).max(-1)
    rows = rows[np.argsort(fullness)[-16:]]
    inputs = np.sign(dequantized(rows, name)).astype("f4")
    results = [multiply(name, rows, inputs, isa=isa) for isa in EVERY_SET]
    assert_close(name, results[0], rows, inputs)
    assert all(np.array_equal(results[0], result) for result in results)


@pytest.mark.parametrize("name", ["F16", "Q4_K", "IQ3_S"])
def test_a_view_of_some_rows_and_columns_runs_in_place(name):
    rows, inputs = quantized(normal(0, 30, 768), name), normal(1, 11, 256)
    rig, third = Rig(EVERY_SET[0]), rows.shape[1] // 3
    rig.claim_in_place(weights := rig.graph.tensor(TYPES[name], (30, 768), rows))
    view = rig.op("view_2d", weights, 256, 13, 2 * weights.nb[1], weights.nb[1] + third)
    product = rig.op("mul_mat", view, rig.graph.tensor(0, inputs.shape, inputs))
    assert hook.runs(product)
    expected = multiply(name, rows[1:27:2, third : 2 * third].copy(), inputs)
    assert np.array_equal(rig.graph.run(product, 2)[0, 0], expected)


def test_products_that_are_not_ours_are_left_to_ggml():
    """Those with inputs in F16, and those of rows with no weights."""
    rig, rows, inputs = Rig(EVERY_SET[0]), normal(0, 9, 64).astype("f2"), normal(1, 3, 64)
    rig.claim_in_place(weights := rig.graph.tensor(TYPES["F16"], rows.shape, rows))
    halves = rig.graph.tensor(TYPES["F16"], inputs.shape, inputs.astype("f2"))
    found = rig.graph.run(rig.op("mul_mat", weights, halves))[0, 0]
    assert np.allclose(found, inputs @ rows.T, atol=0.05)
    nothing = rig.op("view_2d", weights, 0, 9, weights.nb[1], 0)
    product = rig.op("mul_mat", nothing, rig.graph.tensor(0, (3, 0), inputs[:, :0]))
    assert not rig.graph.run(product, 2).any()
