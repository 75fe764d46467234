"""`create` and `tokenize`, on corpora as people have them."""

import bz2
import gzip
import io
import json
import lzma
import os
from pathlib import Path

import numpy as np
import pytest
from xopen import xopen

from lookup_cli.corpus.text import BLOCK_BYTES
from tests.rig import oracle


def zstd_compressed(content):
    with xopen(file := io.BytesIO(), "wb", format="zst", threads=0) as writer:
        writer.write(content)
    return file.getvalue()


TEXT = 'Café 你好: print("a\\nb")\n\nthe cat sat, and the cat ran <|im_end|> home'


@pytest.fixture
def created(lookup, model_path):
    def create(*args, output="out.bin"):
        assert lookup("create", "-m", model_path, *args, "-lcs", output, "--json").json["n_ngrams"]
        return oracle.read_any(output)

    return create


@pytest.fixture
def counts_of(tokenizer):
    return lambda *texts, orders=(2,): oracle.count(
        [tokenizer.encode_whole(t.encode()) for t in texts], orders
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.txt", TEXT.encode()),
        ("newline.txt", (TEXT + "\n").encode()),
        ("windows.txt", (TEXT + "\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("wide.txt", TEXT.replace("\n", "\r\n").encode("utf-16")),
        ("a.txt.gz", gzip.compress(TEXT.encode()[:9]) + gzip.compress(TEXT.encode()[9:])),
        ("a.xz", lzma.compress(TEXT.encode())),
        ("a.bz2", bz2.compress(TEXT.encode())),
        ("a.zst", zstd_compressed(TEXT.encode())),
        ("text.jsonl", json.dumps({"text": TEXT}).encode()),
        (
            "log.JSONL.gz",
            gzip.compress(
                f"\r\n{json.dumps({'prompt': 'a b c', 'completion': TEXT})}\r\n".encode("utf-16")
            ),
        ),
        (
            "chat.jsonl",
            json.dumps({"messages": [{"role": "assistant", "content": [{"text": TEXT}]}]}).encode(),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_way_to_save_a_text_gives_its_counts(created, counts_of, name, content):
    Path(name).write_bytes(content)
    assert created("-f", name) == counts_of(TEXT)


def test_options_for_reading(created, counts_of):
    Path("raw").write_bytes(b"one\r\ntwo three\\tfour\n")
    assert created("-bf", "raw") == counts_of("one\r\ntwo three\\tfour\n")
    assert created("-f", "raw", "--escape") == counts_of("one\ntwo three\tfour")
    assert created("-p", r"one\ntwo \x41") == counts_of("one\ntwo A")
    Path("old").write_bytes("déjà vu, naïve".encode("cp1252"))
    assert created("-f", "old", "--encoding", "cp1252") == counts_of("déjà vu, naïve")
    Path("a.jsonl").write_text(json.dumps({"reply": {"body": TEXT}}))
    assert created("-f", "a.jsonl", "--field", "reply.body") == counts_of(TEXT)


@pytest.mark.parametrize("offset", range(5))
def test_line_ends_and_escapes_may_straddle_blocks(created, counts_of, offset):
    start = ("word " * BLOCK_BYTES)[: BLOCK_BYTES - offset]
    Path("a").write_bytes((start + "\r\né\\x41\\\\n end\r\n").encode())
    assert created("-f", "a", "-e") == counts_of(start + "\néA\\n end")


def test_standard_input(spawn, model_path, counts_of):
    process = spawn("create", "-m", model_path, "-f", "-", "-lcs", "out.bin")
    process.communicate(gzip.compress(TEXT.encode()))
    assert oracle.read_llama("out.bin") == counts_of(TEXT)


def test_a_folder_honours_gitignore_and_skips_what_is_not_text(lookup, model_path, counts_of):
    files = {
        ".gitignore": b"*.log\r\nbuild/\r\n",
        "a.txt": b"first file of the tree",
        "sub/.gitignore": b"!keep.log\n",
        "sub/keep.log": b"second file of the tree",
        "sub/drop.log": b"ignored by the top",
        "build/b.txt": b"ignored with its folder",
        ".git/config": b"not part of the tree",
        "image.png": b"\x89PNG\0\0\0\rIHDR" + bytes(range(256)),
        "old.txt": b"caf\xe9 au lait",
    }
    for name, content in files.items():
        Path("tree", name).parent.mkdir(parents=True, exist_ok=True)
        Path("tree", name).write_bytes(content)
    os.symlink(".", "tree/loop")
    outcome = lookup("create", "-m", model_path, "-f", "tree", "-lcs", "out.bin", "--json")
    assert outcome.json["skipped"] == {"binary": 1, "ignored": 3, "unreadable": 1}
    assert "old.txt: is not valid UTF-8 at byte 3" in outcome.err
    assert "1 binary" in outcome.err
    assert oracle.read_llama("out.bin") == counts_of(
        "first file of the tree", "second file of the tree"
    )


def test_threads_and_memory_do_not_change_the_bytes(created, counts_of):
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{n}" for n in rng.zipf(1.3, size) % 3000) for size in (150_000, 1, 900)]
    for number, text in enumerate(texts):
        Path(f"{number}.txt").write_text(text)
    flags = ("-f", "0.txt", "-f", "1.txt", "-f", "2.txt", "--ngram-max", 4)
    assert created(*flags, "-t", 3, output="a.lkc") == counts_of(*texts, orders=(2, 3, 4))
    created(*flags, "-t", 1, "--memory", "1M", output="b.lkc")
    assert Path("a.lkc").read_bytes() == Path("b.lkc").read_bytes()
    assert sorted(os.listdir()) == ["0.txt", "1.txt", "2.txt", "a.lkc", "b.lkc"]


def test_min_count_prunes_after_counting(lookup):
    Path("a.tokens").write_text("[1, 2, 3, 1, 2, 3,\n1 2 4]")
    assert lookup("create", "-f", "a.tokens", "-lcs", "out", "--min-count", 2).status == 0
    assert oracle.read_llama("out") == {(1, 2): {3: 2}, (2, 3): {1: 2}, (3, 1): {2: 2}}


@pytest.mark.parametrize("name", ["out.npy", "out.tokens"])
def test_token_files_round_trip_without_a_model(lookup, model_path, counts_of, name):
    Path("a.txt").write_text(TEXT)
    assert lookup("tokenize", "-m", model_path, "-f", "a.txt", "-o", name, "--json").json[
        "n_tokens"
    ]
    ids = np.load(name) if name.endswith("npy") else json.loads(Path(name).read_text())
    assert lookup("create", "-f", name, "-lcs", "out.bin").status == 0
    assert oracle.read_llama("out.bin") == oracle.count([ids]) == counts_of(TEXT)


def test_a_long_job_shows_its_progress(lookup, monkeypatch):
    monkeypatch.setattr("lookup_cli.cli.report.progress._FIRST_LINE_SECONDS", 0)
    np.save("a.npy", np.arange(1000))
    assert "Counting: 8.1 kB of 8.1 kB\n" in lookup("create", "-f", "a.npy", "-lcs", "out").err


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("empty.txt", b"\n", ["empty"]),
        ("unmarked.txt", TEXT.encode("utf-16-be"), ["UTF-16", "--encoding"]),
        ("latin.txt", b"a" * 300_000 + b"\xe9 b", ["byte 300000", "--encoding"]),
        ("cut.gz", gzip.compress(TEXT.encode())[:-12], ["decompress"]),
        ("cut.zst", zstd_compressed(TEXT.encode())[:-5], ["decompress"]),
        ("a.tokens", b"1 2\n3 4.5", ["line 2", "'4.5'"]),
        ("a.tokens", b"1 2 49152", ["49152", "outside the vocabulary"]),
        ("a.npy", b"not an array", ["not a .npy"]),
        ("a.jsonl", b'{"text": "a b c"}\n{"text": ', ["line 2", "not valid JSON"]),
        ("a.jsonl", b'{"body": "a b c"}', ["line 1", "'body'", "--field"]),
        ("a.jsonl", b'{"text": "\\ud800"}', ["line 1", "not valid Unicode"]),
        ("a.jsonl", b"[" * 100_000, ["line 1", "nested"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_corpus_gets_one_line_and_costs_nothing(lookup, model_path, name, content, words):
    Path(name).write_bytes(content)
    Path("out").write_bytes(old := oracle.llama_bytes({(1, 2): {3: 1}}))
    lookup("create", "-m", model_path, "-f", name, "-lcs", "out").assert_refused(name, *words)
    assert Path("out").read_bytes() == old
    assert sorted(os.listdir()) == sorted([name, "out"])


def test_bad_arrays_and_options(lookup):
    np.save("floats.npy", np.ones(5))
    np.save("ids.npy", np.arange(50))
    Path("cut.npy").write_bytes(Path("ids.npy").read_bytes()[:-8])
    Path("a.txt").write_text(TEXT)
    lookup("create", "-f", "floats.npy", "-lcs", "o").assert_refused("floats.npy", "float64")
    lookup("create", "-f", "cut.npy", "-lcs", "o").assert_refused("cut.npy", "damaged")
    lookup("create", "-f", "gone", "-lcs", "o").assert_refused("gone", "No such file")
    lookup("create", "-f", "a.txt", "-lcs", "o").assert_refused("a.txt", "-m", status=2)
    lookup("create", "-f", "a.txt", "-m", "gone", "-lcs", "no/o").assert_refused(
        "no/o", "cannot write"
    )
    lookup("create", "-f", "ids.npy", "-lcs", "ids.npy").assert_refused("is an input", status=2)
    lookup("create", "-f", "ids.npy", "-lcs", "o", "--ngram-max", 3).assert_refused(
        ".lkc", status=2
    )
    lookup("create", "-f", "ids.npy", "-lcs", "o", "--memory", "lots").assert_refused(
        "--memory", status=2
    )
    lookup("create", "-f", "ids.npy", "-lcs", "o", "--min-count", 9).assert_refused("--min-count")
