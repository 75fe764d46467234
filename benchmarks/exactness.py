"""The largest difference between a batch's logits and those of single steps, by setting."""

import multiprocessing
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import ROOT, arguments, print_markdown
from lookup_cli.llama.context import Context
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.native import llama
from lookup_cli.llama.settings import Engine
from lookup_cli.llama.tokenizer import Tokenizer

CONTEXT = 400
llamas = partial(Engine, kernels="llama")
CASES = [
    *((quant, "", Engine()) for quant in ("Q4_K_M", "F16")),
    ("Q8_0", "-ctk q8_0 -ctv q8_0", Engine(cache_type_k="q8_0", cache_type_v="q8_0")),
    ("Q8_0", "-fa off", Engine(flash_attn="off")),
    *((quant, "--kernels llama", llamas()) for quant in ("Q8_0", "Q4_0", "Q4_K_M")),
    *((quant, "--kernels llama --exact", llamas(exact=True)) for quant in ("Q4_K_M", "F16")),
]


def differences(path: Path, engine: Engine) -> list[str]:
    model = GgufModel(path, engine)
    context = Context(model, engine, 1024, 64)
    tokens = Tokenizer(model).encode((ROOT / "data/corpus.txt").read_bytes()).tolist()
    context.decode(tokens[:CONTEXT], range(CONTEXT), 0)
    alone = np.array(
        [context.decode([tokens[at]], [at], 1)[0].copy() for at in range(CONTEXT, CONTEXT + 64)]
    )
    gaps = {}
    for size in (2, 4, 9, 32, 63, 64):
        context.truncate(CONTEXT)
        together = context.decode(
            tokens[CONTEXT : CONTEXT + size], range(CONTEXT, CONTEXT + size), size
        )
        gaps[size] = np.abs(together - alone[:size]).max()
    return [f"{gap:.2g}" for gap in (max(gap for size, gap in gaps.items() if size < 64), gaps[64])]


def main() -> None:
    source, rows = arguments(__doc__).parse_args().model, []
    # A process for each, since ggml reads its switch for --exact only once.
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        for quant, flags, engine in CASES:
            path = Path(folder, f"{quant}.gguf")
            params = llama.llama_model_quantize_default_params()
            params.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{quant}")
            params.allow_requantize = True
            if not path.exists() and llama.llama_model_quantize(bytes(source), bytes(path), params):
                raise SystemExit(f"cannot make {quant}")
            rows.append(
                [quant, f"`{flags}`" if flags else "", *pool.apply(differences, (path, engine))]
            )
    print_markdown(["weights", "flags", "batches of 2 to 63", "a batch of 64"], rows)


if __name__ == "__main__":
    main()
