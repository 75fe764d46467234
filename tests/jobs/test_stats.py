import json
from pathlib import Path

import numpy as np
import pytest

from tests.rig import oracle


def write_log(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def test_a_small_case_by_hand(lookup):
    # 1 2 3 1 2 3 take a step each. Then "1 2 3" is drafted twice, and ends in a bonus and a miss.
    Path("a.tokens").write_text("1 2 3 1 2 3 1 2 3 1 2 9")
    result = lookup("stats", "-f", "a.tokens", "--verify-cost", 0.5, "--json").json
    assert (result["n_predict"], result["n_steps"], result["n_drafted"], result["n_accept"]) == (
        12,
        8,
        6,
        4,
    )
    assert result["modelled_speedup"] == pytest.approx(12 / (8 + 0.5 * 6))
    assert result["sources"] == {"context": {"n_drafted": 6, "n_accept": 4}}
    assert result["accepted_lengths"] == [6, 1, 0, 1]


def test_chunks_are_rounded_up_and_the_last_counts_unless_dropped(lookup):
    np.save("a.npy", np.arange(700))
    flags = ("stats", "-f", "a.npy", "--json", "-c")
    assert lookup(*flags, 300).json["n_predict"] == 700
    assert lookup(*flags, 300, "--drop-last").json["n_predict"] == 512
    assert lookup(*flags, 4096, "--spec-type", "none").json["modelled_speedup"] == 1
    lookup(*flags, 4096, "--drop-last").assert_refused("a.npy", "--drop-last")


def test_both_formats_draft_alike_and_no_file_changes(lookup, model_path, samples):
    lookup("create", "-m", model_path, "-f", samples / "corpus.txt", "-lcs", "a.lkc")
    lookup("merge", "a.lkc", "a.bin")
    before = Path("a.bin").read_bytes()
    flags = ("stats", "-m", model_path, "-f", samples / "replay.txt", "--json")
    mapped, flat = (lookup(*flags, "-lcs", name).json["sources"] for name in ("a.lkc", "a.bin"))
    assert mapped == flat
    assert mapped["static"]["n_accept"] > 50
    assert lookup(*flags, "-lcd", "a.bin").json["sources"]["dynamic"]["n_accept"] > 30
    assert lookup(*flags, "-lcd", "new.bin").status == 0
    assert Path("a.bin").read_bytes() == before
    assert not Path("new.bin").exists()


def test_a_log_predicts_completions_only(lookup, model_path, tokenizer):
    text = "The workshop opens at nine and closes at five on every working day."
    ids = tokenizer.encode(text.encode()).tolist()
    turns = [{"role": "user", "content": text}, {"role": "assistant", "content": text}]
    for record in (
        {"prompt": text, "completion": text},
        {"prompt": ids, "completion": ids},
        {"messages": turns},
    ):
        result = lookup(
            "stats", "-m", model_path, "-f", write_log("a.jsonl", [record]), "--json"
        ).json
        assert result["n_predict"] == len(ids)
        assert result["n_accept"] >= len(ids) // 2


def test_thresholds_and_the_least_draft_take_effect(lookup):
    Path("a.tokens").write_text("1 2 3")
    flags = ("stats", "-f", "a.tokens", "--json", "-lcs", oracle.write_llama("s", {(1, 2): {3: 1}}))
    assert lookup(*flags).json["n_drafted"] == 0
    assert lookup(*flags, "--static-min-sample", 1).json["n_drafted"] == 1
    assert lookup(*flags, "--static-min-sample", 1, "--spec-draft-n-min", 2).json["n_drafted"] == 0
