"""What `stats` tells a user to do."""

import json
import re
from pathlib import Path

from tests.rig.tiny_models import write_model


def test_stats_sets_auto_beside_llama_cpps_rules_and_ends_with_a_command(
    lookup, model_path, samples
):
    given = "-m", model_path, "-f", samples / "replay.txt"
    assert lookup("create", *given, "-lcs", "my cache.lkc").status == 0
    printed = lookup("stats", *given, "-lcs", "my cache.lkc").out
    rows = dict(re.findall(r"(?m)^((?:auto|llama).*?)  .* ([\d.]+)x$", printed))
    for name, flags in ("auto", ["--spec-type", "auto"]), ("llama.cpp's rules", []):
        for row, more in (name, ["-lcs", "my cache.lkc"]), (f"{name}, without -lcs", []):
            alone = lookup("stats", *given, *flags, *more, "--json").json
            assert rows[row] == f"{alone['modelled_speedup']:.3f}"
    assert printed.startswith("n_draft      = 3\n")
    assert printed.endswith(f"\nlookup serve -m {model_path} -lcs 'my cache.lkc'\n")


def test_stats_says_that_a_batchs_output_has_no_prompts(lookup):
    write_model("a.gguf", "llama")
    Path("in.jsonl").write_text('{"prompt": "abc"}')
    batch = "generate", "-m", "a.gguf", "--batch", "in.jsonl", "-n", 9
    Path("printed.jsonl").write_text(lookup(*batch).out)
    lookup(*batch, "-o", "written.jsonl")
    for name, lacks in ("printed.jsonl", True), ("written.jsonl", False):
        outcome = lookup("stats", "-m", "a.gguf", "-f", name, "--compare")
        assert (
            ("has no 'prompt'" in outcome.err) == ("without their prompts" in outcome.out) == lacks
        )


def test_stats_is_not_flattered_by_a_cache_of_the_same_text(lookup, model_path, samples):
    given = "-m", model_path, "-f", samples / "corpus.txt", "-f", samples / "replay.txt"
    lookup("create", *given, "-lcs", "same.lkc")
    lookup("create", "-m", model_path, "-f", samples / "edit-prompt.txt", "-lcs", "other.lkc")
    same, other = (lookup("stats", *given, "-lcs", it) for it in ("same.lkc", "other.lkc"))
    assert "these very answers" in same.err and "these very answers" not in other.err
    fair = re.search("about .*x", lookup("stats", *given).out)[0]
    assert fair in same.out and fair in lookup("stats", *given, "-lcs", "same.lkc", "--compare").out


def test_holding_out_equals_a_cache_of_the_first_answers_on_the_last(lookup, model_path, samples):
    texts = (samples / "corpus.txt").read_text().split("\n\n")[:4]
    lines = [json.dumps({"completion": f"{it[:200]} Ask at the desk."}) + "\n" for it in texts]
    for name, own in ("all", [*lines, lines[0]]), ("first", lines), ("last", lines[:1]):
        Path(f"{name}.jsonl").write_text("".join(own))
    lookup("create", "-m", model_path, "-f", "first.jsonl", "-lcs", "first.lkc")
    stats = "stats", "-m", model_path, "-f"
    held, split = (
        lookup(*stats, *flags, "--spec-type", "auto", "--json").json
        for flags in (("all.jsonl", "--hold-out"), ("last.jsonl", "-lcs", "first.lkc"))
    )
    assert held["sources"] == split["sources"] and held["sources"]["static"]["n_accept"] > 5
    printed = lookup(*stats, "all.jsonl", "--hold-out").out
    assert "-lcs changed the speed by +" in printed and printed.endswith(" -lcs chats.lkc\n")
    assert lookup(*stats, "last.jsonl", "--hold-out").status == 2
    assert "reads no cache" in lookup(*stats, "all.jsonl", "--hold-out", "--spec-type", "none").err
