"""A request's tokens are the same alone and among others."""

import functools
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cache_formats.cache import Cache
from cache_formats.support.errors import InputError
from lookup_cli import api
from lookup_cli.base.drafts import Draft, Source
from lookup_cli.constraints.structure import Grammar, Schema
from lookup_cli.engine.drafters import DrafterPool
from lookup_cli.engine.events import Finish, Progress, Token
from lookup_cli.engine.generation import MAX_UNREAD_STEPS
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.spec.costs.curve import CostCurve
from lookup_cli.spec.settings import PLAIN, DraftFiles, Speculation
from tests.rig.basics import steady_model
from tests.rig.kernel_rig import needs_kernels
from tests.rig.servers import until
from tests.rig.stepping import greedy, letters, started, stepping
from tests.rig.tiny_models import write_model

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
    "short windows": ("gemma3", {"ubatch_size": 32}),
    "hybrid": ("lfm2", {}),
    "delta rule": ("qwen35", {}),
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
        "copies": st.sampled_from([1, 1, 2, 4]),
        "priority": st.sampled_from([0, 0, -1]),
        "steps_after": st.integers(0, 12),
        "cancels": st.none() | st.none() | st.integers(0, 9),
    }
)


def request_for(shared, own, seed, limit, structure):
    tail = np.random.default_rng(seed).integers(3 + ord("a"), 3 + ord("g"), own).tolist()
    sampling = Sampling(seed=seed, temperature=0.4 * (seed % 3), repeat_penalty=1 + seed % 2 / 9)
    prompt, structure = np.array(OPENING[:shared] + tail, np.int32), STRUCTURES[structure]
    return Request(prompt=prompt, max_tokens=limit, sampling=sampling, structure=structure)


@pytest.fixture(scope="module", params=SETUPS)
def crowd(request, tmp_path_factory):
    """Sessions on one model with a KV cache of 256 cells, and a twin that answers alone."""
    architecture, options = SETUPS[request.param]
    path = write_model(tmp_path_factory.mktemp("models") / "a.gguf", architecture, weights="Q8_0")
    shared, twin = (steady_model(path, Engine(ctx_size=256, threads=1, **options)) for _ in "12")
    speculations = [
        *(Speculation(spec_type=name) for name in ("none", "auto", "ngram-cache")),
        Speculation(spec_type="lookahead", lookahead_ngram=3),
        Speculation(spec_type="draft-model", draft_model=str(path), draft_top_k=2, draft_steps=3),
        Speculation(draft_model=str(path)),
    ]

    @functools.cache
    def alone(*key):
        twin.reserve(0, 0)
        twin.kv.clear()
        return Session(twin, PLAIN, DraftFiles()).generate(request_for(*key)).finish().tokens

    return shared, [Session(shared, choice, DraftFiles()) for choice in speculations], alone


@needs_kernels
@settings(max_examples=12)
@given(st.lists(arrivals, min_size=3, max_size=10))
@pytest.mark.sweep
def test_random_arrivals_cancellations_and_too_small_a_cache(crowd, script):
    model, sessions, alone = crowd
    generations = []
    with stepping(model) as stepper:
        for arrival in script:
            key = [arrival[name] for name in ("shared", "own", "seed", "limit", "structure")]
            request = replace(request_for(*key), priority=arrival["priority"])
            for _ in range(arrival["copies"]):
                generations.append((key, started(sessions[arrival["session"]], request)))
            stepper.run(arrival["steps_after"])
            if arrival["cancels"] is not None:
                key, cancelled = generations.pop(arrival["cancels"] % len(generations))
                tokens = [event.id for event in cancelled.poll() if isinstance(event, Token)]
                cancelled.abort()
                assert tokens == alone(*key)[: len(tokens)]
        stepper.until_done(*(generation for _, generation in generations))
        stepper.run()
    for key, generation in generations:
        assert generation.finish().tokens == alone(*key)
    assert model.kv.num_spare_cells == 256
    assert model.kv.num_spare_ids == model.kv.num_ids


@pytest.fixture
def tiny():
    return steady_model(write_model("a.gguf", "llama"), Engine(ctx_size=256, threads=1))


@needs_kernels
def test_requests_share_steps_and_prefixes_and_are_preempted(tiny):
    session = Session(tiny, PLAIN, DraftFiles())
    with stepping(tiny) as stepper:
        generations = [started(session, request_for(121, 5, seed, 60, 0)) for seed in range(4)]
        stepper.until_done(*generations)
    answers, sizes = [g.finish() for g in generations], list(map(len, stepper.batches))
    assert [len(answer.tokens) for answer in answers] == [60] * 4
    assert [answer.n_evaluated <= 5 for answer in answers] == [False, True, True, True]
    assert max(sizes) == 4
    assert len(sizes) < 150
    assert sizes[sizes.index(4) :].count(4) < 40  # Four whole answers would not fit.


