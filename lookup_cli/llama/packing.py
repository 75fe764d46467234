"""Which weights get a packed copy. The others are packed each time that they run, to the same bits.

A packed copy replaces the file's pages, so it takes no more memory. The exceptions are IQ1, IQ2 and
IQ3, which packing widens, and weights that llama.cpp reads too, as for a GPU's long prompts.

Q5_0 takes a third off a pass of SmolLM2-135M in Q8_0, and its guesses are as good. With Q4_0 they
are worse by more than it saves.
"""

import logging
import mmap
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, addressof, c_char, c_int64, c_void_p
from typing import NamedTuple

import numpy as np

from cache_formats.support.errors import InputError, needing_memory
from lookup_cli.kernels.claims import Claims, is_widened
from lookup_cli.kernels.ggml.library import Tensor
from lookup_cli.kernels.graphs import is_quicker_packed
from lookup_cli.kernels.matmul.formats import FORMATS
from lookup_cli.kernels.survey import Use
from lookup_cli.llama.lifetimes import in_model_thread
from lookup_cli.llama.native_context import ggml
from lookup_cli.llama.settings import Engine

# Widening leaves half of the spare memory to a KV cache that grows, a draft model and the user.
_SHARE_TO_WIDEN = 0.5
_TRIAL_BYTES = 256 << 20  # Enough that the trial reads from memory, and not from a cache.


class Packing(NamedTuple):
    name: str  # wide, partly wide, compact or none
    uses: list[Use]


def is_spent(use: Use) -> bool:
    """Whether packing may give the old pages back. A mapped file's return if they are needed."""
    return not use.is_uploaded and (_is_mapped(use.weights) or not use.elsewhere)


def mapped_size(uses: Sequence[Use]) -> int:
    return sum(ggml.nbytes(use.weights) for use in uses if _is_mapped(use.weights))


def choose_packing(uses: Sequence[Use], claims: Claims, engine: Engine, free: int) -> Packing:
    """`free` is the memory that the KV cache and the buffers leave. It counts the file's pages."""

    def growth(use: Use) -> int:
        return claims.packed_size(use.weights) - (ggml.nbytes(use.weights) if is_spent(use) else 0)

    wide = [use for use in uses if is_widened(use.weights)]
    compact = [use for use in uses if not is_widened(use.weights)]
    needed = mapped_size(uses) + sum(map(growth, compact))
    if engine.packing == "wide":
        if (needed := needed + sum(map(growth, wide))) > free:
            raise InputError(f"--packing wide: {_shortage(needed, free)}; leave the option out")
        return Packing("wide" if wide else "compact", [*compact, *wide])
    if engine.packing == "none":
        return Packing("none", [])
    if needed > free:
        # The system can drop a mapped file's pages and read them again, but not a copy's.
        logging.getLogger("lookup").info(f"Weights run from the file: {_shortage(needed, free)}.")
        return Packing("none", [])
    widened, room = [], (free - needed) * _SHARE_TO_WIDEN
    # Experts come last, since each of them serves only some tokens.
    for use in sorted(wide, key=lambda use: use.weights.ne[2]) if engine.packing == "auto" else ():
        if (room := room - growth(use)) >= 0:
            widened.append(use)
    if not widened or not _widening_pays(widened, claims, engine, free - needed):
        return Packing("compact", compact)
    return Packing("wide" if len(widened) == len(wide) else "partly wide", [*compact, *widened])


def _widening_pays(uses: Sequence[Use], claims: Claims, engine: Engine, spare: int) -> bool:
    """Many cores on slow memory look points up for free, and wider weights only make them wait."""
    sample: list[Tensor] = []
    for use in uses:
        sample.append(use.weights)
        if sum(map(ggml.nbytes, sample)) >= _TRIAL_BYTES:
            has_room = sum(map(claims.packed_size, sample)) <= spare
            return has_room and in_model_thread(
                lambda: is_quicker_packed(ggml, claims.isa, sample, engine.num_threads)
            )
    return True


def _shortage(needed: int, free: int) -> str:
    return (
        f"packed, they need {needed / 1e9:.1f} GB of memory, "
        f"and the KV cache leaves {max(0, free) / 1e9:.1f} GB free"
    )


def _is_mapped(weights: Tensor) -> bool:
    return bool(ggml.backend_buffer_name(weights.buffer) == b"CPU_Mapped")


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
