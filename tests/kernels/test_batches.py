"""On our kernels a token's logits are the same bits, whatever else the model is doing."""

import copy
import functools
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lookup_cli.base.drafts import ROOT, Draft, Source, common_prefix
from lookup_cli.kv.kinds import Hybrid
from lookup_cli.kv.slot import Reader
from lookup_cli.llama.context import Context
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.settings import Engine
from tests.rig.kernel_rig import EVERY_SET, THREADS, allow_simulated_registers, needs_kernels
from tests.rig.stepping import own_runner
from tests.rig.tiny_models import RECURRENT, WIDE, Shape, write_model
from tests.rig.weights import TYPES

pytestmark = needs_kernels
Q8_CACHE = {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}
# An architecture, its shape, its weights, and the engine's settings.
CASES = {
    **{name: ("llama", WIDE, name, {}) for name in TYPES},
    "experts": ("qwen3moe", Shape(256, 256, 4, 1, 128), "Q4_K", {}),
    "general experts": ("qwen3moe", WIDE, "IQ3_S", {}),
    "sinks": ("gpt-oss", Shape(96, 160, 8, 2, 64), "MXFP4", {}),
    "window": ("gemma3", Shape(64, 96, 2, 1, 256), "Q8_0", Q8_CACHE),
    "capped": ("gemma2", Shape(64, 96, 2, 1, 128), "Q4_0", {"mmap": False}),
    "odd sizes": ("llama", Shape(72, 100, 3, 1, 80), "F16", {}),
    **{name: (name, Shape(128, 256, head_size=64), "Q8_0", {}) for name in RECURRENT},
    "large states": ("qwen35", Shape(128, 256, head_size=64, state=64, layers=4), "Q8_0", {}),
    "SmolLM2": None,
}
seeds = st.integers(0, 10**6)
few = settings(max_examples=3)


class Subject:
    def __init__(self, path, options):
        self.path, self.options = path, options
        self.model = GgufModel(path, Engine(kernels="own", **options))
        self._plain = self.context(threads=1)
        self._fed = []
        self.alone = functools.cache(self._alone)

    def context(self, **options):
        return Context(self.model, Engine(**self.options | options), 256, 16)

    def with_own_states(self):
        """ggml's convolution rounds as its compiler chose, so ours needs a plain run of its own."""
        twin = copy.copy(self)
        twin._plain = Hybrid.new_context(
            self.model, Engine(threads=1, **self.options), 256, 2, False
        )
        twin._fed, twin.alone = [], functools.cache(twin._alone)
        return twin

    def _alone(self, *tokens):
        """The last token's logits, by plain decoding."""
        known = common_prefix(np.array(self._fed), np.array(tokens[:-1]))
        if known < len(self._fed):
            known = 0 if self.model.is_recurrent else known
            self._plain.truncate(known)
        for place in range(known, len(tokens)):
            logits = self._plain.decode([tokens[place]], [place], 1)[0]
        self._fed = list(tokens)
        return logits.copy()

    def assert_plain(self, tokens, rows):
        for end, row in enumerate(rows, len(tokens) - len(rows) + 1):
            assert np.array_equal(row, self.alone(*tokens[:end])), end
        assert np.isfinite(rows).all()
        assert np.ptp(rows) > 0


@pytest.fixture(scope="module", params=CASES)
def subject(request, tmp_path_factory):
    if CASES[request.param] is None:
        return Subject(request.getfixturevalue("k_quant_path"), {})
    architecture, shape, weights, options = CASES[request.param]
    path = tmp_path_factory.mktemp("models") / "tiny.gguf"
    return Subject(write_model(path, architecture, shape=shape, weights=weights), options)


def some_tokens(random, count):
    return random.integers(3, 259, count).tolist()


@few
@given(seeds)
def test_any_batches_on_any_threads(subject, seed):
    random = np.random.default_rng(seed)
    context, tokens = (
        subject.context(threads=1 + seed % 2, threads_batch=2),
        some_tokens(random, 90),
    )
    assert context.exactness.limits == ()
    cuts = sorted({0, *random.integers(20, size=3).tolist(), len(tokens)})
    for start, stop in pairwise(cuts):
        rows = context.decode(tokens[start:stop], range(start, stop), stop - start)
        subject.assert_plain(tokens[:stop], rows)


