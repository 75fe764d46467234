"""Measuring a model's cost curve, and keeping it in the user's cache folder."""

import contextlib
import hashlib
import itertools
import json
import logging
import math
import platform
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from cache_formats.support.errors import InputError
from cache_formats.support.files import replacing, user_cache_folder
from lookup_cli.base.drafts import Draft
from lookup_cli.kv.sequence import SequenceKV
from lookup_cli.kv.slot import Reader
from lookup_cli.llama.backend import system_info
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.offloading import attention_products
from lookup_cli.llama.settings import Engine
from lookup_cli.spec.costs.curve import (
    NOISE,
    NUM_PARAMETERS,
    PREFILL,
    CostCurve,
    UnmeasuredCurve,
)
from lookup_cli.spec.runner import Runner

# Takes a number of tokens, and how many of them get logits. Returns the seconds.
TimePass = Callable[[int, int], float]

MEASURING_SECONDS = 3.0
_TIMED_CHUNK = 24
# Small sizes decide most drafts, and a slow model gets only through the first few of these.
_SIZES = (2, 4, 3, 16, 5, 8, 6, 2, 12, 7, 32, 4, 9, 3, 24, 10, 2, 20, 14, 48)
_MAX_STEPS = 400
_GUESSED_SECONDS = 0.05, 0.1  # For steps of one token and of eight. Only their ratio lasts.
_STEPS_TO_LEARN = 40  # After so many steps with drafts, a guessed curve is worth keeping.
_ATTENTION_SLOWNESS = 2  # Attention multiplies 16 bits, and the weights' products 8.


class StoredCurve:
    """A model's cost curve, which is measured once and then corrected by real steps."""

    def __init__(self, model: GgufModel, engine: Engine) -> None:
        self._model, self._path = model, _curve_path(model, engine)
        self.known = load_curve(self._path)
        # A curve that only answers have taught is kept apart, since they never send some sizes.
        self._learned_path = self._path.with_suffix(".learned")
        self._guessed: CostCurve | None = None

    def known_or_guessed(self) -> CostCurve:
        """Return the curve without measuring it. Until it is measured, a guess stands in."""
        if self.known:
            return self.known
        self._guessed = (
            self._guessed
            or load_curve(self._learned_path)
            or UnmeasuredCurve.guess(*_GUESSED_SECONDS, _even_depth(self._model))
        )
        return self._guessed

    def get(self, runner: Runner) -> CostCurve:
        """Return the curve. If none is known it is measured, which empties the KV cache."""
        if self.known is None:
            self.known = measure_curve(runner)
            self.save()
        return self.known

    def save(self) -> None:
        """Keep the curve for later runs, unless other programs have disturbed its timings."""
        curve = self.known or self._guessed
        if isinstance(curve, UnmeasuredCurve) and curve.num_drafted_steps < _STEPS_TO_LEARN:
            return
        if curve and curve.is_plausible and not self._model.backend.is_crowded:
            save_curve(self._path if self.known else self._learned_path, curve)


def _curve_path(model: GgufModel, engine: Engine) -> Path:
    """Name a file after all that changes the cost of a step."""
    file = model.path.stat()
    settings = replace(
        engine,
        ctx_size=0,
        mmap=True,
        mlock=False,
        prompt_cache=None,
        prompt_cache_size=Engine.prompt_cache_size,
        cache_ram=Engine.cache_ram,
        kernels="auto",
        packing="auto",
        threads=engine.num_threads,
        threads_batch=engine.num_batch_threads,
    )
    machine = (platform.node(), platform.machine(), system_info())
    kernels = model.backend.name, model.backend.packing
    key = repr((model.name, file.st_size, file.st_mtime_ns, settings, kernels, machine))
    digest = hashlib.sha256(key.encode()).hexdigest()[:20]
    return user_cache_folder() / "costs" / f"{digest}.json"


def load_curve(path: Path) -> CostCurve | None:
    """Return None if the file is missing, damaged or implausible, so that it is measured again."""
    try:
        logs = np.array(json.loads(path.read_bytes()), np.float64)
    except (OSError, ValueError, TypeError):
        return None
    if logs.shape != (NUM_PARAMETERS,) or not np.all(np.abs(logs) < 50):
        return None
    curve = CostCurve(logs.tolist(), uncertainty=0.08)
    return curve if curve.is_plausible else None


def save_curve(path: Path, curve: CostCurve) -> None:
    with contextlib.suppress(OSError, InputError):  # A read-only cache only costs time.
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(json.dumps([*curve.logs[:NOISE].tolist(), 0.0]).encode())


def measure_curve(runner: Runner) -> CostCurve:
    """Time real steps of many sizes, each beside a plain one, while the context grows."""
    name = runner.context.model.name
    logging.getLogger("lookup").info(
        f"Measuring what a step of {name} costs here, which takes a few seconds. "
        "The result is kept, unless other programs are busy."
    )
    try:
        steps = _Steps(runner)
        steps.time(1)  # The first step pages the weights in.
        deadline = time.perf_counter() + MEASURING_SECONDS
        one, eight = (min(steps.time(size) for _ in range(2)) for size in (1, 8))
        curve = CostCurve.guess(one, eight, _even_depth(runner.context.model))
        for size in itertools.islice(itertools.cycle(_SIZES), _MAX_STEPS):
            steps.time(1, curve)
            steps.time(size, curve)
            if time.perf_counter() > deadline:
                break
    finally:
        runner.slots.clear()
    curve.catch_up()
    return curve


def quick_curve(time_pass: TimePass, model: GgufModel, largest: int, num_tries: int) -> CostCurve:
    """Guess a draft model's curve from a few passes, of up to `largest` tokens with logits."""
    size = min(8, largest)
    one, several = (min(time_pass(n, n) for _ in range(num_tries)) for n in (1, size))
    eight = one + (several - one) * 7 / max(1, size - 1)
    curve = CostCurve.guess(one, eight, _even_depth(model))
    curve.logs[PREFILL] = math.log(max(time_pass(_TIMED_CHUNK, 0), 1e-9) / _TIMED_CHUNK)
    return curve


def _even_depth(model: GgufModel) -> float:
    """Estimate the depth at which a token's attention takes as long as its matrix products."""
    return model.num_parameters / max(1, _ATTENTION_SLOWNESS * attention_products(model.metadata))


class _Steps:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._kv = self._start()

    def time(self, size: int, curve: CostCurve | None = None) -> float:
        context = self._runner.context
        if self._kv.length + size >= context.size:
            self._kv = self._start()
        draft, random = Draft(size), np.random.default_rng(self._kv.length)
        draft.size = min(size, context.max_batch) - 1
        # Varied tokens, since a mixture of experts is cheaper on equal ones.
        draft.tokens[:] = random.integers(context.vocabulary_size, size=size)
        started = time.perf_counter()
        self._runner.run([self._kv.stage(draft)], curve)
        self._kv.keep(range(draft.size), draft.tokens[: draft.size + 1].tolist())
        return time.perf_counter() - started

    def _start(self) -> SequenceKV:
        self._runner.slots.clear()
        return SequenceKV(self._runner.slots, np.zeros(1, np.int32), reader=Reader(shares=False))
