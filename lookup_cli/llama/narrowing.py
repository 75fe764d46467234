"""Fewer bits for a draft model's weights, whose passes wait for memory.

Q5_0 takes a third off a pass of SmolLM2-135M in Q8_0, and its guesses are as good. With Q4_0 they
are worse by more than it saves.
"""

import mmap
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, addressof, c_char, c_int64, c_void_p

import numpy as np

from lookup_base.errors import needing_memory
from lookup_cli.kernels.formats import FORMATS
from lookup_cli.kernels.ggml import Tensor
from lookup_cli.llama.native_context import ggml

_WIDE = [FORMATS[name].type_id for name in ("Q8_0", "F16", "BF16")]
_NARROW = FORMATS["Q5_0"].type_id
_CONVERSION = CFUNCTYPE(None, c_void_p, c_void_p, c_int64)
_PIECE = 1 << 17  # Weights that are converted at a time.


def narrow(all_weights: Iterable[Tensor], num_threads: int) -> list[mmap.mmap]:
    """Point each wide matrix at a narrower copy. Return the copies, which must outlive them."""
    matrices = [w for w in all_weights if w.type in _WIDE and w.ne[2] == 1 and not w.ne[0] % 32]
    with needing_memory("the draft model's weights"), ThreadPoolExecutor(num_threads) as pool:
        return list(pool.map(_narrow, matrices))


def _narrow(weights: Tensor) -> mmap.mmap:
    old, new = (ggml.get_type_traits(kind).contents for kind in (weights.type, _NARROW))
    widen = _CONVERSION(old.to_float)
    round_ = _CONVERSION(ggml.get_type_traits_cpu(_NARROW).contents.from_float)
    count, floats = weights.ne[0] * weights.ne[1], np.empty(_PIECE, np.float32)
    copy = mmap.mmap(-1, size := count // new.block * new.block_size, mmap.MAP_PRIVATE)
    start = addressof(c_char.from_buffer(copy))
    for at in range(0, count, _PIECE):
        piece = min(_PIECE, count - at)
        widen(weights.data + at // old.block * old.block_size, floats.ctypes.data, piece)
        round_(floats.ctypes.data, start + at // new.block * new.block_size, piece)
    weights.type, weights.data = _NARROW, start
    weights.nb[:] = new.block_size, size // weights.ne[1], size, size
    return copy
