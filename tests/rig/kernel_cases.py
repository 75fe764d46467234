"""Operands for the kernels, and running a kernel on them."""

from dataclasses import dataclass

import numpy as np

from lookup_cli.kernels.attention.cache_rows import SMALLEST_HEADS
from lookup_cli.kernels.claims import is_tuned
from lookup_cli.kernels.ggml import hook
from lookup_cli.kernels.ggml.library import I64_TYPE
from tests.rig.kernel_rig import (
    EVERY_SET,
    Rig,
)
from tests.rig.weights import TYPES, dequantized, quantized

I32_TYPE = 26


def multiply(
    name, rows, inputs, experts=None, *, isa=EVERY_SET[0], threads=1, at_start=False, packs=True
):
    rig = Rig(isa, at_start=at_start)
    weights = rig.graph.tensor(TYPES[name], (*rows.shape[:-1], inputs.shape[-1]), rows)
    if not is_tuned(weights.type, weights.ne[0]):
        rig.claim_general(weights)
    elif packs:
        rig.pack([weights], [], threads)
    else:
        rig.claim_in_place(weights)
    sources = [weights, rig.graph.tensor(0, inputs.shape, inputs)]
    if experts is not None:
        sources.append(rig.graph.tensor(I32_TYPE, experts.shape, experts))
    product = rig.op("mul_mat" if experts is None else "mul_mat_id", *sources)
    assert hook.runs(product)
    result = rig.graph.run(product, threads)
    return result[0, 0] if experts is None and inputs.ndim == 2 else result


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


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
    is_uploaded: bool = False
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
    "stamped": Layer(size=72, heads=3, kv_heads=1, is_uploaded=True, spread=2.5),
    "q8_0 of 96": Layer(size=96, heads=3, kv_heads=3, cache="Q8_0"),
    "q8_0 of 64": Layer(cache="Q8_0"),
    "latent": Layer(size=96, heads=5, kv_heads=1, latent=64),
    "latent q8_0": Layer(size=160, heads=5, kv_heads=1, latent=128, cache="Q8_0"),
    "heavy cells": Layer(spread=3.0),
}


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
        return self.layer.is_uploaded or not (self.layer.is_private and self.layer.size >= smallest)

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
            rig.claim_cache(*views, is_private=layer.is_private, is_uploaded=layer.is_uploaded)
        queries = self.queries[tokens].transpose(1, 0, 2)
        mask = np.full((len(tokens), num_cells), -np.inf, np.float16)
        mask[:, cells] = self.mask[tokens]
        sources = tensor(0, queries.shape, queries), *views, tensor(1, mask.shape, mask)
        result = rig.op("flash_attn_ext", *sources, layer.scale, layer.alibi, layer.cap)
        if layer.has_sinks:
            result.src[4] = tensor(0, self.sinks.shape, self.sinks).address
        assert hook.runs(result) == is_ours
        return rig.graph.run(result, threads)[0]
