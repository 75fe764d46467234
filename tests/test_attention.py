"""The attention kernel beside numpy, and beside itself in other cells, batches and sets."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_rig import EVERY_SET, FULL_SIZE, THREADS, Rig, allow_simulated_registers, needs_kernels
from weights import TYPES, dequantized, quantized

from lookup_cli.kernels.attention.cache_rows import SMALLEST_HEADS
from lookup_cli.kernels.ggml import hook
from lookup_cli.kernels.ggml.library import I64_TYPE

pytestmark = needs_kernels


@dataclass(frozen=True)
class Layer:
    size: int = 64
    heads: int = 6
    kv_heads: int = 2
    cache: str = "F16"
    window: int = 10**6
    cap: float = 0.0
    alibi: float = 0.0
    has_sinks: bool = False
    spread: float = 1.0  # Of the queries.
    is_private: bool = True
    latent: int = 0  # The values are so many of the keys' first numbers.

    @property
    def scale(self):
        return self.size**-0.5


LAYERS = {
    "plain": Layer(kv_heads=6),
    "one shared head": Layer(size=128, heads=40, kv_heads=1),
    "window and sinks": Layer(window=9, has_sinks=True),
    "capped": Layer(size=256, heads=2, kv_heads=1, cap=1.5),
    "alibi": Layer(alibi=8.0),
    "huge scores": Layer(spread=300.0, has_sinks=True),
    "q8_0": Layer(size=128, cache="Q8_0"),
    "q4_0": Layer(cache="Q4_0"),
    "small q8_0": Layer(size=32, cache="Q8_0", spread=3.0),
    "odd size": Layer(size=72, heads=3, kv_heads=1),
    "written by ggml": Layer(size=72, heads=3, kv_heads=1, is_private=False),
    "q8_0 of 96": Layer(size=96, heads=3, kv_heads=3, cache="Q8_0"),
    "q8_0 of 64": Layer(cache="Q8_0"),
    "latent": Layer(size=96, heads=5, kv_heads=1, latent=64),
    "latent q8_0": Layer(size=160, heads=5, kv_heads=1, latent=128, cache="Q8_0"),
    "heavy cells": Layer(spread=3.0),
}


@pytest.fixture(autouse=True)
def simulated_registers(monkeypatch):
    allow_simulated_registers(monkeypatch)


class Text:
    def __init__(self, layer, length, seed, num_queries=None):
        """Only the last `num_queries` tokens have queries."""

        def normal(*shape):
            return random.standard_normal(shape, np.float32)

        random, self.layer = np.random.default_rng(seed), layer
        self.queries = layer.spread * normal(num_queries or length, layer.heads, layer.size)
        self.keys, self.values = normal(2, length, layer.kv_heads * layer.size)
        self.values = self.keys if layer.latent else self.values
        self.sinks = 2 * normal(layer.heads)
        distance = np.subtract.outer(range(length - len(self.queries), length), range(length))
        is_seen = (distance >= 0) & (distance < layer.window)
        self.mask = np.where(is_seen, -distance * bool(layer.alibi), -np.inf)

    @property
    def _is_rounded(self):
        """Whether ggml writes the cache, whose rounding is then no error of ours."""
        smallest = SMALLEST_HEADS.get(TYPES[self.layer.cache], np.inf)
        return not (self.layer.is_private and self.layer.size >= smallest)

    def by_numpy(self):
        layer = self.layer
        keys, values = (
            (dequantized(quantized(rows, layer.cache), layer.cache) if self._is_rounded else rows)
            .reshape(len(rows), layer.kv_heads, -1)
            .repeat(layer.heads // layer.kv_heads, axis=1)
            .astype(np.float64)
            for rows in (self.keys, self.values)
        )
        scores = np.einsum("thd,chd->htc", self.queries, keys) * layer.scale
        scores = layer.cap * np.tanh(scores / layer.cap) if layer.cap else scores
        steps = np.array([1, 2, 3, 4, 0.5, 1.5])  # ALiBi's for six heads.
        slopes = 2 ** (-layer.alibi * steps / 4)[:, None, None] if layer.alibi else 1
        scores = scores + slopes * self.mask
        sinks = self.sinks[:, None, None] if layer.has_sinks else -np.inf
        top = np.maximum(scores.max(-1, keepdims=True), sinks)
        weights = np.exp(scores - top)
        weights /= weights.sum(-1, keepdims=True) + np.exp(sinks - top)
        return np.einsum("htc,chd->thd", weights, values[..., : layer.latent or None])

    def by_kernel(self, tokens, cells, isa=EVERY_SET[0], threads=1, rewrites=0, is_ours=True):
        """Keep each token in its cell. Before that, junk is written over all cells."""
        layer, rig, num_cells = self.layer, Rig(isa, at_start=threads % 2), int(max(cells)) + 1
        tensor, views = rig.graph.tensor, []
        order = np.array([*[*range(num_cells)] * rewrites, *cells], np.int64)
        for rows in (self.keys,) if layer.latent else (self.keys, self.values):
            junk = np.full((num_cells * max(1, rewrites), rows.shape[1]), 99, np.float32)
            empty = junk[:num_cells]
            cache = tensor(TYPES[layer.cache], empty.shape, quantized(empty, layer.cache))
            for start, stop, part in ((0, -len(cells), junk), (-len(cells), None, rows)):
                if len(places := order[start:stop]):
                    sources = tensor(0, part.shape, part), tensor(I64_TYPE, places.shape, places)
                    cache = rig.op("set_rows", cache, *sources)
            strides = cache.nb[1], cache.nb[1] // layer.kv_heads
            views.append(
                rig.op("view_3d", cache, layer.size, num_cells, layer.kv_heads, *strides, 0)
            )
        if layer.latent:
            views.append(rig.op("view_3d", views[0], layer.latent, num_cells, 1, *strides, 0))
        if is_ours:
            rig.claim_cache(*views, is_private=layer.is_private)
        queries = self.queries[tokens].transpose(1, 0, 2)
        mask = np.full((len(tokens), num_cells), -np.inf, np.float16)
        mask[:, cells] = self.mask[tokens]
        sources = tensor(0, queries.shape, queries), *views, tensor(1, mask.shape, mask)
        result = rig.op("flash_attn_ext", *sources, layer.scale, layer.alibi, layer.cap)
        if layer.has_sinks:
            result.src[4] = tensor(0, self.sinks.shape, self.sinks).address
        assert hook.runs(result) == is_ours
        return rig.graph.run(result, threads)[0]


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
