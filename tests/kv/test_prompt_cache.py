"""The prompt cache on disk: the same bits as a fresh read, or a miss."""

import errno
import logging
import os
import shutil
import stat
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lookup_cli.api import Model
from lookup_cli.kv import disk as folder
from lookup_cli.kv.entries import NOTHING, Entry
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.spec.settings import Speculation
from tests.rig.kernel_rig import needs_kernels
from tests.rig.prompt_caches import PROMPT, answer, entries, loaded, size_on_disk
from tests.rig.servers import Server
from tests.rig.stepping import greedy, letters, with_logits
from tests.rig.tiny_heads import write_eagle3
from tests.rig.tiny_models import Shape, write_model

pytestmark = needs_kernels
Q8_CACHE = {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}
CASES = {
    "plain": ("llama", {}),
    "q8_0 cache": ("llama", Q8_CACHE),
    "window": ("gemma3", {}),
    "whole windows": ("gemma3", {"ubatch_size": 2048}),
    "experts": ("gpt-oss", {}),
    "hybrid": ("qwen35", {}),
    "convolution": ("lfm2", {}),
    "recurrent": ("mamba", {}),
}


@pytest.fixture
def tiny():
    return write_model("a.gguf", "llama")


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=5)
@given(seed=st.integers(0, 10**6))
def test_restored_logits_are_those_of_a_fresh_read(name, seed):
    """In cells that other texts have used, and beside requests that run meanwhile."""
    (architecture, options), random = CASES[name], np.random.default_rng(seed)
    shutil.rmtree("cache", ignore_errors=True)
    write_model("a.gguf", architecture, shape=Shape(128, 256, head_size=64))
    first = letters(random.integers(150, 330), seed)
    tokens = answer(loaded(**options), first, 70)[1].argmax(axis=1)
    prompts = [
        first,
        np.concatenate([first, tokens, letters(9, 1)], dtype=np.int32),
        np.append(first[: random.integers(64, 140)], letters(30, 2)),
    ]
    restarted, fresh = loaded(**options), loaded(prompt_cache=None, **options)
    restarted.reserve_parallel(4)
    for number in range(3):
        answer(restarted, letters(100 + 90 * number, 3 + number), cache_prompt=False)
    others = [with_logits(restarted, greedy(letters(40, n), 150))[0] for n in (7, 8)]
    found = {number: answer(restarted, prompts[number]) for number in random.permutation(3)}
    for number, (_, rows) in found.items():
        assert np.array_equal(rows, answer(fresh, prompts[number], cache_prompt=False)[1])
    assert found[0][0] >= len(first) - 17
    assert found[1][0] >= len(first) - 17 + 69 * (architecture == "llama")
    assert found[2][0] >= 64 or restarted.kv.kind.has_state
    assert all(len(other.finish().tokens) == 150 for other in others)


def test_chats_share_a_system_prompt_and_a_turn_writes_what_is_new(tiny):
    model, system = loaded(), letters(640, 0)
    answer(model, np.append(system, letters(20, 1)))
    size, before = size_on_disk(), {path: path.stat().st_ino for path in entries()}
    assert answer(loaded(), np.append(system, letters(20, 2)))[0] == 640
    assert size_on_disk() < 1.1 * size
    assert {path: path.stat().st_ino for path in before} == before


@pytest.mark.parametrize("change", [Q8_CACHE, {"kernels": "llama"}, {"flash_attn": "off"}, None])
def test_other_weights_and_settings_miss(tiny, change):
    answer(loaded())
    assert answer(loaded(shutil.copy(tiny, "copy.gguf"), threads=2, ctx_size=1024))[0] == 299
    if change is None:  # One weight changes, in a file of the same name, size and date.
        status, content = tiny.stat(), bytearray(tiny.read_bytes())
        content[-100] ^= 1
        Path("new").write_bytes(content)
        os.utime("new", ns=(status.st_atime_ns, status.st_mtime_ns))
        os.replace("new", tiny)
    assert [answer(loaded(**change or {}))[0] for _ in range(2)] == [0, 299]


