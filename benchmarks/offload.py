"""The CPU's share of a step, with half of the layers on Mesa's software GPU.

The CPU has the first layers. So each side times a step up to their end, and breaks it off there.
"""

import os
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.harness import (
    ROOT,
    SOFTWARE_GPUS,
    alternate,
    arguments,
    print_markdown,
    ratios,
    spread,
)
from lookup_cli.kernels.ggml.library import Tensor
from lookup_cli.llama.context import Context
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.header import Header
from lookup_cli.llama.native import llama
from lookup_cli.llama.settings import Engine

STEP, CHUNK = 8, 16  # A larger chunk would go to the GPU.
BACKEND = ROOT / "build/vulkan/bin/libggml-vulkan.so"  # `make test-gpu` builds it.
_CALLBACK = llama.ggml_backend_sched_eval_callback


class Side:
    def __init__(self, path: Path, last_layer: int, size: int, **settings: object) -> None:
        self._last, self._ended = f"l_out-{last_layer}".encode(), 0.0
        params = llama.llama_context_default_params()
        params.cb_eval = self._callback = _CALLBACK(self._on_node)
        engine = Engine(threads=Engine().num_threads, ctx_size=size, **settings)
        model = GgufModel(path, engine)
        with patch.object(llama, "llama_context_default_params", lambda: params):
            self._context = Context(model, engine, size, 1)
        self._tokens = np.random.default_rng(0).integers(model.vocabulary_size, size=size).tolist()

    def _on_node(self, node: int, is_asking: bool, _: object) -> bool:
        """ggml asks which nodes are wanted, and leaves a device's part once one is refused."""
        if is_asking:
            return bool(self._ended) or Tensor.from_address(node).name == self._last
        self._ended = self._ended or time.perf_counter()
        return False

    def seconds(self, depth: int, size: int) -> float:
        self._context.truncate(depth)
        started, self._ended = time.perf_counter(), 0.0
        self._context.decode(self._tokens[depth : depth + size], range(depth, depth + size), size)
        return self._ended - started

    def fill(self, depth: int) -> None:
        for start in range(self._context.length_of(0), depth, CHUNK):
            self.seconds(start, CHUNK)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--depths", type=int, nargs="+", default=[128, 2048])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    os.environ |= SOFTWARE_GPUS | {"GGML_BACKEND_PATH": str(BACKEND)}
    num_layers = Header.read(options.model).number("{}.block_count")
    half = {"devices": "Vulkan0", "gpu_layers": num_layers - num_layers // 2 + 1}
    settings = {
        "no GPU": {"gpu_layers": 0},
        "half offloaded": half,
        "likewise, llama.cpp's kernels": half | {"kernels": "llama"},
    }
    size = max(options.depths) + 256
    sides = {
        name: Side(options.model, num_layers // 2 - 1, size, **it) for name, it in settings.items()
    }
    for depth in options.depths:
        for side in sides.values():
            side.fill(depth)
        found = alternate(
            sides, [depth] * options.rounds, lambda name, at: sides[name].seconds(at, STEP)
        )
        rows = (
            [
                name,
                spread([1e3 * it for it in seconds], 0),
                ratios(seconds, found["half offloaded"]),
            ]
            for name, seconds in found.items()
        )
        print_markdown([f"a step of {STEP} after {depth:,}", "ms", "times as long"], rows)


if __name__ == "__main__":
    main()
