"""Held locks, full disks and full histories lose nothing, and hold nobody up."""

import io
import os
import shutil
import stat
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from cache_formats.cache import Cache
from cache_formats.dynamic import add_to_dynamic
from cache_formats.identity import Vocabulary
from cache_formats.learned import History, Learned, Run
from lookup_cli.kv import disk as folder
from tests.rig import oracle
from tests.rig.kernel_rig import needs_kernels
from tests.rig.prompt_caches import PROMPT, answer, entries, loaded, size_on_disk
from tests.rig.stepping import letters
from tests.rig.tiny_models import write_model

VOCABULARY = Vocabulary("test", "0" * 64, 200)


def learn(name, *texts):
    runs = [Run(text[:3], text[3:]) for text in texts]
    add_to_dynamic(Path(name), Learned(History.of(runs)), VOCABULARY)


@pytest.mark.parametrize("name", ["d.lkc", "d.bin"])
def test_runs_wait_beside_a_locked_dynamic_cache(monkeypatch, caplog, name):
    for patience in ("_LOCK_SECONDS", "_LOCK_SECONDS_AGAIN"):
        monkeypatch.setattr(f"cache_formats.dynamic.{patience}", 0)
    texts = [letters(20, seed) for seed in range(4)]
    learn(name, texts[0])
    with FileLock(f".{name}.lock"):
        learn(name, texts[1])
        learn(name, texts[2])
    assert f".{name}.lock" in caplog.text
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path().glob(".lookup-run-*")} == {0o600}
    learn(name, texts[3])
    assert oracle.read_any(name) == oracle.count(texts, (1, 2, 3, 4))
    assert sorted(os.listdir()) == [f".{name}.lock", name]


@pytest.mark.parametrize("most", [40, 41, 42, 60, 77])
def test_a_merge_keeps_the_history_that_it_drops_as_counts(lookup, monkeypatch, most):
    monkeypatch.setattr("cache_formats.learned.MAX_HISTORY_TOKENS", most)
    texts = [letters(20, seed) % 4 for seed in range(6)]
    for number, name in enumerate("abc"):
        learn(f"{name}.lkc", *texts[2 * number :][:2])
    assert lookup("merge", "a.lkc", "b.lkc", "c.lkc", "all.lkc").status == 0
    assert len(Cache(Path("all.lkc")).learned.history) == most
    assert oracle.read_any("all.lkc") == oracle.count(texts, (1, 2, 3, 4))


def test_another_tokenizers_dynamic_cache_is_not_to_be_rebuilt(lookup):
    learn("d.lkc", letters(20, 0))
    outcome = lookup("-m", write_model("a.gguf", "llama"), "-p", "a", "-lcd", "d.lkc")
    outcome.assert_refused("d.lkc", "for each tokenizer")
    assert "create" not in outcome.err


def test_a_cache_of_piped_text_is_private(lookup, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"abcabc")))
    model = write_model("a.gguf", "llama")
    assert lookup("create", "-m", model, "-f", "-", "-lcs", "a.lkc").status == 0
    assert stat.S_IMODE(os.stat("a.lkc").st_mode) == 0o600


@needs_kernels
def test_a_fifo_among_the_entries_is_a_miss():
    write_model("a.gguf", "llama")
    _, fresh = answer(loaded())
    (second := entries()[1]).unlink()
    os.mkfifo(second)
    num_cached, rows = answer(loaded())
    assert num_cached < len(PROMPT) - 64 and np.array_equal(rows, fresh) and second.is_file()


@needs_kernels
def test_a_read_that_hangs_is_given_up(monkeypatch, caplog):
    write_model("a.gguf", "llama")
    _, fresh = answer(loaded())
    gate, reads = threading.Event(), []
    monkeypatch.setattr("lookup_cli.base.threads._HANG_SECONDS", 0.2)
    monkeypatch.setattr(folder.Folder, "read", lambda *_: reads.append(1) or (gate.wait() and None))
    model = loaded()
    for _ in range(2):
        num_cached, rows = answer(model)
        assert num_cached == 0 and np.array_equal(rows, fresh)
        model.core.call(model.kv.clear)
    gate.set()
    assert len(reads) == caplog.text.count("a read hangs") == 1


@needs_kernels
def test_a_held_lock_is_named_and_the_prompt_is_still_kept(monkeypatch, caplog):
    write_model("a.gguf", "llama")
    monkeypatch.setattr(folder, "_LOCK_SECONDS", 0.01)
    with FileLock(f"cache/{folder.SUBFOLDER}/lock"):
        answer(loaded())
    assert caplog.text.count(f"{folder.SUBFOLDER}/lock") == 1
    assert answer(loaded())[0] == len(PROMPT) - 1


@needs_kernels
def test_the_prompt_cache_leaves_room_and_evicts_on_a_full_disk(monkeypatch, caplog):
    write_model("a.gguf", "llama")
    answer(model := loaded())
    room = [2 * (one := size_on_disk())]

    def usage(_):
        return shutil._ntuple_diskusage(100 << 20, 0, (16 << 20) + room[0] - size_on_disk())

    monkeypatch.setattr(shutil, "disk_usage", usage)
    for seed in range(1, 6):
        answer(model, letters(300, seed))
        assert one <= size_on_disk() <= room[0]
    assert answer(loaded(), letters(300, 5))[0] == 299
    room[0] = -1 << 20  # Another program has filled the disk.
    answer(model, letters(300, 6))
    assert not entries() and "nearly full" in caplog.text
