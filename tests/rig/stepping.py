"""Running an engine step by step, so that a test decides when requests arrive."""

import contextlib

import numpy as np

from lookup_cli.base.drafts import ROOT
from lookup_cli.engine.drafters import DrafterPool
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.kv.manager import KVManager
from lookup_cli.kv.slot import Reader
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.spec.costs.model import CostModel
from lookup_cli.spec.runner import Runner
from lookup_cli.spec.settings import PLAIN, DraftFiles
from lookup_cli.spec.sources import DraftSources, PlainDrafter
from tests.rig.basics import steady


class Stepper:
    def __init__(self, model, step):
        self._model, self._step = model, step
        self.batches = []  # For each forward pass, the number of tokens in each of its parts.

    def run(self, count=1):
        self._model.core.call(lambda: [self._step() for _ in range(count)])

    def until_done(self, *generations):
        """Return the number of steps that it took."""
        count = 0
        has_run = True
        while not all(generation.is_done for generation in generations):
            assert has_run, "a request waits, though nothing runs"
            has_run = self._model.core.call(self._step)
            count += 1
        return count


@contextlib.contextmanager
def stepping(model):
    """The engine runs no step by itself during the block."""
    model.reserve(0, 0)
    stepper, runner, run = Stepper(model, model.core._step), model.runner, model.runner.run
    model.core._step = lambda: False
    runner.run = lambda parts, *rest: (
        stepper.batches.append([len(part.tokens) for part in parts]) or run(parts, *rest)
    )
    try:
        yield stepper
    finally:
        del model.core._step, runner.run
        model.core.wake()


class LogitsKeeper(PlainDrafter):
    """It drafts nothing, and keeps the logits of each step."""

    def __init__(self):
        super().__init__(PLAIN, DraftSources())
        self.rows = []

    def commit(self, tokens, logits):
        self.rows.append(logits.logits(ROOT).copy())


def with_logits(model, request):
    """Start a request. Return its generation, and the list that gets its logits."""
    keeper = LogitsKeeper()
    session = Session(model, PLAIN, DraftFiles())
    generation = session.generate(request, drafters=DrafterPool(lambda: keeper))
    generation.start()
    return generation, keeper.rows


def started(session, request):
    generation = session.generate(request)
    generation.start()
    return generation


def letters(count, seed):
    """Random tokens of a tiny model."""
    return np.random.default_rng(seed).integers(3 + ord("a"), 3 + ord("z"), count, np.int32)


def greedy(prompt, max_tokens, **fields):
    sampling = Sampling(temperature=0, ignore_eos=True)
    return Request(prompt=prompt, max_tokens=max_tokens, sampling=sampling, **fields)


def own_runner(model, size, **settings):
    """A runner with a KV cache of its own, on a model's weights, and with no engine."""
    engine = Engine(**settings)
    costs = CostModel(model, engine, steady())
    kv = KVManager(model, engine, costs.curve.prefill_seconds)
    kv.reserve(size, 1, 1)
    return Runner(kv, costs)


def prefilled(runner, tokens):
    kv = runner.kv.acquire(tokens, Reader())
    while kv.is_restoring:
        kv.restore()
    while kv.is_prefilling:
        runner.run([chunk := kv.next_chunk(runner.kv.context.prompt_batch)])
        kv.note_prefilled(chunk)
    return kv
