import os
import resource
from pathlib import Path

import numpy as np
import pytest

from tests.rig import oracle

A = {(1, 2): {3: 2**31 - 2, 4: 1}, (5,): {6: 2}}
B = {(1, 2): {4: 5}, (1, 2, 3, 4): {5: 1}}


@pytest.fixture
def corpus_cache(lookup, model_path, samples):
    assert (
        lookup("create", "-m", model_path, "-f", samples / "corpus.txt", "-lcs", "a.lkc").status
        == 0
    )
    return "a.lkc"


@pytest.mark.parametrize("name", ["a.bin", "a.lkc"])
def test_the_output_may_be_an_input_and_counts_saturate(lookup, name):
    assert lookup("merge", oracle.write_llama("source", A), name).status == 0
    result = lookup("merge", name, oracle.write_llama("b", B), name, name, "--json").json
    assert oracle.read_any(name) == oracle.add(A, B, A)
    assert oracle.read_any(name)[1, 2][3] == 2**31 - 1
    assert (result["n_ngrams"], result["n_entries"], result["bytes"]) == (
        3,
        4,
        os.path.getsize(name),
    )


def test_many_files_merge_in_little_memory(lookup):
    rng = np.random.default_rng(0)
    parts = [oracle.count([rng.integers(0, 60, 2500)], (1, 2, 4)) for _ in range(40)]
    paths = [oracle.write_llama(f"{n}.bin", part) for n, part in enumerate(parts)]
    assert lookup("merge", *paths, "all.bin", "--memory", "1M").status == 0
    assert oracle.read_llama("all.bin") == oracle.add(*parts)


def test_conversion_loses_nothing(lookup, corpus_cache, model_path):
    assert lookup("merge", corpus_cache, "flat", "--json").json["format"] == "llama"
    assert lookup("merge", "flat", "back", "--format", "mapped", "-m", model_path).status == 0
    assert Path("back").read_bytes() == Path(corpus_cache).read_bytes()


def test_long_keys_are_not_dropped_in_silence(lookup):
    np.save("a.npy", np.arange(20))
    lookup("create", "-f", "a.npy", "-lcs", "a.lkc", "--ngram-max", 5)
    lookup("merge", "a.lkc", "a.bin").assert_refused("a.lkc", "keys of 5")


def test_another_tokenizer_is_refused(lookup, corpus_cache, vocabulary_path, model_path):
    other = vocabulary_path("qwen2")
    lookup("stats", "-m", other, "-p", "a b", "-lcs", corpus_cache).assert_refused(
        "SmolLM2", "qwen2"
    )
    lookup("create", "-m", other, "-p", "你好，世界。你好", "-lcs", "b.lkc")
    lookup("merge", corpus_cache, "b.lkc", "c.lkc").assert_refused("b.lkc", "SmolLM2", "qwen2")
    lookup("merge", "b.lkc", "b.bin")
    lookup("stats", "-m", model_path, "-p", "a b", "-lcs", "b.bin").assert_refused(
        "b.bin", "outside"
    )
    lookup("merge", "b.bin", "c.lkc", "-m", model_path).assert_refused("b.bin", "outside")


def test_inspect_shows_text(lookup, corpus_cache, model_path):
    facts = lookup("inspect", corpus_cache, "-m", model_path, "--check", "--json").json
    counts = oracle.read_any(corpus_cache)
    assert facts["n_ngrams"] == len(counts)
    assert facts["top"][0]["count"] == max(max(followers.values()) for followers in counts.values())
    shown = lookup("inspect", corpus_cache, "-m", model_path, "--after", "sign in to your").out
    assert '100.0%  " account"' in shown
    assert "SmolLM2-135M" in shown


def test_inspect_check_finds_damage_that_opening_does_not(lookup, corpus_cache):
    content = bytearray(Path(corpus_cache).read_bytes())
    content[100] ^= 1
    Path("flipped.lkc").write_bytes(content)
    Path("cut.lkc").write_bytes(content[:-9])
    assert lookup("inspect", "flipped.lkc", "--top", 0).status == 0
    lookup("inspect", "flipped.lkc", "--top", 0, "--check").assert_refused("checksum", "byte 64")
    lookup("inspect", "cut.lkc").assert_refused("cut.lkc", f"byte {len(content) - 9}")


@pytest.mark.parametrize("name", ["out.bin", "out.lkc"])
def test_a_full_disk_leaves_the_old_file(spawn, name):
    source = oracle.write_llama("in.bin", oracle.count([np.arange(100_000)]))
    Path(name).write_bytes(old := oracle.llama_bytes({(1, 2): {3: 1}}))
    limit = (1 << 19, 1 << 19)
    process = spawn(
        "merge", source, name, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    )
    errors = process.communicate()[1].decode()
    assert process.returncode == 1
    assert errors.splitlines()[-1] == f"lookup: {name}: cannot write: File too large"
    assert Path(name).read_bytes() == old
    assert sorted(os.listdir()) == ["in.bin", name]
