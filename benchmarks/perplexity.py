"""Perplexity over the second half of long windows, on our kernels and on llama.cpp's."""

from pathlib import Path

import numpy as np

from benchmarks.harness import arguments, print_markdown
from lookup_cli.llama.context import Context
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.settings import Engine
from lookup_cli.llama.tokenizer import Tokenizer

CHUNK = 512


def losses(model: Path, text: Path, engine: Engine, window: int, count: int) -> np.ndarray:
    context = Context(GgufModel(model, engine), engine, window, 1)
    tokens = Tokenizer(context.model).encode(text.read_bytes()[: 8 * window * count])
    found, size = [], min(CHUNK, window // 2)
    for first in range(0, window * count, window):
        context.clear()
        for start in range(0, window, size):
            chunk = tokens[first + start :][: size + 1]
            num_outputs = size * (start >= window // 2)
            logits = context.decode(chunk[:-1].tolist(), range(start, start + size), num_outputs)
            found += [
                np.log(np.exp(row - row[t]).sum())
                for row, t in zip(logits, chunk[1:], strict=False)
            ]
    return np.array(found)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--window", type=int, default=8192, help="a power of two")
    parser.add_argument("--windows", type=int, default=2)
    parser.add_argument("--caches", nargs="+", default=["f16", "q8_0"])
    options = parser.parse_args()
    rows = []
    for kind in options.caches:
        engines = (
            Engine(kernels=k, cache_type_k=kind, cache_type_v=kind) for k in ("own", "llama")
        )
        ours, theirs = (
            losses(options.model, options.text, engine, options.window, options.windows)
            for engine in engines
        )
        gap = ours - theirs
        if options.windows >= 8:  # A window's tokens share the rounding of its first ones.
            gap = gap.reshape(options.windows, -1).mean(axis=1)
        difference = f"{np.expm1(gap.mean()):+.2%} ± {gap.std(ddof=1) / len(gap) ** 0.5:.2%}"
        rows.append([kind, *(f"{np.exp(side.mean()):.3f}" for side in (ours, theirs)), difference])
    print_markdown(["KV cache", "ours", "llama.cpp's", "difference, and its standard error"], rows)


if __name__ == "__main__":
    main()
