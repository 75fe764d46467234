"""Against llama.cpp's own programs."""

import re
from pathlib import Path

import pytest

from lookup_cli.llama.tokenizer import Tokenizer
from tests.rig import oracle
from tests.rig.basics import ROOT
from tests.rig.tiny_models import write_model

SPECIALS = "<|im_start|>user\nHi <s> there</s> 你好 \\n<|im_end|> <|begin_of_text|>x\n"


@pytest.fixture
def text():
    code = "".join(path.read_text() for path in sorted((ROOT / "lookup_cli/spec").rglob("*.py")))
    assert len(code) > 50_000
    Path("a.txt").write_text((SPECIALS + code + SPECIALS) * 3)
    return "a.txt"


@pytest.mark.parametrize("name", ["smollm", "llama-spm", "llama-bpe"])
def test_create_has_llamas_counts(lookup, peer, vocabulary_path, text, name):
    model = vocabulary_path(name)
    if name != "smollm":  # The peer needs weights, even to tokenize.
        model = write_model("tiny.gguf", "llama", vocabulary=model)
        assert len(Tokenizer.open(model).opening) == 1
    flags = ("-m", model, "-f", text, "--no-escape", "-c", 256, "-ngl", 0, "-lcs")
    peer("llama-lookup-create", *flags, "theirs")
    assert lookup("create", *flags, "ours").status == 0
    assert oracle.read_llama("ours") == oracle.read_llama("theirs")


def test_each_side_merges_the_others_files(lookup, peer, model_path, samples, text):
    lookup("create", "-m", model_path, "-f", text, "-lcs", "ours")
    peer("llama-lookup-create", "-m", model_path, "-f", samples / "corpus.txt", "-lcs", "theirs")
    generate = (
        "-m",
        model_path,
        "-p",
        "one two three one two",
        "-n",
        8,
        "-c",
        256,
        "-lcd",
        "dynamic",
    )
    peer("llama-lookup", *generate)
    assert lookup(*generate).status == 0
    peer("llama-lookup-merge", "ours", "theirs", "dynamic", "ours", "by-them")
    assert lookup("merge", "ours", "theirs", "dynamic", "ours", "by-us").status == 0
    assert oracle.read_llama("by-us") == oracle.read_llama("by-them")


def test_stats_agree_but_for_ties(lookup, peer, model_path, samples, text):
    lookup("create", "-m", model_path, "-f", ROOT / "tests/rig/oracle.py", "-lcs", "static")
    flags = (
        "-m",
        model_path,
        "-f",
        text,
        "--no-escape",
        "-c",
        2000,
        "--spec-draft-n-max",
        8,
        "-lcs",
        "static",
    )
    outputs = (peer("llama-lookup-stats", *flags), lookup("stats", *flags, "--drop-last").out)
    theirs, ours = (dict(re.findall(r"(n_\w+) += (\d+)", output)) for output in outputs)
    assert ours["n_predict"] == theirs["n_predict"]
    for name in ("n_drafted", "n_accept"):
        assert int(ours[name]) == pytest.approx(int(theirs[name]), rel=0.02)
