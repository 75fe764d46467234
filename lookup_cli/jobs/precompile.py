"""Compiling ahead: `python -m lookup_cli.jobs.precompile [drafter] [products] [caches]`."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from filelock import FileLock

from cache_formats.cache import Cache, write_cache
from cache_formats.identity import Format
from cache_formats.learned import RECORD, Learned
from cache_formats.merge import merge_caches
from cache_formats.support.files import user_cache_folder
from cache_formats.tables import count_ngrams
from lookup_cli.base.threads import start_thread
from lookup_cli.kernels.attention.attention import write_attention
from lookup_cli.kernels.attention.cache_rows import Head
from lookup_cli.kernels.ggml.library import F16_TYPE
from lookup_cli.kernels.ir import isa as instruction_sets
from lookup_cli.kernels.ir.compiling import compiled
from lookup_cli.kernels.matmul.products import write_products
from lookup_cli.llama import logits, pieces
from lookup_cli.spec.auto.with_model import make_auto
from lookup_cli.spec.settings import Speculation
from lookup_cli.spec.sources import DraftSources

_USUAL_WEIGHTS = ("F32", "Q8_0", "Q5_0", "Q4_K", "Q6_K")
_USUAL_HEADS = (64, 128)


def drafter() -> None:
    """Several commands may start this at once. One compiles, and the others find it done."""
    user_cache_folder().mkdir(parents=True, exist_ok=True)
    with FileLock(user_cache_folder() / "compiling.lock"):
        logits.warm_up()
        pieces.read_spelling(0, 0)
        tokens, learned = np.zeros(2, np.int32), Learned(expected=np.zeros(1, RECORD))
        make_auto(Speculation(), DraftSources(learned=learned)).sync(tokens)


def products() -> None:
    for isa in instruction_sets.available()[-1:]:
        for name in _USUAL_WEIGHTS:
            compiled(write_products, isa, name)
        for size in _USUAL_HEADS:
            compiled(write_attention, isa, *[Head(F16_TYPE, size, 2 * size, True)] * 2)


def caches() -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("a.bin", "b.lkc", "c.lkc")]
        for path in paths[:2]:
            table = count_ngrams(np.arange(9, dtype=np.int32), 2)
            write_cache(path, Format.for_name(path), [table])
        merge_caches(
            paths[:2], paths[2], Format.MAPPED, vocabulary=None, memory_bytes=1 << 26, scratch=None
        )
        Cache(paths[2]).all_packed().followers(np.zeros(2, np.int32))


_JOBS = {job.__name__: job for job in (drafter, products, caches)}

if __name__ == "__main__":
    if sys.argv[1:2] == ["attached"]:  # To the command that has started it, and holds its input.
        del sys.argv[1]
        start_thread(lambda: (os.read(0, 1), os._exit(1)))
    if unknown := [name for name in sys.argv[1:] if name not in _JOBS]:
        sys.exit(f"{unknown[0]}: is not one of {', '.join(_JOBS)}")
    for name in sys.argv[1:] or _JOBS:
        _JOBS[name]()
