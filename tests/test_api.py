import multiprocessing
from pathlib import Path

import llama_cpp
import numpy as np
import pytest

from cache_formats.dynamic import add_to_dynamic
from cache_formats.identity import Vocabulary
from cache_formats.learned import History, Learned, Run
from lookup_cli import api
from tests.rig import oracle
from tests.rig.prompts import REPETITIVE

GREEDY = api.Sampling(temperature=0)


def test_streaming_can_stop_at_any_point(api_model):
    with api_model.session(dynamic="d.lkc") as session:
        chunks = list(session.generate(REPETITIVE, max_tokens=20, sampling=GREEDY))
        abandoned = iter(session.generate("Once upon", max_tokens=9, sampling=GREEDY))
        first = next(abandoned)
        again = session.generate(
            api_model.tokenize(REPETITIVE), max_tokens=20, sampling=GREEDY
        ).result()
        whole = session.generate("Once upon", max_tokens=9, sampling=GREEDY).result()
        assert [chunk.token for chunk in (first, *abandoned)] == whole["tokens"]
    assert (
        "".join(chunk.text for chunk in chunks)
        == again["text"]
        == api_model.detokenize(again["tokens"])
    )
    assert "context" in {chunk.source for chunk in chunks}
    assert api.Cache("d.lkc").followers(api_model.tokenize(" one two"))


def test_caches(api_model, samples):
    made = api.create_cache([samples / "corpus.txt"], "a.lkc", model=api_model.path)
    merged = api.merge_caches(["a.lkc", "a.lkc"], "b.bin")
    assert merged == api.Cache("b.bin").summary()
    assert merged.total_count == 2 * made.total_count
    assert api.Cache("a.lkc").followers(api_model.tokenize(" sign in")) == {
        api_model.tokenize(" to")[0]: 7
    }
    with pytest.raises(api.InputError, match="gone"):
        api.Cache("gone")


def test_the_adapter_drafts_for_llama(model_path):
    drafter, sizes = api.LlamaDrafter(), []

    def counting(ids):
        sizes.append(len(draft := drafter(ids)))
        return draft

    llama = llama_cpp.Llama(str(model_path), draft_model=counting, logits_all=True, verbose=False)
    assert (
        llama(REPETITIVE, max_tokens=16, temperature=0)["choices"][0]["text"]
        == (" three four five six one two" * 3)[:-8]
    )
    assert len(sizes) < 8 < sum(sizes)


def test_fifty_seeds_equal_plain(api_model):
    results = [
        [
            api_model.session(api.Speculation(spec_type=name))
            .generate(
                REPETITIVE, max_tokens=8, sampling=api.Sampling(seed=seed, temperature=1.5, min_p=0)
            )
            .result()
            for seed in range(50)
        ]
        for name in ("auto", "none")
    ]
    assert [r["tokens"] for r in results[0]] == [r["tokens"] for r in results[1]]
    assert len({r["text"] for r in results[0]}) > 10
    assert 0 < sum(r["n_accept"] for r in results[0]) < sum(r["n_drafted"] for r in results[0])


def _save_often(path, token):
    for _ in range(10):
        run = Run(np.full(2, token), np.full(1, token))
        add_to_dynamic(path, Learned(History.of([run])), Vocabulary("test", "0", 100))


@pytest.mark.parametrize("name", ["d.bin", "d.lkc"])
def test_runs_that_end_at_once_are_each_counted_once(name):
    with multiprocessing.get_context("spawn").Pool(3) as pool:
        pool.starmap(
            _save_often, [(Path(name).absolute(), token) for token in (1, 2, 3)], chunksize=1
        )
    assert oracle.read_any(name) == oracle.count(
        [[token] * 3 for token in (1, 2, 3)] * 10, (1, 2, 3, 4)
    )
