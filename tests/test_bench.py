"""`bench`, and the comparisons of `stats`. Nothing here depends on a time."""

from pathlib import Path

from prompts import REPETITIVE

from lookup_cli.jobs.bench import loops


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
    assert lookup(*flags, "--compare").out.splitlines()[-1].startswith(f"Use {result['flags']},")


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
