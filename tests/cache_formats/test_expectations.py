"""The model's logits, kept from one run to the next."""

from pathlib import Path

import numpy as np
import pytest

from cache_formats import learned as expectations
from cache_formats.cache import Cache
from cache_formats.dynamic import add_to_dynamic
from cache_formats.learned import ANY, RECORD, Learned, newest
from lookup_cli.spec.auto import recycling


def records(*pairs):
    return np.array(
        [((ANY, ANY, key), (token, 0, 0, 0), (1, 0, 0, 0)) for key, token in pairs], RECORD
    )


@pytest.fixture
def run(lookup, model_path):
    line = ("-m", model_path, "-p", "Sailors fear the sea because", "-n", 32, "--temp", 0, "--json")
    return lambda cache: lookup(*line, "-lcd", cache)


@pytest.fixture
def first_run(run):
    return run("run.lkc").json


def save(name, expected):
    add_to_dynamic(Path(name), Learned(expected=expected), Cache(Path("run.lkc")).vocabulary)


def test_the_newest_record_of_a_key_stays(monkeypatch):
    monkeypatch.setattr(expectations, "MAX_EXPECTED", 3)
    joined = newest(records((1, 5), (2, 5), (3, 5)), records((2, 6), (4, 6)))
    assert joined.tobytes() == records((3, 5), (2, 6), (4, 6)).tobytes()


def test_a_table_comes_back_as_it_was_and_is_not_saved_twice():
    rng, table = np.random.default_rng(0), recycling.new_expectations(records())
    endings, tokens = (rng.integers(30, size=(500, width), dtype=np.int32) for width in (3, 4))
    recycling.remember(table, endings, tokens, rng.random((500, 4), np.float32))
    restored = recycling.new_expectations(recycling.written(table))
    for name in ("key", "tokens", "probs"):
        assert np.array_equal(restored[name], table[name])
    assert len(recycling.written(table)) > 500
    assert len(recycling.written(restored)) == 0


def test_logits_alone_speed_up_a_later_run_and_survive_a_merge(lookup, run, first_run):
    save("logits.lkc", Cache(Path("run.lkc")).learned.expected)
    assert lookup("merge", "logits.lkc", "merged.lkc").status == 0
    second = run("merged.lkc").json
    assert second["tokens"] == first_run["tokens"]
    assert second["n_steps"] < first_run["n_steps"]
    assert second["sources"]["logits"]["n_accept"] > 0


@pytest.mark.parametrize(("token", "cause"), [(-5, "out of range"), (99999, "99999")])
def test_a_token_that_cannot_be_is_refused(run, first_run, token, cause):
    save("bad.lkc", records((1, token)))
    run("bad.lkc").assert_refused("bad.lkc", cause)