@needs_kernels
def test_equal_requests_in_a_full_cache_all_finish_and_spare_a_bystander(tiny):
    session = Session(tiny, PLAIN, DraftFiles())
    requests = [*[greedy(letters(35, 0), 100)] * 4, greedy(letters(12, 1), 150)]
    expected = [session.generate(request).finish().tokens for request in requests]
    with stepping(tiny) as stepper:
        stepper.until_done(*(generations := [started(session, request) for request in requests]))
    assert [generation.finish().tokens for generation in generations] == expected


def test_a_requests_events(tiny):
    session = Session(tiny, PLAIN, DraftFiles())
    request = greedy(letters(40, 0), 20)
    text = session.generate(request).finish().text
    *progress, finish = events = list(session.generate(replace(request, stop=["\0\0", text[5:8]])))
    assert finish == Finish("stop", text[5:8])
    assert events[0] == Progress(40, 39, 40, events[0].seconds, 0.0)
    assert "".join(token.text for token in progress[1:]) == text.split(text[5:8])[0]


def test_one_requests_failure_touches_no_other(tiny):
    class Broken:
        def sync(self, tokens):
            self.draft = Draft(1)

        def propose(self, limits):
            return self.draft

        def commit(self, tokens, logits):
            self.draft.add(10**6, -1, Source.STATIC)

    session, request = Session(tiny, PLAIN, DraftFiles()), request_for(30, 5, 1, 20, 0)
    expected = session.generate(request).finish().tokens
    broken = session.generate(request, drafters=DrafterPool(Broken))
    with stepping(tiny) as stepper:
        broken.start()
        stepper.until_done(broken, sound := started(session, request))
    with pytest.raises(InputError, match="1000000"):
        broken.finish()
    assert sound.finish().tokens == expected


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
    model = steady_model(write_model("a.gguf", "llama", weights="Q8_0"), engine)
    session, fed = Session(model, PLAIN, DraftFiles()), []
    requests = [greedy(letters(100, seed), 300) for seed in (1, 2)]
    expected = [session.generate(request).finish().tokens for request in requests]
    run = model.runner.run
    monkeypatch.setattr(
        model.runner, "run", lambda parts, *_: fed.append(len(parts[0].tokens)) or run(parts)
    )
    first, second = map(session.generate, requests)
    for _ in zip(first, second, strict=False):
        pass
    assert [first.finish().tokens, second.finish().tokens] == expected
    assert sum(fed) < 4 * 400
    assert max(fed) < 100


def test_a_consumer_that_falls_behind_pauses_only_its_own_request(tiny):
    session, request = Session(tiny, PLAIN, DraftFiles()), greedy(letters(5, 0), 200)
    next(iter(slow := session.generate(request)))
    until(lambda: (tiny.core.num_running, tiny.core.num_waiting) == (0, 1))
    assert tiny.kv.context.num_decoded < MAX_UNREAD_STEPS + 10
    expected = session.generate(request).finish().tokens
    assert not slow.is_done
    assert slow.finish().tokens == expected


def test_a_dropped_generation_is_aborted_and_a_dropped_model_is_freed():
    model = steady_model(write_model("a.gguf", "llama"), Engine(ctx_size=256, threads=1))
    generation = Session(model, PLAIN, DraftFiles()).generate(greedy(letters(5, 0), -1))
    next(iter(generation))
    until(lambda core=model.core: not core.num_running)
    del generation
    until(lambda core=model.core: not core.num_waiting)
    weights = weakref.ref(model.gguf)
    del model
    until(lambda: gc.collect() >= 0 and weights() is None)


def test_a_finished_request_frees_its_sampler(tiny):
    with stepping(tiny) as stepper:
        generation = started(Session(tiny, PLAIN, DraftFiles()), request_for(3, 5, 1, 4, 0))
        sampler = weakref.ref(next(iter(tiny.core._unfinished))._sampler)
        stepper.until_done(generation)
    until(lambda: sampler() is None)


def test_a_requests_context_does_not_depend_on_others(tiny, monkeypatch):
    monkeypatch.setattr("lookup_cli.engine.loaded_model.DEFAULT_CONTEXT", 256)
    tiny.engine = Engine(threads=1)
    assert [tiny.reserve(size, 10) for size in (5, 400, 5)] == [256, 512, 256]


def test_drafts_are_priced_by_the_load():
    curve = CostCurve.guess(0.01, 0.02)
    costs = [curve.seconds(0, 4, *load) for load in ((1, 0), (4, 0), (4, 64))]
    alone, shared, beside_a_prompt = (seconds[3] / seconds[0] for seconds in costs)
    assert 1 < alone < shared < beside_a_prompt == pytest.approx(4)
