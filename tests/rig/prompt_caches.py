"""A tiny model with a prompt cache on disk."""

from pathlib import Path

import numpy as np

from lookup_cli.llama.settings import Engine
from tests.rig.basics import steady_model
from tests.rig.stepping import greedy, letters, with_logits

PROMPT = letters(300, 0)


def loaded(path="a.gguf", **options):
    options = {"prompt_cache": "cache", "threads": 1, "ctx_size": 2048} | options
    return steady_model(Path(path), Engine(**options))


def answer(model, prompt=PROMPT, max_tokens=4, **fields):
    """Return the number of cached tokens, and the logits, once all has been written."""
    generation, rows = with_logits(model, greedy(prompt, max_tokens, **fields))
    num_cached = len(prompt) - generation.finish().n_evaluated
    if model.disk:
        model.disk.flush()
    return num_cached, np.array(rows)


def entries():
    return sorted(Path("cache").glob("*/*.kv"), key=lambda path: -path.stat().st_mtime_ns)


def size_on_disk():
    return sum(path.stat().st_size for path in Path("cache").rglob("*"))
