"""Folders and files as people have them."""

import io
import os
import tarfile
import zipfile
from pathlib import Path

import pytest

from lookup_cli.corpus import documents, folders

TEXT = "one two three four"


@pytest.fixture
def create(lookup, model_path):
    for name in ("src/a.py", "src/b.py", "src/c.md", "src/deep/d.py", "src/tests/e.py"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(TEXT)
    return lambda *flags: lookup("create", "-m", model_path, "-lcs", "out", "--json", *flags)


def archive(kind):
    if kind == "tar":
        with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as packed:
            packed.add("src")
    else:
        with zipfile.ZipFile(file := io.BytesIO(), "w") as packed:
            packed.writestr("a.txt", TEXT)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.tar.gz", lambda: archive("tar"), ["tar archive", "unpack"]),
        ("a.zip", lambda: archive("zip"), ["zip archive", "unpack"]),
        ("a.pdf", lambda: b"%PDF-1.4\n1 0 obj\n<< >>\nendobj\n", ["PDF", "pdftotext"]),
        ("a.parquet", lambda: b"PAR1\x15\x04\x15\xff\x00PAR1", ["not valid Parquet"]),
    ],
)
def test_a_file_that_is_not_text_is_named(create, lookup, model_path, name, content, words):
    Path(name).write_bytes(content())
    create("-f", name).assert_refused(name, *words)
    lookup("stats", "-m", model_path, "-f", name).assert_refused(name, *words)
    Path(name).rename(f"src/{name}")
    why = "unreadable" if name.endswith(".parquet") else "binary"
    assert create("-f", "src").json["skipped"] == {why: 1}


def test_the_advice_on_an_encoding_is_safe_to_follow(create):
    Path("src/old.txt").write_bytes("café au lait".encode("latin-1"))
    errors = create("-f", "src").err
    assert "src/old.txt" in errors and "save it as UTF-8" in errors and "--encoding" not in errors
    create("-f", "src/old.txt").assert_refused("--encoding")


def test_what_vanishes_or_cannot_be_entered_is_skipped_and_counted(create, monkeypatch):
    scan, rules = os.scandir, folders._rules

    def scan_and_delete(folder):
        entries = list(scan(folder))
        Path("src/a.py").unlink(missing_ok=True)
        return entries

    def locked(folder):  # The tests may run as root, whom no mode stops.
        if folder.name == "deep":
            raise PermissionError(13, "Permission denied")
        return rules(folder)

    monkeypatch.setattr(folders, "os", type("os", (), {"scandir": scan_and_delete}))
    monkeypatch.setattr(folders, "_rules", locked)
    outcome = create("-f", "src")
    assert (outcome.json["n_tokens"], outcome.json["skipped"]) == (12, {"unreadable": 2})
    assert "src/a.py: cannot read" in outcome.err and "src/deep: cannot read" in outcome.err


@pytest.mark.parametrize(
    ("flags", "num_files"),
    [
        ("-f src/a.py src/b.py src/c.md", 3),
        ("-f src/a.py src/b.py src/c.md --exclude *.md", 2),
        ("-f src --include *.py", 4),
        ("-f src --include *.md --include deep/", 2),
        ("-f src --include src/deep/*.py", 1),
        ("-f src --include *.py --exclude tests --exclude a.*", 2),
    ],
)
def test_choosing_files(create, flags, num_files):
    assert create(*flags.split()).json["n_tokens"] == 4 * num_files


def test_a_choice_that_does_nothing_is_refused(create):
    create("-f", "src", "--include", "*.rs").assert_refused("--include", "no file", status=2)
    create("-f", "src/a.py", "--include", "*.py").assert_refused("--include", "folder", status=2)


def test_a_phrase_that_is_too_short_for_a_key(create, lookup, model_path):
    create("-f", "src")
    short = lookup("inspect", "out", "-m", model_path, "--after", "two")
    assert "need two tokens" in short.err and "seen 0" not in short.out
    assert "seen 5 times" in lookup("inspect", "out", "-m", model_path, "--after", "two three").out


def test_a_large_file_is_read_once_as_far_as_it_is_sound(create, monkeypatch):
    Path("src/large.txt").write_bytes(b"one two " * 200_000 + b"caf\xe9")
    opened, read_text = [], documents.read_text
    monkeypatch.setattr(
        documents,
        "read_text",
        lambda file, *rest: opened.append(file.path.name) or read_text(file, *rest),
    )
    outcome = create("-f", "src")
    assert opened.count("large.txt") == 1
    assert "the rest of src/large.txt" in outcome.err
    assert 250_000 < outcome.json["n_tokens"] < 400_000
