"""`auto`: its kernels, and what it does with each source."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cache_formats.cache import Cache
from cache_formats.dynamic import add_to_dynamic
from cache_formats.identity import Vocabulary
from cache_formats.learned import History, Learned, Run
from lookup_cli.base.drafts import ROOT, Source
from lookup_cli.llama.logits import NodeLogits
from lookup_cli.spec.auto import layout
from lookup_cli.spec.auto import logs as token_log
from lookup_cli.spec.auto.drafter import AutoDrafter
from lookup_cli.spec.auto.network import SECOND_ROWS, SHARED_ROWS
from lookup_cli.spec.costs.curve import linear_cost
from lookup_cli.spec.draft_files import open_sources
from lookup_cli.spec.ngram.prompt_lookup import PromptLookupDrafter
from lookup_cli.spec.replay import Recording, replay, replay_limits
from lookup_cli.spec.settings import DraftFiles, Speculation
from lookup_cli.spec.sources import DraftSources
from tests.rig import oracle
from tests.rig.strategies import caches, few_tokens, texts

pytestmark = pytest.mark.kernels

CPU, GPU = replay_limits(linear_cost(0.25)), replay_limits(linear_cost(0.02))
TEXT = np.random.default_rng(0).permutation(5000)[:300].astype(np.int32)
VOCABULARY = Vocabulary("test", "0" * 64, 5000)


def as_array(tokens):
    return np.array(tokens, np.int32)


def replayed(requests, knowledge=None, limits=CPU):
    drafter = AutoDrafter(Speculation(), knowledge or DraftSources())
    return replay(drafter, [Recording(*map(as_array, request)) for request in requests], limits)


@given(texts(max_size=12).filter(len), few_tokens)
def test_evidence_counts_equal_plain_counts(tokens, last):
    drafter = AutoDrafter(Speculation(), DraftSources())
    drafter.sync(as_array(tokens[:12]))
    drafter.commit(as_array([last]), None)
    tokens, position = tokens[:12], drafter.position
    for level, length in enumerate(layout.LEVELS):
        rows = range(1, position.seen[0] + 1)
        found = {
            position.seen[r]: position.evidence[r, level]
            for r in rows
            if position.evidence[r, level]
        }
        assert found == oracle.count([tokens], [length]).get(tuple(tokens[-length:]), {})


@given(texts(), texts())
def test_truncating_a_log_undoes_extending_it(kept, dropped):
    log, expected = (
        token_log.extended(token_log.new_log(), as_array(t)) for t in (kept + dropped, kept)
    )
    token_log.truncate(log, int(expected.size[0]))
    assert np.array_equal(log.latest, expected.latest)
    assert np.array_equal(log.unigrams, expected.unigrams)


@given(texts(), caches(tokens=few_tokens), st.integers(0, 30), st.integers(0, 9), st.integers(1, 4))
def test_a_draft_is_a_tree_within_its_limits(tokens, counts, max_nodes, max_depth, max_branches):
    path = oracle.write_llama("cache", counts)
    drafter = AutoDrafter(Speculation(), open_sources(DraftFiles(path, path), None))
    drafter.sync(as_array(tokens))
    draft = drafter.propose(
        replace(GPU, max_nodes=max_nodes, max_depth=max_depth, max_branches=max_branches)
    )
    depths = {ROOT: 0}
    for node, parent in enumerate(draft.parents[: draft.size].tolist()):
        depths[node] = depths[parent] + 1
    assert len(draft.edges()) == draft.size <= max_nodes
    assert max(depths.values()) <= max_depth
    assert len(set(depths) - set(draft.parents[: draft.size])) <= max_branches


@pytest.mark.parametrize("vocabulary", [1000, 50_000])
def test_random_tokens_draft_next_to_nothing(vocabulary):
    figures = replayed([([], np.random.default_rng(1).integers(0, vocabulary, 4000))])
    assert figures.num_drafted < 10


def test_the_length_follows_the_cost_curve():
    drafter = AutoDrafter(Speculation(), DraftSources())
    drafter.sync(TEXT)
    drafter.commit(TEXT[:40], None)
    dip = np.full(100, 50.0)
    dip[[0, 7]] = 1, 2
    sizes = [
        drafter.propose(replace(CPU, cost=cost)).size
        for cost in (linear_cost(2), dip, CPU.cost, GPU.cost)
    ]
    assert sizes[:2] == [0, 7]
    assert 3 < sizes[2] < sizes[3]


def test_a_copy_resumes_after_an_edit():
    drafter = AutoDrafter(Speculation(), DraftSources())
    drafter.sync(TEXT)
    drafter.commit(as_array([*TEXT[:60], 9999]), None)
    draft = drafter.propose(GPU)
    assert {TEXT[60], TEXT[61]} & {token for parent, token in draft.edges() if parent == ROOT}


def test_each_source_is_drawn_on():
    counts = oracle.count([TEXT] * 9, (1, 2, 3, 4))
    path = oracle.write_llama("cache", counts)
    sources = {
        Source.STATIC: open_sources(DraftFiles(static=path), None),
        Source.DYNAMIC: open_sources(DraftFiles(dynamic=path), None),
        Source.REFERENCE: DraftSources(references=(TEXT,)),
        Source.HISTORY: DraftSources(learned=Learned(History.of([Run(TEXT[:1], TEXT[1:])]))),
    }
    assert replayed([([], TEXT)]).num_accepted == 0
    for source, knowledge in sources.items():
        assert replayed([([], TEXT)], knowledge).accepted_by_source[source] > 150


def test_logits_are_recycled():
    drafter = AutoDrafter(Speculation(), DraftSources())
    logits = np.zeros((1, 500), np.float32)
    logits[0, 77] = 20
    drafter.sync(as_array([1, 2, 3]))
    drafter.commit(as_array([4]), NodeLogits(logits, ROOT))
    drafter.sync(as_array([9, 2, 3]))
    draft = drafter.propose(GPU)
    assert Source(draft.source[draft.edges()[ROOT, 77]]) == Source.LOGITS


def test_backoff_ends_for_a_copy():
    steep = replace(CPU, cost=np.append(1, linear_cost(0.2) + 1.3), plain_seconds=0.01)
    requests = [(TEXT, [*range(6000, 6050), *TEXT[100:]])]
    with_backoff, without = (
        replayed(requests, limits=limits) for limits in (steep, replace(steep, plain_seconds=0))
    )
    assert with_backoff.num_steps <= without.num_steps + 4 < 90  # Four recurring tokens end it.


def test_history_and_weights_last_and_merge(lookup):
    drafter = AutoDrafter(Speculation(), DraftSources())
    replay(drafter, [Recording(TEXT, TEXT)], CPU)
    for name, part in (("a.lkc", TEXT[:150]), ("b.lkc", TEXT[150:])):
        add_to_dynamic(
            Path(name),
            Learned(History.of([Run(part[:1], part[1:])]), drafter.learned().weights),
            VOCABULARY,
        )
    assert lookup("merge", "a.lkc", "b.lkc", "both.lkc").status == 0
    assert Cache(Path("both.lkc")).learned.history.tokens.tolist() == TEXT.tolist()
    assert Path("both.lkc").stat().st_mode & 0o777 == 0o600
    reopened = AutoDrafter(Speculation(), open_sources(DraftFiles(dynamic=Path("both.lkc")), None))
    assert np.array_equal(reopened.weights, drafter.weights)
    assert not np.array_equal(reopened.weights, AutoDrafter(Speculation(), DraftSources()).weights)
    Path("log.jsonl").write_text(json.dumps({"prompt": [], "completion": TEXT.tolist()}))
    result = lookup(
        "stats", "-f", "log.jsonl", "-lcd", "both.lkc", "--spec-type", "auto", "--json"
    ).json
    assert result["sources"]["history"]["n_accept"] > 200


@given(texts(), st.integers(1, 4), st.integers(0, 3))
def test_prompt_lookup_copies_the_earliest_longest_match(tokens, shortest, extra):
    expected = next(
        (
            tokens[start + size : start + size + 4]
            for size in range(shortest + extra, shortest - 1, -1)
            for start in range(len(tokens) - size)
            if tokens[start : start + size] == tokens[-size:]
        ),
        [],
    )
    speculation = Speculation(
        spec_type="prompt-lookup",
        draft_n_max=4,
        prompt_lookup_min=shortest,
        prompt_lookup_max=shortest + extra,
    )
    drafter = PromptLookupDrafter(speculation, DraftSources())
    drafter.sync(as_array(tokens))
    draft = drafter.propose(CPU)
    assert draft.tokens[: draft.size].tolist() == expected


@given(st.lists(st.floats(-30, 30, width=32), min_size=1, max_size=400, unique=True))
def test_top_logits_equal_a_softmax(values):
    logits = np.array([values], np.float32)
    tokens, chances = NodeLogits(logits, ROOT).top([ROOT], 4)
    softmax = np.exp(logits[0] - logits.max()) / np.exp(logits[0] - logits.max()).sum()
    assert chances[0, : len(values)] == pytest.approx(np.sort(softmax)[::-1][:4], abs=0.02)
    assert softmax[tokens[0, 0]] == pytest.approx(softmax.max(), rel=1e-4)


def test_a_first_answer_draws_on_the_common_text(tokenizer):
    answer = tokenizer.encode(b"Here are some tips that can help you get started with your plan.")
    warm = open_sources(DraftFiles(), tokenizer)
    figures = replayed([([1], answer)], warm, GPU)
    assert figures.accepted_by_source[Source.COMMON] == figures.num_accepted >= 3
    assert replayed([([1], answer)], DraftSources(), GPU).num_accepted == 0
    assert not AutoDrafter(Speculation(), warm).learned().history


def test_with_no_match_it_guesses_frequent_tokens_and_one_that_was_passed_over():
    common = as_array([token for other in range(1000, 3000) for token in (other, 7)])
    drafter = AutoDrafter(Speculation(), DraftSources(common=lambda: common))
    logits = np.zeros((1, 500), np.float32)
    logits[0, [4, 77]] = 20
    drafter.sync(as_array([1, 2, 3]))
    drafter.commit(as_array([4]), NodeLogits(logits, ROOT))
    drafter.commit(as_array([5]), None)
    assert {7, 77} <= set(drafter.position.tokens[: drafter.num_candidates])


def test_history_serves_when_stored_weights_no_longer_fit():
    learned = Learned(History.of([Run(TEXT[:1], TEXT[1:])]), {"auto-1": np.ones(9, np.float32)})
    assert replayed([([], TEXT)], DraftSources(learned=learned)).num_accepted > 150


def test_weights_of_the_earlier_shape_are_kept_whole():
    lacking = [*range(SHARED_ROWS - 7, SHARED_ROWS), *range(SECOND_ROWS - 4, SECOND_ROWS)]
    stored = np.random.default_rng(0).normal(0, 0.1, (1251, 64)).astype(np.float32)
    knowledge = DraftSources(learned=Learned(weights={"auto-2": stored.ravel()}))
    weights = AutoDrafter(Speculation(), knowledge).weights
    assert np.array_equal(np.delete(weights, lacking, 0), stored) and not weights[lacking].any()
