"""The ngram-cache kernels, against llama.cpp's rules in plain Python."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lookup_cli.base.drafts import Source
from lookup_cli.spec.costs.curve import linear_cost
from lookup_cli.spec.draft_files import open_sources
from lookup_cli.spec.ngram.ngram_cache import NgramCacheDrafter
from lookup_cli.spec.replay import Recording, replay, replay_limits
from lookup_cli.spec.settings import DraftFiles, Speculation
from tests.rig import oracle
from tests.rig.strategies import caches, few_tokens, texts

pytestmark = pytest.mark.kernels

LIMITS = replay_limits(linear_cost(0.25))
samples, percents = st.integers(1, 20), st.integers(0, 100)
by_length = st.tuples(st.tuples(*[st.integers(1, 4)] * 4), st.tuples(*[percents] * 4))
any_thresholds = st.just(oracle.THRESHOLDS) | st.fixed_dictionaries(
    {"context": by_length, "dynamic": by_length, "static": st.tuples(samples, percents)}
)


def make(static=None, dynamic=None, thresholds=oracle.THRESHOLDS, length=5):
    paths = [
        None if c is None else oracle.write_llama(n, c) for n, c in (("s", static), ("d", dynamic))
    ]
    options = {}
    if thresholds is not oracle.THRESHOLDS:
        for name, (sample, percent) in thresholds.items():
            options |= {f"{name}_min_sample": sample, f"{name}_min_percent": percent}
    speculation = Speculation(spec_type="ngram-cache", draft_n_max=length, **options)
    return NgramCacheDrafter(speculation, open_sources(DraftFiles(*paths), None))


def proposal(drafter):
    draft = drafter.propose(LIMITS)
    return [(draft.tokens[n], Source(draft.source[n]).name.lower()) for n in range(draft.size)]


def as_array(tokens):
    return np.array(tokens, np.int32)


@given(
    st.lists(texts(), max_size=3),
    caches((2,), few_tokens),
    caches(tokens=few_tokens),
    any_thresholds,
)
def test_every_draft_equals_the_oracles(requests, static, dynamic, thresholds):
    drafter = make(static, dynamic, thresholds)
    for tokens in requests:
        drafter.sync(as_array([]))
        for end, token in enumerate(tokens, 1):
            drafter.commit(as_array([token]), None)
            assert proposal(drafter) == oracle.draft(tokens[:end], dynamic, static, 5, thresholds)
        dynamic = oracle.add(dynamic, oracle.count([tokens], (1, 2, 3, 4)))


@given(
    st.lists(st.tuples(texts(), texts()), max_size=4),
    caches((2,), few_tokens),
    st.integers(0, 6),
    st.integers(0, 3),
)
def test_the_compiled_replay_equals_the_general_loop(pairs, static, length, min_draft):
    requests = [Recording(as_array(prompt), as_array(completion)) for prompt, completion in pairs]
    fast, general = (
        replay(
            make(static, {}, length=length),
            requests,
            LIMITS,
            min_draft=min_draft,
            compiled=compiled,
        )
        for compiled in (True, False)
    )
    assert replace(fast, draft_seconds=0) == replace(general, draft_seconds=0)


def test_drafts_stay_right_while_the_tables_grow():
    tokens = np.random.default_rng(0).zipf(1.5, 6000).clip(max=500).tolist()
    drafter, dynamic = make(dynamic={}), oracle.count([tokens[:3000]], (1, 2, 3, 4))
    drafter.sync(as_array(tokens[:3000]))
    for end in range(3100, 6000, 97):
        drafter.sync(as_array(tokens[3000:end]))
        assert proposal(drafter) == oracle.draft(tokens[3000:end], dynamic, {}, 5)


@given(texts(), texts())
def test_without_a_dynamic_cache_a_request_leaves_no_trace(first, second):
    drafter = make()
    drafter.sync(as_array(first))
    drafter.sync(as_array(second))
    assert proposal(drafter) == oracle.draft(second, {}, {}, 5)
