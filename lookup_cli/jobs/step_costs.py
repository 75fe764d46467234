"""`bench --curve`: what a step costs by its size, timed."""

import statistics
import time
from typing import Any

import numpy as np

from lookup_base.errors import UsageError
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.jobs.progress import Progress
from lookup_cli.llama.context import Context

SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)
_ROUNDS = 5


class StepTimer:
    """Times steps that all start after the same `depth` tokens."""

    def __init__(self, context: Context, depth: int) -> None:
        self._context, self._depth = context, depth
        # Varied tokens, since a mixture of experts is cheaper on equal ones.
        random = np.random.default_rng(0)
        self._tokens = random.integers(context.vocabulary_size, size=depth + max(SIZES)).tolist()
        context.clear()
        context.decode(self._tokens[:1], [0], 1)  # The first step pages the weights in.

    def time_prompt(self) -> float:
        """Return its tokens a second. Steps can be timed after this."""
        context, started = self._context, time.perf_counter()
        context.clear()
        for start in range(0, self._depth, context.prompt_batch):
            stop = min(start + context.prompt_batch, self._depth)
            context.decode(self._tokens[start:stop], range(start, stop), 0)
        speed = self._depth / (time.perf_counter() - started)
        self._state = context.save_state(0) if context.model.is_recurrent else None
        return speed

    def time_step(self, size: int) -> float:
        context, places = self._context, range(self._depth, self._depth + size)
        started = time.perf_counter()
        context.decode(self._tokens[places.start : places.stop], places, size)
        seconds = time.perf_counter() - started
        if self._state is not None:
            context.restore_state(0, self._state)
        context.truncate(self._depth)
        return seconds


def step_costs(model: LoadedModel, depth: int, progress: Progress) -> dict[str, Any]:
    if depth >= (size := model.context_size(depth, max(SIZES))):
        raise UsageError(
            f"-d {depth}: leaves no room in a context of {size}; lower it, or raise -c"
        )
    model.reserve(depth, max(SIZES))
    return model.core.call(lambda: _time_steps(model, depth, progress))


def _time_steps(model: LoadedModel, depth: int, progress: Progress) -> dict[str, Any]:
    model.scheduler.preempt_all()
    context = model.runner.context
    sizes = [size for size in SIZES if size <= min(context.max_batch, context.size - depth)]
    timer = StepTimer(context, depth)
    progress.begin("Timing steps", _ROUNDS, in_bytes=False)
    prompt_speed = timer.time_prompt()
    rounds = []
    for _ in range(_ROUNDS):
        rounds.append([timer.time_step(size) for size in sizes])
        progress.advance(1)
    model.runner.slots.clear()
    seconds = [statistics.median(times) for times in zip(*rounds, strict=True)]
    return {
        "n_depth": depth,
        "threads": context.threads[0],
        "prompt_tokens_per_second": prompt_speed,
        "steps": [
            {
                "size": size,
                "t_ms": 1e3 * taken,
                "cost": taken / seconds[0],
                "inexact": context.exactness.why_inexact(size),
            }
            for size, taken in zip(sizes, seconds, strict=True)
        ],
    }
