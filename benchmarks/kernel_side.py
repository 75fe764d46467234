"""One side of kernels.py: a model in a process of its own, which times what it is asked to.

It reads a JSON list of a method's name and its arguments from each line, and prints the result.
"""

import ctypes
import json
import resource
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.kernel_probe import Mode, Probe
from lookup_cli.kernels.claims import Claims
from lookup_cli.kernels.ggml.library import Op
from lookup_cli.llama.context import Context
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.native import llama
from lookup_cli.llama.native_context import operations
from lookup_cli.llama.settings import Engine
from lookup_cli.llama.tokenizer import Tokenizer


class Side:
    def __init__(
        self, model: str, text: str | None, size: int, settings: dict[str, object]
    ) -> None:
        """Without a text, the tokens are random."""
        self._probe, engine = Probe(), Engine(**settings)
        self._model = GgufModel(Path(model), engine)
        self._context = Context(self._model, engine, size, 1 if self._model.is_recurrent else 64)
        if text:
            tokens = Tokenizer(self._model).encode(Path(text).read_bytes()[: 8 * size])
        else:
            tokens = np.random.default_rng(0).integers(self._model.vocabulary_size, size=size)
        self._tokens = tokens.tolist()
        attentions = (n for n in operations(self._context.handle) if n.op == Op.FLASH_ATTN_EXT)
        roots = (node.source(n).root for node in attentions for n in (1, 2))
        self._caches = {root.data: root.nb[1] for root in roots}  # With the bytes of a cell.
        self.time(0, 1, 1)  # The first step pages the weights in.

    def facts(self) -> dict[str, object]:
        return {
            "kernels": self._model.backend.name,
            "packing": getattr(self._model.backend, "packing", None),
            "held": self._bytes_held() / llama.llama_model_size(self._model.handle),
            "weight_bytes": llama.llama_model_size(self._model.handle),
            "parameters": llama.llama_model_n_params(self._model.handle),
            "cell_bytes": sum(self._caches.values()),
            "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3,
        }

    def _bytes_held(self) -> int:
        """Return the size of the packed weights, and of the file's pages that are in memory."""
        path = str(self._model.path)
        claims = (it for it in self._model.backend._weights if isinstance(it, Claims))
        packed = sum(size for it in claims for _, size in it._arenas)
        return packed + sum(
            part.rss for part in psutil.Process().memory_maps() if part.path == path
        )

    def time(
        self, depth: int, size: int, num_outputs: int, mode: int = Mode.TOGETHER, passes: int = 1
    ) -> dict[str, float]:
        """Time a batch after `depth` tokens. Its tokens stay in the KV cache.

        A phase of our kernels counts as its longest share, and each share as its median pass.
        """
        places, totals, shares = range(depth, depth + size), [], []
        for _ in range(passes):
            self._context.truncate(depth)
            with self._probe.mode(Mode(mode)):
                started = time.perf_counter()
                self._context.decode(self._tokens[depth : depth + size], places, num_outputs)
                totals.append(time.perf_counter() - started)
            seconds, ops = self._probe.phases()
            shares.append(seconds)
        longest = np.median(shares, axis=0).max(axis=0)
        rest = np.median(
            [total - seconds.sum() for total, seconds in zip(totals, shares, strict=True)]
        )
        attention = longest[ops == Op.FLASH_ATTN_EXT].sum()
        return {
            "all": np.median(totals),
            "ours": longest.sum(),
            "attention": attention,
            "rest": rest,
        }

    def repeat_cells(self, num_real: int, depth: int) -> None:
        """Fill the KV cache up to `depth` with copies of its first cells, to save a prefill."""
        for start in range(num_real, depth, self._context.prompt_batch):
            self.time(start, min(self._context.prompt_batch, depth - start), 0, Mode.SKIP)
        for data, cell_bytes in self._caches.items():
            for start in range(num_real, depth, num_real - 1):  # The first cell is a sink.
                size = min(num_real - 1, depth - start) * cell_bytes
                ctypes.memmove(data + start * cell_bytes, data + cell_bytes, size)

    def set_threads(self, count: int) -> None:
        llama.llama_set_n_threads(self._context.handle, count, count)


if __name__ == "__main__":
    side = Side(*json.loads(sys.argv[1]))
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(side, name)(*arguments)), flush=True)
