"""The attention kernel beside numpy, and beside itself in other cells, batches and sets."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_rig import EVERY_SET, Rig, allow_simulated_registers, needs_kernels
from weights import TYPES, dequantized, quantized

from lookup_cli.kernels import hook
from lookup_cli.kernels.ggml import I64_TYPE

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
    "odd size": Layer(size=72, heads=3, kv_heads=1),
}


@pytest.fixture(autouse=True)
def simulated_registers(monkeypatch):
    allow_simulated_registers(monkeypatch)


class Text:
    def __init__(self, layer, length, seed):
        def normal(*shape):
            return random.normal(size=shape).astype(np.float32)

        random, self.layer = np.random.default_rng(seed), layer
        self.queries = layer.spread * normal(length, layer.heads, layer.size)
        self.keys, self.values = normal(2, length, layer.kv_heads * layer.size)
        self.sinks = 2 * normal(layer.heads)
        distance = np.subtract.outer(range(length), range(length))
        is_seen = (distance >= 0) & (distance < layer.window)
        self.mask = np.where(is_seen, -distance * bool(layer.alibi), -np.inf)

    def by_numpy(self):
        layer = self.layer
        keys, values = (
            dequantized(quantized(rows, layer.cache), layer.cache)
            .reshape(len(rows), layer.kv_heads, -1)
            .repeat(layer.heads // layer.kv_heads, axis=1)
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
        return np.einsum("htc,chd->thd", weights, values)

    def by_kernel(self, tokens, cells, isa=EVERY_SET[0], threads=1, rewrites=0):
        """Keep each token in its cell. Before that, junk is written over all cells."""
        layer, rig, num_cells = self.layer, Rig(isa, at_start=threads % 2), int(max(cells)) + 1
        tensor, views = rig.graph.tensor, []
        order = np.array([*[*range(num_cells)] * rewrites, *cells], np.int64)
        for rows in (self.keys, self.values):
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
        rig.claim_cache(*views)
        queries = self.queries[tokens].transpose(1, 0, 2)
        mask = np.full((len(tokens), num_cells), -np.inf, np.float16)
        mask[:, cells] = self.mask[tokens]
        sources = tensor(0, queries.shape, queries), *views, tensor(1, mask.shape, mask)
        result = rig.op("flash_attn_ext", *sources, layer.scale, layer.alibi, layer.cap)
        if layer.has_sinks:
            result.src[4] = tensor(0, self.sinks.shape, self.sinks).address
        assert hook.runs(result)
        return rig.graph.run(result, threads)[0]


@pytest.mark.parametrize("name", LAYERS)
@settings(max_examples=8)
@given(st.integers(1, 150), st.integers(0, 99))
def test_attention_is_right_and_the_same_everywhere(name, length, seed):
    text, random = Text(LAYERS[name], length, seed), np.random.default_rng(seed)
    in_order = np.arange(length)
    whole = text.by_kernel(in_order, in_order)
    assert np.abs(whole - text.by_numpy()).max() < 1e-5 * text.layer.spread
    for isa in EVERY_SET:
        tokens = random.permutation(length)[: random.choice([1, 3, 9, 40])]
        cells = random.permutation(length + seed)[:length]
        part = text.by_kernel(tokens, cells, isa, threads=1 + seed % 4, rewrites=seed % 3 * 2)
        assert np.array_equal(part, whole[tokens]), isa.name
