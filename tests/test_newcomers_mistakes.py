"""Slips that a new user makes lose nothing, and get a pointer to the fix."""

import json
from pathlib import Path

import numpy as np
import pytest

from cache_formats.dynamic import add_to_dynamic
from cache_formats.identity import Vocabulary
from cache_formats.memory import History, Memory, Run

IDS = np.arange(60, dtype=np.int32)


def test_earlier_runs_are_not_overwritten(lookup):
    learned = Memory(History.of([Run(IDS[:9], IDS[9:])]))
    add_to_dynamic(Path("mine.lkc"), learned, Vocabulary("test", "0" * 64, 60))
    before = Path("mine.lkc").read_bytes()
    np.save("a.npy", IDS)
    lookup("create", "-f", "a.npy", "-lcs", "mine.lkc").assert_refused("mine.lkc", "earlier runs")
    assert lookup("create", "-f", "a.npy", "-lcs", "a.lkc").status == 0
    lookup("merge", "a.lkc", "mine.lkc").assert_refused("mine.lkc", "as an input")
    assert Path("mine.lkc").read_bytes() == before
    assert lookup("merge", "a.lkc", "mine.lkc", "mine.lkc").status == 0


def test_a_log_with_its_own_field_names(lookup):
    Path("log.jsonl").write_text(json.dumps({"question": IDS.tolist(), "reply": IDS.tolist()}))
    line = ("stats", "-f", "log.jsonl", "--field", "reply", "--json")
    without, named = lookup(*line), lookup(*line, "--prompt-field", "question")
    assert ("--prompt-field" in without.err, "--prompt-field" in named.err) == (True, False)
    assert without.json["n_accept"] == 0 < named.json["n_accept"]
    lookup(*line, "--prompt-field", "query").assert_refused("line 1", "'query'")


def test_a_json_array_is_named_as_no_log(lookup, model_path):
    Path("log.json").write_text('[{"prompt": "a b", "completion": "a b"}]')
    errors = lookup("stats", "-m", model_path, "-f", "log.json").err
    assert "log.json is replayed as plain text" in errors
    assert "--compare" in errors


def test_an_example_is_no_schema(lookup, model_path):
    outcome = lookup("generate", "-m", model_path, "-p", "a", "-j", '{"age": "integer"}')
    outcome.assert_refused("-j", "no JSON Schema keyword")


@pytest.mark.parametrize(
    ("line", "fix", "status"),
    [
        ("generate -p a -j s.json", "-jf", 2),
        ("chat", "lookup generate", 2),
        ("generate -p a -m some/model", "-hf", 1),
        ("create src/ -lcs x.lkc", "-f", 2),
    ],
)
def test_the_message_has_the_fix(lookup, line, fix, status):
    Path("s.json").write_text("{}")
    lookup(*line.split()).assert_refused(fix, status=status)
