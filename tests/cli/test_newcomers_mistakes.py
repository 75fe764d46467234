"""Slips that a new user makes lose nothing, and get a pointer to the fix."""

import json
from pathlib import Path

import numpy as np
import pytest

IDS = np.arange(60, dtype=np.int32)


def test_a_log_with_its_own_field_names(lookup):
    Path("log.jsonl").write_text(json.dumps({"question": IDS.tolist(), "reply": IDS.tolist()}))
    line = ("stats", "-f", "log.jsonl", "--field", "reply", "--json")
    without, named = lookup(*line), lookup(*line, "--prompt-field", "question")
    assert ("--prompt-field" in without.err, "--prompt-field" in named.err) == (True, False)
    assert without.json["n_accept"] == 0 < named.json["n_accept"]
    lookup(*line, "--prompt-field", "query").assert_refused("line 1", "'query'")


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
