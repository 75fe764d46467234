"""A request's tokens are the same alone and among others."""

import functools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_rig import needs_kernels
from tiny_models import write_model

from cache_formats.cache import Cache
from lookup_base.errors import InputError
from lookup_cli import api
from lookup_cli.constraints.structure import Grammar, Schema
from lookup_cli.drafting.interfaces import Draft, Source
from lookup_cli.drafting.settings import PLAIN, Speculation
from lookup_cli.engine.answer import Answer
from lookup_cli.engine.draft_files import DraftFiles
from lookup_cli.engine.drafters import Drafters
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.llama.settings import Engine, Sampling

STRUCTURES = [
    None,
    Schema({"type": "array", "items": {"enum": ["ab", "cd"]}, "minItems": 9}, "schema"),
    Grammar('root ::= ("ab" | "c" [d-f])+ "."', "grammar"),
]
OPENING = [1, *(3 + byte for byte in b"abcdefabcdef" * 10)]
SETUPS = {
    "llama": ("llama", {}),
    "window": ("gemma3", {}),
    "small batches": ("llama", {"batch_size": 9}),
    "hybrid": ("lfm2", {}),
    "llama.cpp's kernels": ("llama", {"kernels": "llama", "ubatch_size": 32}),
}
arrivals = st.fixed_dictionaries(
    {
        "shared": st.sampled_from([1, 30, 121]),
        "own": st.integers(1, 60),
        "seed": st.integers(0, 5),
        "limit": st.sampled_from([0, 3, 40, -1]),
        "structure": st.integers(0, 2),
        "session": st.integers(0, 5),
        "steps_after": st.integers(0, 12),
        "cancels": st.none() | st.none() | st.integers(0, 9),
    }
)


def request_for(shared, own, seed, limit, structure):
    tail = np.random.default_rng(seed).integers(3 + ord("a"), 3 + ord("g"), own).tolist()
    sampling = Sampling(seed=seed, temperature=0.4 * (seed % 3), repeat_penalty=1 + seed % 2 / 9)
    request = Request(max_tokens=limit, sampling=sampling, structure=STRUCTURES[structure])
    return np.array(OPENING[:shared] + tail, np.int32), request


@pytest.fixture(scope="module", params=SETUPS)
def crowd(request, tmp_path_factory):
    """Sessions on one model with a KV cache of 256 cells, and a twin that answers alone."""
    architecture, options = SETUPS[request.param]
    path = write_model(tmp_path_factory.mktemp("models") / "a.gguf", architecture, weights="Q8_0")
    shared, twin = (LoadedModel(path, Engine(ctx_size=256, threads=1, **options)) for _ in "12")
    speculations = [
        *(Speculation(spec_type=name) for name in ("none", "auto", "ngram-cache")),
        Speculation(spec_type="lookahead", lookahead_ngram=3),
        Speculation(spec_type="draft-model", draft_model=str(path), draft_top_k=2, draft_steps=3),
        Speculation(draft_model=str(path)),
    ]

    @functools.cache
    def alone(*key):
        twin.reserve(0, 0)
        twin.runner.slots.clear()
        return Session(twin, PLAIN, DraftFiles()).generate(*request_for(*key)).finish().tokens

    return shared, [Session(shared, choice, DraftFiles()) for choice in speculations], alone


def run_steps(model, count):
    steps = iter(range(2 * count))  # It is asked twice for each step.
    model.scheduler.run_until(lambda: next(steps, None) is None)


@needs_kernels
@settings(max_examples=12)
@given(st.lists(arrivals, min_size=3, max_size=10))
def test_random_arrivals_cancellations_and_too_small_a_cache(crowd, script):
    model, sessions, alone = crowd
    started = []
    for arrival in script:
        key = [arrival[name] for name in ("shared", "own", "seed", "limit", "structure")]
        started.append((key, sessions[arrival["session"]].submit(*request_for(*key))[1]))
        run_steps(model, arrival["steps_after"])
        if arrival["cancels"] is not None:
            started[arrival["cancels"] % len(started)][1].cancel()
    model.scheduler.run_until(lambda: all(sequence.is_done for _, sequence in started))
    for key, sequence in started:
        assert sequence.error is None
        tokens = sequence.answer.tokens
        assert tokens == alone(*key)[: len(tokens) if sequence.is_cancelled else None]
    assert model.runner.slots.num_spare_cells == 256
    assert model.runner.slots.num_spare_ids == model.runner.context.num_sequences


@pytest.fixture
def tiny():
    return LoadedModel(write_model("a.gguf", "llama"), Engine(ctx_size=256, threads=1))


