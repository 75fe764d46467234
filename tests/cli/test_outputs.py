"""No command destroys a file that the user did not mean it to."""

import json
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

from cache_formats.cache import Cache
from cache_formats.dynamic import add_to_dynamic
from cache_formats.identity import Vocabulary
from cache_formats.learned import History, Learned, Run
from lookup_cli import api
from tests.rig import oracle
from tests.rig.tiny_models import write_model

IDS = np.arange(60, dtype=np.int32)
SVG = '<svg xmlns="http://www.w3.org/2000/svg"><text>a drawing of my own</text></svg>'


def learn(name, ids=IDS):
    learned = Learned(History.of([Run(ids[:9], ids[9:])]))
    add_to_dynamic(Path(name), learned, Vocabulary("test", "0" * 64, 200))


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def mode(name):
    return stat.S_IMODE(os.stat(name).st_mode)


@pytest.fixture(autouse=True)
def things(in_empty_folder, lookup):
    os.umask(0o022)
    Path("corp").mkdir()
    Path("corp/a.tokens").write_text("1 2 3 4 5")
    Path("notes.txt").write_text("Do not lose this.")
    Path("notes.tokens").write_text("API tokens, which are words")
    Path("p.svg").write_text(SVG)
    np.save("floats.npy", np.ones(9))
    write_model("model.gguf", "llama")
    for name, ids in (("a", IDS), ("b", IDS + 100)):
        np.save(f"{name}.npy", ids)
        assert lookup("create", "-f", f"{name}.npy", "-lcs", f"{name}.lkc").status == 0


@pytest.mark.parametrize(
    "line",
    [
        "merge a.lkc model.gguf",
        "create -f a.npy -lcs notes.txt",
        "tokenize -f a.npy -o floats.npy",
        "tokenize -f a.npy -o notes.tokens",
        "stats -f a.npy --plot p.svg",
    ],
)
def test_another_kind_of_file_is_replaced_only_by_force(lookup, line):
    before, output = files(), Path(line.split()[-1])
    lookup(*line.split()).assert_refused(output, "--force")
    assert files() == before
    assert lookup(*line.split(), "--force").status == 0
    assert output.read_bytes() != before[output]
    assert lookup(*line.split()).status == 0  # Now it is of its own kind.
    output.write_bytes(b"")
    assert lookup(*line.split()).status == 0


@pytest.mark.parametrize("suffix", ["png", "pdf"])
def test_every_kind_of_plot_is_known_again(lookup, suffix):
    assert [lookup("stats", "-f", "a.npy", "--plot", f"a.{suffix}").status for _ in "12"] == [0, 0]


@pytest.mark.parametrize(
    "line",
    [
        "create -f corp -lcs corp/a.tokens",
        "create -f a.npy -m model.gguf -lcs model.gguf",
        "merge -m model.gguf a.lkc model.gguf",
        "tokenize -f a.npy -o link.npy",
        "stats -m model.gguf -f p.svg --plot p.svg",
    ],
)
def test_an_input_is_never_replaced(lookup, line):
    Path("link.npy").symlink_to("a.npy")
    before = files()
    lookup(*line.split(), "--force").assert_refused(line.split()[-1], "an input", status=2)
    assert files() == before


def test_a_cache_may_lie_in_the_folder_that_it_counts(lookup):
    line = ("create", "-f", "corp", "-lcs", "corp/all.lkc", "--json")
    assert lookup(*line).json["total_count"] == lookup(*line).json["total_count"] == 3


def test_a_forgotten_output_keeps_the_replaced_cache(lookup):
    before = Path("b.lkc").read_bytes()
    assert "b.lkc.bak" in lookup("merge", "a.lkc", "b.lkc").err
    assert lookup("merge", "a.lkc", "b.lkc").err == ""
    assert Path("b.lkc.bak").read_bytes() == before
    assert oracle.read_any(Path("b.lkc")) == oracle.read_any(Path("a.lkc"))
    assert lookup("merge", "a.lkc", "b.lkc.bak", "a.lkc", "--json").json["total_count"] == 116
    assert not Path("a.lkc.bak").exists()


def test_a_backup_replaces_nothing_else(lookup):
    Path("b.lkc.bak").write_text("mine")
    assert "b.lkc.bak2" in lookup("merge", "a.lkc", "b.lkc").err
    assert Path("b.lkc.bak").read_text() == "mine"
    first = Path("b.lkc.bak2").read_bytes()
    assert "b.lkc.bak3" in lookup("merge", "a.lkc", "a.lkc", "b.lkc").err
    assert Path("b.lkc.bak2").read_bytes() == first


