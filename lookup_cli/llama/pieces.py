"""The bytes of a whole vocabulary. A call from Python for each token would take a second."""

import ctypes
from typing import Any

import numpy as np

from cache_formats.support.jit import kernel
from cache_formats.tables import Tokens
from lookup_cli.llama.native import llama
from lookup_cli.llama.spelling import Bytes, Spelling, new_spelling

_INT, _ADDRESS = ctypes.c_int32, ctypes.c_size_t
_TO_PIECE = ctypes.CFUNCTYPE(_INT, _ADDRESS, _INT, _ADDRESS, _INT, _INT, ctypes.c_bool)


def read_spelling(vocabulary: int, size: int) -> Spelling:
    to_piece = ctypes.cast(llama.llama_token_to_piece, _TO_PIECE)
    starts, text = np.zeros(size + 1, np.int32), np.zeros(8 * size, np.uint8)
    while not _read(to_piece, vocabulary, text, text.ctypes.data, starts):
        text = np.zeros(4 * len(text), np.uint8)
    return new_spelling(text[: starts[-1]].copy(), starts)


@kernel
def _read(to_piece: Any, vocabulary: int, text: Bytes, address: int, starts: Tokens) -> bool:
    """Return whether all pieces fitted into `text`."""
    for token in range(len(starts) - 1):
        at = starts[token]
        size = to_piece(vocabulary, token, address + at, len(text) - at, 0, True)
        if size < 0:
            return False
        starts[token + 1] = at + size
    return True
