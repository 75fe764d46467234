"""`bench`, and the comparisons of `stats`. Nothing here depends on a time."""

from pathlib import Path

import numpy as np

from lookup_cli.cli.report import comparisons as plots
from lookup_cli.jobs.bench import loops
from tests.rig.prompts import REPETITIVE


def test_bench_runs_every_contender(lookup, model_path):
    Path("prompts.txt").write_text(f"{REPETITIVE}\r\n\r\nThe capital of France\r\nunused\r\n")
    flags = ("bench", "-m", model_path, "-f", "prompts.txt", "--no-chat", "--limit", 2)
    result = lookup(*flags, "-n", 34, "--json").json
    rows = {row["name"]: row for row in result["results"]}
    assert list(rows) == [
        "plain (control)",
        "auto",
        "ngram-cache",
        "prompt-lookup",
        "llama-cpp-python",
    ]
    assert (result["n_prompts"], result["looping"][0]) == (2, 1)
    assert rows.pop("plain (control)")["tokens_per_step"] == 1
    assert all(row["tokens_per_step"] > 1.2 for row in rows.values())
    assert [row["n_identical"] for row in rows.values()][:3] == [2, 2, 2]
    assert "2 of 2" in lookup(*flags, "-n", 2, "--no-peer", "--spec-type", "auto").out


def test_loops():
    assert loops([*range(50), *[1, 2, 3] * 12])
    assert loops([*range(40)] * 2)
    assert not loops([*[1, 2, 3] * 12, *range(50)])


def test_compare_ends_with_advice_that_can_be_pasted(lookup, model_path, samples):
    flags = ("stats", "-m", model_path, "-f", samples / "log.jsonl")
    result = lookup(*flags, "--compare", "--json").json
    assert {row["name"] for row in result["compare"]} == {"auto", "ngram-cache", "prompt-lookup"}
    for row in result["compare"]:
        assert (
            lookup(*flags, *row["flags"].split(), "--json").json["modelled_speedup"]
            == row["modelled_speedup"]
        )
    assert "too few" in result["advice"] and "Use " not in result["advice"]
    Path("longer.jsonl").write_text((samples / "log.jsonl").read_text() * 9)
    flags = (*flags[:-1], "longer.jsonl", "--compare")
    assert (
        lookup(*flags)
        .out.splitlines()[-1]
        .startswith(f"Use {lookup(*flags, '--json').json['flags']},")
    )


def test_compare_says_when_its_figure_is_a_rough_one(lookup):
    def notes(num_tokens, *flags):
        Path("a.tokens").write_text(str([n % 7 for n in range(num_tokens)]))
        outcome = lookup("stats", "-f", "a.tokens", "--compare", *flags)
        return outcome.out + outcome.err

    assert "too few" in notes(50)
    assert "--verify-cost measured" in notes(50)
    assert not any(word in notes(2000, "--verify-cost", 0.1) for word in ("too few", "measured"))


def test_a_plot_and_a_measured_cost(lookup, model_path, samples):
    flags = ("stats", "-m", model_path, "-f", samples / "log.jsonl", "--json")
    measured = lookup(*flags, "--verify-cost", "measured", "--plot", "a.png").json
    assert measured["modelled_speedup"] != lookup(*flags).json["modelled_speedup"]
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    lookup(*flags, "--plot", "a.doc").assert_refused("--plot", ".png", status=2)


def test_a_reference_is_drafted_from(lookup, model_path):
    flags = (
        "generate",
        "-m",
        model_path,
        "-p",
        "Once upon a time",
        "--temp",
        0,
        "-n",
        60,
        "--json",
    )
    first = lookup(*flags).json
    Path("last.txt").write_text("Once upon a time" + first["text"])
    second = lookup(*flags, "--reference", "last.txt").json
    assert second["tokens"] == first["tokens"]
    assert second["sources"]["reference"]["n_accept"] > 30
    assert [path.name for path in Path().iterdir()] == ["last.txt"]


def test_comparisons_say_what_the_caches_brought(lookup, model_path, samples):
    lookup("create", "-m", model_path, "-f", samples / "corpus.txt", "-lcs", "a.lkc")
    flags = ("stats", "-m", model_path, "-f", samples / "replay.txt", "--spec-type", "auto")
    result = lookup(*flags, "--compare", "-lcs", "a.lkc", "--json").json
    alone = lookup(*flags, "--json").json["modelled_speedup"]
    assert [row["name"] for row in result["compare"]] == ["auto", "auto, without -lcs"]
    assert result["brought"]["with"] > result["brought"]["without"] == alone
    assert "-lcs changed the speed by +" in lookup(*flags, "--compare", "-lcs", "a.lkc").out
    assert lookup(*flags, "--compare", "--json").json["brought"] is None
    assert "\nauto  " in lookup(*flags[:-2]).out


def test_bench_adds_a_row_without_the_references(lookup, model_path):
    flags = ("-m", model_path, "-p", "Once upon a time", "--temp", 0, "-n", 24)
    Path("last.txt").write_text("Once upon a time" + lookup(*flags).out)
    line = (
        "bench",
        *flags,
        "--no-chat",
        "--no-peer",
        "--spec-type",
        "auto",
        "--reference",
        "last.txt",
    )
    _, helped, alone = lookup(*line, "--json").json["results"]
    assert alone["name"] == "auto, without --reference"
    assert helped["tokens_per_step"] > 2 * alone["tokens_per_step"]
    assert "--reference changed the speed by" in lookup(*line, "-n", 2).out


def test_the_plot_covers_the_table_and_shows_no_share_of_nothing(lookup, monkeypatch):
    figures, draw = [], plots.draw_lengths
    monkeypatch.setattr(
        plots, "draw_lengths", lambda *args: figures.append(draw(*args)) or figures[0]
    )
    np.save("a.npy", np.arange(50))
    rows = lookup("stats", "-f", "a.npy", "--compare", "--plot", "a.svg", "--json").json["compare"]
    lines = {line.get_label(): line for line in figures[0].axes[0].lines}
    assert all(row["n_draft"] in lines[row["name"]].get_xdata() for row in rows)
    assert np.isnan(lines["ngram-cache"].get_ydata()).all()


def test_the_peer_is_left_out_where_it_would_sample_otherwise(lookup, model_path):
    flags = ("-p", "a b a b", "-n", 2, "--spec-type", "none", "--repeat-last-n", 9, "--json")
    outcome = lookup("bench", "-m", model_path, *flags)
    assert "not run with --repeat-last-n" in outcome.err
    assert [row["name"] for row in outcome.json["results"]] == ["plain (control)", "none"]