@few
@given(seeds)
def test_beside_other_sequences_and_in_their_old_cells(subject, seed):
    random, context, texts = np.random.default_rng(seed), subject.context(), [[], [], []]
    history = []
    for turn in range(6):
        # ggml gives attention a slice for each sequence when their runs are equal.
        counts = [3, 3, 3] if turn % 2 else random.integers(1, 5, 3)
        batch = []
        for number, (text, count) in enumerate(zip(texts, counts, strict=True)):
            for token in some_tokens(random, count):
                batch.append((token, len(text), [number]))
                text.append(token)
        tokens, places, sequences = zip(*batch, strict=True)
        rows = context.decode(tokens, places, len(batch), sequences).copy()
        history += zip(
            range(3), map(list, texts), np.split(rows, np.cumsum(counts)[:-1]), strict=True
        )
        if turn == 2:
            context.truncate(0, 1)
            context.truncate(0, 2)
            texts[1:] = [], []
    for _, text, rows in sorted(history, key=lambda entry: entry[0]):
        subject.assert_plain(text, rows)


@pytest.mark.parametrize("subject", [name for name in CASES if name != "mamba"], indirect=True)
@few
@given(seeds)
def test_trees_whose_side_branches_stay_in_place(subject, seed):
    random, runner = np.random.default_rng(seed), own_runner(subject.model, 256, **subject.options)
    subject = subject.with_own_states() if runner.kv.kind is Hybrid else subject
    tokens = some_tokens(random, 5)
    kv = runner.kv.acquire(np.array(tokens, np.int32), Reader())
    for _ in range(4):
        draft, paths = Draft(10), {ROOT: []}
        for node, token in enumerate(some_tokens(random, 10)):
            parent = int(random.integers(ROOT, node))
            draft.add(token, parent, Source.CONTEXT)
            paths[node] = [*paths[parent], node]
        (rows,) = runner.run([kv.stage(draft)])
        for node, path in sorted(paths.items(), key=lambda pair: pair[1]):
            subject.assert_plain(tokens + draft.tokens[path].tolist(), [rows.logits(node)])
        path = paths[int(random.integers(10))]
        tokens += (new := [*draft.tokens[path].tolist(), 7])
        kv.keep(path, new)
        assert kv.num_refed == 0


@pytest.mark.parametrize("subject", ["Q4_K", "experts", "window", "qwen35"], indirect=True)
@pytest.mark.parametrize("threads", THREADS[2:])
def test_many_threads(subject, threads):
    context, tokens = subject.context(threads=threads), some_tokens(np.random.default_rng(0), 90)
    for start, stop in pairwise((0, 81, 89, 90)):
        rows = context.decode(tokens[start:stop], range(start, stop), stop - start)
        subject.assert_plain(tokens[:stop], rows)


@pytest.mark.parametrize("subject", [name for name in CASES if name not in TYPES], indirect=True)
@pytest.mark.sweep
def test_each_instruction_set(subject, monkeypatch):
    """test_products.py has every type of weights on each."""
    allow_simulated_registers(monkeypatch)
    tokens = some_tokens(np.random.default_rng(0), 11)
    for isa in EVERY_SET:
        monkeypatch.setattr("lookup_cli.kernels.ir.isa.available", lambda isa=isa: [isa])
        other = Subject(subject.path, subject.options)
        assert other.model.backend.name == isa.name
        context = other.context()
        subject.assert_plain(tokens, context.decode(tokens, range(11), 11))


def test_the_logits_are_near_llama_cpps(subject):
    engine, tokens = Engine(kernels="llama", **subject.options), list(range(100, 130))
    context = Context(GgufModel(subject.path, engine), engine, 256, 1)
    theirs = context.decode(tokens, range(30), 30)
    ours = np.array([subject.alone(*tokens[:end]) for end in range(1, 31)])
    errors = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
    assert np.median(errors) < 0.1