@needs_kernels
def test_requests_share_steps_and_prefixes_and_give_way(tiny, monkeypatch):
    session, batches = Session(tiny, PLAIN, DraftFiles()), []
    sequences = [session.submit(*request_for(121, 5, seed, 60, 0))[1] for seed in range(4)]
    run = tiny.runner.run
    monkeypatch.setattr(
        tiny.runner, "run", lambda parts, *_: batches.append(len(parts)) or run(parts)
    )
    tiny.scheduler.run_until(lambda: all(sequence.is_done for sequence in sequences))
    assert [len(sequence.answer.tokens) for sequence in sequences] == [60] * 4
    assert [sequence.answer.n_evaluated <= 5 for sequence in sequences] == [False, True, True, True]
    assert max(batches) == 4
    assert len(batches) < 150
    assert batches[batches.index(4) :].count(4) < 40  # Four whole answers would not fit.


def test_one_requests_failure_touches_no_other(tiny):
    class Broken:
        def sync(self, tokens):
            self.draft = Draft(1)

        def propose(self, limits):
            return self.draft

        def commit(self, tokens, logits):
            self.draft.add(10**6, -1, Source.STATIC)

    session, (prompt, request) = Session(tiny, PLAIN, DraftFiles()), request_for(30, 5, 1, 20, 0)
    expected = session.generate(prompt, request).finish().tokens
    broken = tiny.start(prompt, request, Answer(len(prompt)), Drafters(Broken))
    _, sound = session.submit(prompt, request)
    with pytest.raises(InputError, match="1000000"):
        list(tiny.scheduler.chunks(broken))
    tiny.scheduler.run_until(lambda: sound.is_done)
    assert (sound.error, sound.answer.tokens) == (None, expected)


@pytest.mark.parametrize("kernels", ["auto", "llama"])
def test_a_model_is_safe_in_threads(kernels):
    model = api.Model(
        write_model("a.gguf", "llama", weights="Q8_0"), engine=Engine(kernels=kernels, threads=1)
    )
    session, gate = model.session(dynamic="d.lkc"), threading.Barrier(4)

    def answer(seed, wait=gate.wait):
        wait()
        generation = session.generate(
            "abcabc", max_tokens=80, sampling=Sampling(seed=seed, ignore_eos=True)
        )
        tokens = [chunk.token for chunk in generation]
        session.save()
        return tokens

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(answer, range(8)))
    assert together == [answer(seed, lambda: None) for seed in range(8)]
    assert {len(tokens) for tokens in together} == {80}
    assert Cache(model.path.with_name("d.lkc")).learned.history.lengths[:, 1].sum() == 16 * 80


def test_answers_read_in_turns_share_one_slot_cheaply(monkeypatch):
    engine = Engine(ctx_size=512, threads=1, kernels="llama")
    model = LoadedModel(write_model("a.gguf", "llama", weights="Q8_0"), engine)
    session, fed = Session(model, PLAIN, DraftFiles()), []
    requests = [request_for(0, 100, seed, 90, 0) for seed in (1, 2)]
    expected = [session.generate(*request).finish().tokens for request in requests]
    run = model.runner.run
    monkeypatch.setattr(
        model.runner, "run", lambda parts, *_: fed.append(len(parts[0].tokens)) or run(parts)
    )
    first, second = (session.generate(*request) for request in requests)
    for _ in range(80):
        next(first.chunks)
    for _ in zip(second, first, strict=False):
        pass
    assert [first.finish().tokens, second.finish().tokens] == expected
    assert sum(fed) < 4 * 190
    assert max(fed) < 100


def test_a_finished_request_frees_its_sampler(tiny):
    _, sequence = Session(tiny, PLAIN, DraftFiles()).submit(*request_for(3, 5, 1, 4, 0))
    sampler = weakref.ref(sequence._sampler)
    tiny.scheduler.run_until(lambda: sequence.is_done)
    assert sampler() is None


def test_a_requests_context_does_not_depend_on_others(tiny, monkeypatch):
    monkeypatch.setattr("lookup_cli.engine.loaded_model.DEFAULT_CONTEXT", 256)
    tiny.engine = Engine(threads=1)
    assert [tiny.reserve(size, 10) for size in (5, 400, 5)] == [256, 512, 256]


def test_drafts_are_priced_by_the_load(tiny):
    curve = tiny.cost_curve()  # Eight tokens cost two plain steps.
    costs = [curve.seconds(0, 4, *load) for load in ((1, 0), (4, 0), (4, 64))]
    alone, shared, beside_a_prompt = (seconds[3] / seconds[0] for seconds in costs)
    assert 1 < alone < shared < beside_a_prompt == pytest.approx(4)
