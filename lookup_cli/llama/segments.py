"""BERT marks a pair's second text by an embedding of its own, and llama.cpp never adds that.

So a reranker gets its input as vectors, with the difference added to those of the second text.
"""

from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from cache_formats.tables import Tokens
from lookup_cli.llama.header import Header


class _Table:
    def __init__(self, path: Path, header: Header, name: str) -> None:
        start, size, kind = header.place_of(name)
        self._kind = gguf.GGMLQuantizationType(kind)
        block, block_size = gguf.GGML_QUANT_SIZES[self._kind]
        row_size = header.number("{}.embedding_length") // block * block_size
        self._rows = np.fromfile(path, np.uint8, size, offset=start).reshape(-1, row_size)

    def __getitem__(self, ids: Tokens) -> NDArray[np.float32]:
        return np.ascontiguousarray(gguf.dequantize(self._rows[ids], self._kind), np.float32)


class Segments:
    def __init__(self, path: Path, header: Header) -> None:
        self._words = _Table(path, header, "token_embd.weight")
        first, second = _Table(path, header, "token_types.weight")[np.arange(2, dtype=np.int32)]
        self._difference = second - first

    def rows(self, tokens: Tokens, num_first: int) -> NDArray[np.float32]:
        rows = self._words[tokens]
        rows[num_first:] += self._difference
        return rows