def test_a_salt_and_cache_prompt_hold_on_disk(tiny):
    assert answer(loaded(), cache_prompt=False)[0] == len(entries()) == 0
    salts = ["a", None, "b", "a", None]
    assert [answer(loaded(), cache_salt=salt)[0] for salt in salts] == [0, 0, 0, 299, 299]
    assert answer(loaded(), cache_prompt=False)[0] == 0


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35"])
def test_a_damaged_entry_is_a_miss_and_is_written_again(architecture):
    write_model("a.gguf", architecture)
    right, whole = answer(loaded())[1], answer(loaded())[0]
    random = np.random.default_rng(0)
    damages = [
        lambda content: content[: len(content) // 2],
        lambda content: content[:600] + bytes(512) + content[1112:],
        lambda content: content[:8] + b"\2" + content[9:],
        lambda content: entries()[0].read_bytes()[: len(content)] + b"\0",
        lambda _: b"",
    ]
    found = []
    for damage in damages:
        for path in random.choice(entries(), len(entries()) // 2, replace=False):
            path.write_bytes(damage(path.read_bytes()))
        found.append(answer(loaded()))
    assert all(np.array_equal(rows, right) for _, rows in found)
    assert min(num_cached for num_cached, _ in found) < whole
    assert answer(loaded())[0] == whole


def test_the_least_recently_used_go_and_nothing_else(tiny):
    Path("cache/lookup-prompts").mkdir(parents=True)
    foreign = [Path(name) for name in ("cache/notes.kv", "cache/lookup-prompts/notes.tmp")]
    for path in foreign:
        path.write_text("mine")
    for seed in (1, 2, 3, 1, 4, 5, 1, 6, 7, 1, 8, 9):
        answer(loaded(prompt_cache_size="1M"), letters(400, seed))
        assert size_on_disk() <= 1 << 20
    cached = [answer(loaded(), letters(400, seed), 1)[0] for seed in (1, 9, 2)]
    assert cached == [399, 399, 0]
    assert all(path.read_text() == "mine" for path in foreign)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (*entries(), entries()[0].parent)}
    assert modes == {0o600, 0o700}


def test_a_text_larger_than_the_cache_keeps_its_beginning(tiny):
    options, prompt = {"prompt_cache_size": "1M", "ctx_size": 4096}, letters(3000, 0)
    answer(loaded(**options), prompt)
    assert size_on_disk() <= 1 << 20
    assert 1500 < answer(loaded(**options), prompt)[0] < 2100


def test_a_wrong_ledger_or_a_dead_writers_file_does_not_break_the_bound():
    cache, entry = (
        folder.Folder(Path("cache"), 1 << 20),
        Entry(np.zeros(90_000, "B"), *[NOTHING] * 2, 1),
    )
    for number in range(40):
        Path("cache/lookup-prompts/size").write_bytes(bytes(number % 3 * 8))
        Path(f"cache/lookup-prompts/{number:064}.tmp").write_bytes(bytes(50_000))
        cache.write(bytes([number]) * 32, entry, time.time_ns())
        assert size_on_disk() <= 1 << 20
    assert cache.has(bytes([39]) * 32)


def test_a_full_disk_is_one_warning(tiny, monkeypatch, caplog):
    def fill(file, *_):
        file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(folder, "write_entry", fill)
    monkeypatch.setattr(logging.getLogger("lookup"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("lookup"), "propagate", False)
    assert len(answer(loaded())[1]) == 4
    assert [
        message.count("No space left") for message in caplog.messages if "cache" in message
    ] == [1]
    assert {path.name for path in Path("cache/lookup-prompts").iterdir()} <= {"lock", "size"}


def test_a_disk_that_is_slower_than_a_prefill_is_left_and_stalls_no_other(tiny, monkeypatch):
    right, read = answer(loaded())[1], folder.Folder.read
    model, order = loaded(), []

    def slow_read(*arguments):
        if not order:
            order.append(with_logits(model, greedy(letters(9, 1), 5))[0].finish())
        time.sleep(0.6)
        return read(*arguments)

    monkeypatch.setattr(folder.Folder, "read", slow_read)
    num_cached, rows = answer(model)
    assert num_cached < 200 and np.array_equal(rows, right) and len(order[0].tokens) == 5


@pytest.mark.parametrize("head", ["eagle3", "mtp"])
def test_a_head_gets_its_states_back(head):
    write_model("a.gguf", "qwen35", mtp="inside" if head == "mtp" else None)
    draft_model = str(write_eagle3("head.gguf")) if head == "eagle3" else None
    speculation = Speculation(spec_type=f"draft-{head}", draft_model=draft_model)

    def run():
        model = Model("a.gguf", engine=Engine(prompt_cache="cache", threads=1))
        sampling = Sampling(temperature=0, ignore_eos=True)
        result = (
            model.session(speculation)
            .generate(PROMPT.tolist(), max_tokens=60, sampling=sampling)
            .result()
        )
        model._loaded.disk.flush()
        return result["n_prompt_evaluated"], [
            result[k] for k in ("tokens", "n_drafted", "n_accept")
        ]

    (first, fresh), (second, restored) = run(), run()
    assert (first, second) == (300, 17) and restored == fresh and fresh[1] > 50


def test_generate_and_serve_share_a_folder_across_restarts(tiny, spawn):
    flags, text = ("-m", tiny, "--prompt-cache", "cache", "-n", 8, "--temp", 0), "abcde" * 90
    written = spawn("generate", *flags, "-p", text, "--spec-type", "none").communicate()[0]
    with Server(*flags) as server:
        found = server.client.completions.create(model="any", prompt=text)
        server.client.completions.create(model="any", prompt="f" + text)
        assert server.stop()[0] == 0
    assert found.usage.prompt_tokens_details.cached_tokens == 450
    assert found.choices[0].text == written.decode().strip()
    assert answer(loaded(), ("f" + text).encode())[0] == 450  # Of 452, with BOS.


@pytest.mark.parametrize(
    ("flags", "words", "status"),
    [
        (("--prompt-cache", "a.gguf"), "is a file", 1),
        (("--prompt-cache", "a.gguf/b"), "Not a directory", 1),
        (("--prompt-cache", "c", "--prompt-cache-size", "big"), "is not a size", 2),
        (("--prompt-cache-size", "1G"), "give --prompt-cache", 2),
    ],
)
def test_bad_flags(tiny, lookup, flags, words, status):
    outcome = lookup("generate", "-m", tiny, "-p", "a", *flags)
    outcome.assert_refused("--prompt-cache", words, status=status)
