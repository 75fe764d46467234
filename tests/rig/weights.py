"""Weights in any of ggml's types, read back by ggml's own code."""

import ctypes
from ctypes import c_int64, c_void_p

import numpy as np

from lookup_cli.llama.native_context import ggml


def _weight_types():
    found = {}
    for number in range(44):
        kind = ggml.get_type_traits(number).contents
        if (kind.to_float or number == 0) and ggml.get_type_traits_cpu(number).contents.dot:
            found[ggml.type_name(number)] = number
    return found


TYPES = _weight_types()


def block_of(name):
    return ggml.get_type_traits(TYPES[name]).contents.block


def quantized(values, name):
    """Bytes, in rows."""
    values, kind = np.ascontiguousarray(values, np.float32), ggml.get_type_traits(TYPES[name])[0]
    if name.startswith(("IQ1", "IQ2", "IQ3")):
        return _random_blocks(values, name, kind)
    width, importance = values.shape[-1], np.ones(values.shape[-1], np.float32)
    rows = np.empty((*values.shape[:-1], width // kind.block * kind.block_size), np.uint8)
    ggml.function("ggml_quantize_chunk", c_int64, *[c_int64] * 7)(
        TYPES[name],
        values.ctypes.data,
        rows.ctypes.data,
        0,
        values.size // width,
        width,
        importance.ctypes.data if name.startswith("IQ") else 0,
    )
    return rows


def random_rows(sizes, name, deviation, random):
    """Bytes for a tensor too large to quantize quickly. Its pieces come from a pool."""
    piece = max(block_of(name), 32)
    pool = quantized(random.normal(0, deviation, (1024, piece)), name)
    return pool[random.integers(1024, size=np.prod(sizes) // piece)].reshape(*sizes[:-1], -1)


def _random_blocks(values, name, kind):
    """Other weights of about the same size, since ggml takes seconds to set up these quantizers."""
    random = np.random.default_rng(values.reshape(-1)[:4].view(np.uint32))
    blocks = random.integers(256, size=(2000, kind.block_size), dtype=np.uint8)
    with np.errstate(invalid="ignore"):  # A random factor may be infinite.
        ratios = dequantized(blocks, name).std(axis=1) / values.std()
    fitting = blocks[(ratios > 0.5) & (ratios < 2)]
    return random.choice(fitting, values.size // kind.block).reshape(*values.shape[:-1], -1)


def dequantized(rows, name):
    if name == "F32":
        return rows.view(np.float32).astype(np.float64)
    kind = ggml.get_type_traits(TYPES[name]).contents
    values = np.empty((*rows.shape[:-1], rows.shape[-1] // kind.block_size * kind.block), "f4")
    widen = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)(kind.to_float)
    widen(rows.ctypes.data, values.ctypes.data, values.size)
    return values.astype(np.float64)