@pytest.mark.parametrize("suffix", ["lkc", "bin"])
def test_earlier_runs_are_known_by_content_and_never_lost(lookup, suffix):
    learn(f"mine.{suffix}")
    copy = Path(shutil.copy(f"mine.{suffix}", f"copy.{suffix}"))
    before = copy.read_bytes()
    lookup("create", "-f", "b.npy", "-lcs", copy).assert_refused(copy, "earlier runs")
    lookup("merge", "a.lkc", "b.lkc", copy).assert_refused(copy, "as an input")
    with pytest.raises(api.InputError, match="earlier runs"):
        api.merge_caches(["b.lkc"], copy)
    assert copy.read_bytes() == before
    assert lookup("create", "-f", "b.npy", "-lcs", copy, "--force").status == 0
    assert (Path(f"{copy}.bak").read_bytes(), mode(f"{copy}.bak")) == (before, 0o600)
    assert lookup("merge", "a.lkc", copy).status == 0
    assert Path(f"{copy}.bak").read_bytes() == before


@pytest.mark.parametrize("suffix", ["lkc", "bin"])
def test_a_script_can_merge_growing_histories_again(lookup, suffix):
    line = ("merge", f"one.{suffix}", f"two.{suffix}", f"all.{suffix}", "--json")
    totals = []
    for day in range(3):
        learn(f"one.{suffix}", IDS + day)
        learn(f"two.{suffix}", IDS[::-1] + day)
        totals.append(lookup(*line).json["total_count"])
    assert totals == [460, 920, 1380]
    assert len(list(Path().glob("all.*"))) == 2


def test_a_static_cache_takes_no_runs(lookup):
    assert lookup("merge", "a.lkc", "static.bin").status == 0
    before = files()
    for name in ("a.lkc", "static.bin"):
        line = ("-m", "model.gguf", "-p", "abc", "-n", 2, "-lcd", name)
        lookup(*line).assert_refused(name, "static", "-lcs")
    assert files() == before


def test_a_dynamic_cache_keeps_its_owner(lookup):
    owner, line = os.geteuid() or 1234, ("-m", "model.gguf", "-p", "abc", "-n", 2, "-lcd", "d.lkc")
    assert lookup(*line).status == 0
    os.chown("d.lkc", owner, -1)
    assert lookup(*line).status == 0
    assert (os.stat("d.lkc").st_uid, len(Cache(Path("d.lkc")).learned.history)) == (owner, 12)


def test_another_users_cache_is_not_taken_over(lookup, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.stat("a.lkc").st_uid + 1)
    lookup("-m", "model.gguf", "-p", "a", "-lcd", "a.lkc").assert_refused("another user", "-lcs")


def test_turns_leave_the_context_and_never_the_transcript(piped):
    roles = ("user", "assistant")
    messages = [{"role": roles[n % 2], "content": f"message number {n}"} for n in range(40)]
    Path("chat.json").write_text(json.dumps({"messages": messages}))
    lines = ["/load chat.json", "one more", "/retry", "/save chat.json"]
    assert "dropped the oldest" in piped(lines, "-c", 256, model="model.gguf").err
    saved = json.loads(Path("chat.json").read_text())["messages"]
    assert (saved[:40], saved[40]["content"], len(saved)) == (messages, "one more", 42)


@pytest.mark.parametrize(
    "content",
    [
        [{"name": "Ann", "role": "admin"}],
        [{"name": "Ann", "role": "user"}],
        {"model": "m", "temperature": 0, "messages": [{"role": "user", "content": "Hi"}]},
    ],
)
def test_save_leaves_other_json_alone(piped, content):
    Path("other.json").write_text(json.dumps(content))
    piped(["/save other.json"], model="model.gguf").assert_refused("other.json", "not a saved chat")
    assert json.loads(Path("other.json").read_text()) == content


def test_secrets_are_skipped_and_named_unless_given_by_name(lookup):
    Path("corp/.ssh").mkdir()
    for name in ("corp/.env", "corp/.ssh/id_rsa", "corp/.env.example"):
        Path(name).write_text("abc" if "example" in name else "KEY=zzz")
    line = ("create", "-m", "model.gguf", "-f", "corp", "-lcs", "out.bin", "--json")
    outcome, key = lookup(*line), (3 + ord("z"),) * 2
    assert outcome.json["skipped"] == {"secret": 2}
    assert "corp/.env," in outcome.err and "corp/.ssh," in outcome.err
    assert key not in oracle.read_llama("out.bin")
    lookup(*line, "-f", "corp/.env")
    assert key in oracle.read_llama("out.bin")


@pytest.mark.parametrize(
    ("line", "source"),
    [
        ("create -f corp -lcs out.lkc", "corp/a.tokens"),
        ("create -f . --include *.tokens --exclude notes.* -lcs out.lkc", "corp"),
        ("tokenize -f a.npy -o out.npy", "a.npy"),
        ("merge a.lkc b.lkc out.lkc", "b.lkc"),
    ],
)
def test_an_output_is_no_more_readable_than_its_sources(lookup, line, source):
    output = line.split()[-1]
    assert (lookup(*line.split()).status, mode(output)) == (0, 0o644)
    os.chmod(source, 0o700)
    assert (lookup(*line.split()).status, mode(output)) == (0, 0o600)
