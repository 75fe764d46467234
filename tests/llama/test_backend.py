"""Which kernels run, what they leave alone, and what they give back."""

import gc
import os
import subprocess
import sys
from ctypes import byref, c_bool, c_int, c_void_p
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from lookup_cli.kernels.ggml import hook
from lookup_cli.kernels.ggml.library import Device
from lookup_cli.llama import machine
from lookup_cli.llama.context import Context
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.native_context import ggml
from lookup_cli.llama.settings import Engine
from tests.rig.kernel_rig import PRESENT, Rig, needs_kernels
from tests.rig.prompts import REPETITIVE
from tests.rig.tiny_models import WIDE, Shape, write_model

pytestmark = needs_kernels
BESIDE_LLAMA = """
import sys
import numpy as np
from llama_cpp import Llama

def logits(llama):
    llama.reset()
    llama.eval(list(range(100, 180)))
    return llama.scores[:80].copy()

path, options = sys.argv[1], dict(logits_all=True, verbose=False)
earlier = Llama(path, **options)
before = logits(earlier)
from lookup_cli.api import Model
model = Model(path)
print(model.session().generate("abc", max_tokens=4).result()["kernels"])
print(np.array_equal(before, logits(earlier)), np.array_equal(before, logits(Llama(path, **options))))
"""


@pytest.fixture
def generate(lookup):
    path = write_model("tiny.gguf", "llama", weights="Q8_0")
    return lambda *flags: lookup("generate", "-m", path, "-p", "abcabc", "-n", 4, "--json", *flags)


def test_the_choice_is_reported(generate, monkeypatch):
    assert generate().json["kernels"] == generate("--kernels", "own").json["kernels"]
    assert generate().json["kernels"] == PRESENT[-1].name
    assert generate("--kernels", "llama").json["kernels"] == "llama"
    generate("--kernels", "fast").assert_refused("--kernels", "own", status=2)
    monkeypatch.setenv("LOOKUP_ISA", "AVX2")
    assert generate().json["kernels"] == "avx2"
    monkeypatch.setenv("LOOKUP_ISA", "sse")
    generate().assert_refused("LOOKUP_ISA", "avx512-vnni", status=2)


@pytest.mark.parametrize(
    ("name", "value", "cause", "says_why"),
    [
        ("lookup_cli.llama.backend.self_test", "a trial went wrong", "a trial went wrong", True),
        ("platform.machine", "riscv64", "x86-64", False),
    ],
)
def test_llama_cpps_kernels_step_in(generate, monkeypatch, name, value, cause, says_why):
    monkeypatch.setattr(name, lambda *_: value)
    outcome = generate()
    assert (outcome.json["kernels"], len(outcome.json["tokens"])) == ("llama", 4)
    assert (cause in outcome.err.partition("in place of ours")[2]) == says_why
    generate("--kernels", "own").assert_refused("--kernels own", cause)


def test_a_llama_in_the_same_process_is_untouched():
    path = write_model("tiny.gguf", "llama", shape=WIDE, weights="Q4_K")
    printed = subprocess.check_output([sys.executable, "-c", BESIDE_LLAMA, path], text=True)
    assert printed.split() == [PRESENT[-1].name, "True", "True"]


def test_compiled_code_is_kept_and_damage_is_overcome():
    path = write_model("tiny.gguf", "llama", weights="Q8_0")
    program = (
        "import logging, pathlib; logging.basicConfig(level='INFO')\n"
        "from lookup_cli.llama.gguf_model import Engine, GgufModel\n"
        f"print(GgufModel(pathlib.Path('{path}'), Engine(kernels='own')).backend.name)"
    )

    def compiles():
        options = {"env": {**os.environ, "LOOKUP_CACHE_DIR": "kept"}, "text": True, "check": True}
        done = subprocess.run([sys.executable, "-c", program], capture_output=True, **options)
        return "Compiling" in done.stderr

    assert [compiles(), compiles()] == [True, False]
    for file in Path("kept/machine-code").iterdir():
        file.write_bytes(b"\0" + file.read_bytes()[1:])
    assert [compiles(), compiles()] == [True, False]


@pytest.mark.parametrize("mmap", [True, False])
def test_loading_and_freeing_leaks_nothing(mmap):
    path = write_model("tiny.gguf", "llama", shape=Shape(512, 2048, 8, 8, 64), weights="Q8_0")
    engine, sizes = Engine(mmap=mmap), []
    for _ in range(30):
        Context(GgufModel(path, engine), engine, 256, 1).decode([5, 6], [0, 1], 1)
        sizes.append(psutil.Process().memory_info().rss)
    gc.collect()
    assert sizes[-1] - sizes[9] < 2 * path.stat().st_size


@pytest.fixture
def clock(monkeypatch):
    """Two cores, of which other programs take `load`. This process is idle."""
    clock = SimpleNamespace(now=0.0, busy=0.0, load=0.0)

    def sleep(seconds):
        clock.now, clock.busy = clock.now + seconds, clock.busy + clock.load * seconds

    clock.sleep, clock.monotonic, clock.process_time = sleep, lambda: clock.now, lambda: 0.0
    cores = lambda percpu: [SimpleNamespace(user=clock.busy / 2, system=0.0)] * 2  # noqa: E731
    monkeypatch.setattr(machine, "time", clock)
    monkeypatch.setattr(psutil, "cpu_times", cores)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    return clock


def test_threads_give_way_to_a_busy_program_unless_they_were_chosen(monkeypatch, clock):
    monkeypatch.setattr("lookup_cli.llama.settings.threads_or_cores", lambda *_: 2)
    model = GgufModel(write_model("tiny.gguf", "llama"), Engine())
    contexts = [Context(model, engine, 256, 1) for engine in (Engine(), Engine(threads=2))]
    for place, (clock.load, expected) in enumerate([(0.1, 2), (0.7, 1), (5.0, 1), (0.0, 2)]):
        clock.sleep(1)
        for context in contexts:
            context.decode([5], [place], 1)
        assert [context.threads[0] for context in contexts] == [expected, 2]


def test_a_program_that_ended_before_the_request_takes_no_core(clock):
    cores, clock.load = machine.FreeCores(), 2.0
    clock.sleep(60)
    clock.load = 0.0
    assert cores.count() == 2


def test_bench_prints_the_curve(lookup, model_path):
    flags = ("bench", "--curve", "-m", write_model("tiny.gguf", "llama", weights="Q8_0"), "-d", 100)
    ours, theirs = (lookup(*flags, "--kernels", name, "--json").json for name in ("own", "llama"))
    assert [step["size"] for step in ours["curve"]["steps"]][:4] == [1, 2, 3, 4]
    assert not any(step["inexact"] for step in ours["curve"]["steps"])
    assert [step["size"] for step in theirs["curve"]["steps"] if step["inexact"]] == [64]
    assert "plain steps" in lookup(*flags).out
    lookup(*flags, "-d", 600).assert_refused("-d 600", "512", status=2)
    lookup("bench", "-m", model_path, "-p", REPETITIVE, "-d", 5).assert_refused("--curve", status=2)


def test_an_accelerator_declines_only_our_products():
    """`make test-arm` has a real BLAS library. This device is the CPU's, which takes any product."""
    cpu = Device.from_address(ggml.function("ggml_backend_dev_by_type", c_void_p, c_int)(0))
    rig, rows = Rig(PRESENT[-1]), np.ones((64, 64), np.float32)
    ours, other, inputs = (rig.graph.tensor(0, rows.shape, rows) for _ in range(3))
    rig.pack([ours], [], 1)
    hook.decline_claims(device := Device.from_buffer_copy(cpu))
    supports = ggml.function("ggml_backend_dev_supports_op", c_bool, c_void_p, c_void_p)
    products = [rig.op("mul_mat", weights, inputs).address for weights in (ours, other)]
    assert [supports(byref(device), product) for product in products] == [False, True]
