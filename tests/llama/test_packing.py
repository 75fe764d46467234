"""Memory decides how the weights are held, and never the answer."""

import subprocess
import sys

import numpy as np
import pytest

from lookup_cli.engine import loaded_model
from lookup_cli.kernels.graphs import is_quicker_packed
from lookup_cli.llama import backend, packing
from lookup_cli.llama.context import Context
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.native_context import ggml
from lookup_cli.llama.settings import Engine
from tests.rig.basics import steady_model
from tests.rig.kernel_cases import normal
from tests.rig.kernel_rig import PRESENT, Rig, needs_kernels
from tests.rig.tiny_models import WIDE, Shape, write_model
from tests.rig.weights import TYPES, quantized

pytestmark = needs_kernels
PEAK_MEMORY = """
import pathlib, re, sys
from lookup_cli.llama.context import Context, Engine, GgufModel

def kilobytes(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

engine = Engine(packing=sys.argv[3], mmap=sys.argv[4] == "True", threads=2)
for path in sys.argv[1:3]:  # The small model loads all the code.
    before = kilobytes("VmRSS")
    open("/proc/self/clear_refs", "w").write("5")
    model = GgufModel(pathlib.Path(path), engine)
    Context(model, Engine(ubatch_size=2), 256, 1).decode([5, 6], [0, 1], 1)
print(1024 * (kilobytes("VmHWM") - before))
"""


@pytest.fixture
def leave(monkeypatch):
    """Leave so many bytes for the weights."""
    return lambda size: monkeypatch.setattr(backend.Backend, "_room_for_weights", lambda *_: size)


def run(path, **settings):
    engine = Engine(threads=2, **settings)
    model = GgufModel(path, engine)
    context = Context(model, engine, 256, 1)
    logits = context.decode(range(100, 120), range(20), 20).tobytes()
    assert model.backend.name == PRESENT[-1].name
    return model.backend.packing, logits


@pytest.mark.parametrize("architecture", ["llama", "qwen3moe"])
def test_any_memory_and_any_choice_give_the_same_bits(leave, architecture):
    path = write_model("tiny.gguf", architecture, shape=WIDE, weights="IQ2_XS")
    size, (name, expected) = path.stat().st_size, run(path)
    assert name == "wide"
    for choice in ("wide", "compact", "none"):
        for mmap in (True, False):
            assert run(path, packing=choice, mmap=mmap) == (choice, expected)
    for share, name in ((2.5, "wide"), (1.3, "partly wide"), (0.5, "none"), (-1, "none")):
        leave(int(share * size))
        assert run(path) == (name, expected)


def test_a_model_that_hardly_fits_runs_on_our_kernels(lookup, monkeypatch):
    path = write_model("tiny.gguf", "llama", shape=WIDE, weights="Q4_K")
    flags = ("generate", "-m", path, "-p", "abcabc", "-n", 20, "-s", 1, "--json")
    expected = lookup(*flags).json
    monkeypatch.setattr(backend, "free_memory", lambda: 10**6)
    outcome = lookup(*flags, "--kernels", "own")
    assert (outcome.json["tokens"], outcome.json["kernels"]) == (
        expected["tokens"],
        PRESENT[-1].name,
    )
    assert "run from the file" in outcome.err
    lookup(*flags, "--packing", "wide").assert_refused("--packing wide", "GB of memory")


def test_the_choice_is_checked_and_reported(lookup):
    flags = ("bench", "--curve", "-m", write_model("tiny.gguf", "llama", weights="Q8_0"), "-d", 10)
    assert "Packing: none." in lookup(*flags, "--packing", "none").out
    lookup(*flags, "--packing", "tight").assert_refused("--packing", "compact", status=2)
    both = lookup(*flags, "--packing", "none", "--kernels", "llama")
    both.assert_refused("--packing", "--kernels llama", status=2)


@pytest.mark.parametrize(("pays", "name"), [(True, "wide"), (False, "compact")])
def test_a_trial_decides_whether_widening_pays(monkeypatch, pays, name):
    monkeypatch.setattr(packing, "_TRIAL_BYTES", 1 << 16)
    monkeypatch.setattr(packing, "is_quicker_packed", lambda *_: pays)
    assert run(write_model("tiny.gguf", "llama", shape=WIDE, weights="IQ2_XS"))[0] == name


@pytest.mark.parametrize(("seconds", "expected"), [((1, 2), True), ((2, 1), False)])
def test_the_trial_takes_the_quicker_side_and_leaves_the_weights_alone(
    monkeypatch, seconds, expected
):
    times = iter(seconds * 3)
    monkeypatch.setattr("timeit.timeit", lambda run, number: run() or next(times))
    rows, rig = quantized(normal(0, 3, 40, 256), "IQ2_XS"), Rig(PRESENT[-1])
    weights = rig.graph.tensor(TYPES["IQ2_XS"], (3, 40, 256), rows)
    assert is_quicker_packed(ggml, PRESENT[-1], [weights], 2) == expected
    assert not weights.claim and np.array_equal(rig.graph._buffers[0], rows.ravel())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset the peak")
@pytest.mark.parametrize(
    ("choice", "mmap", "most"), [("wide", True, 1.7), ("wide", False, 1.7), ("compact", True, 1.15)]
)
def test_loading_holds_the_model_once(choice, mmap, most):
    """Wide, IQ2_XS takes 1.43 times its size. Held twice, it would take 2.43."""
    small = write_model("small.gguf", "qwen3", shape=WIDE, weights="IQ2_XS")
    shape = Shape(1024, 4096, 4, 2, 64, layers=20)
    large = write_model("large.gguf", "qwen3", shape=shape, weights="IQ2_XS")
    command = [sys.executable, "-c", PEAK_MEMORY, small, large, choice, str(mmap)]
    assert int(subprocess.check_output(command)) < most * large.stat().st_size


def test_the_kv_cache_leaves_room_for_weights_that_run_from_the_file(monkeypatch):
    path = write_model("tiny.gguf", "llama", shape=WIDE, weights="Q4_K", context=1 << 15)
    sizes = {}
    for choice in ("compact", "none"):
        cell_size = GgufModel(path, Engine(packing=choice)).backend.cell_size
        monkeypatch.setattr(loaded_model, "free_memory", lambda size=cell_size: 2 * size << 14)
        sizes[choice] = steady_model(path, Engine(packing=choice), is_server=True).engine.ctx_size
    assert sizes == {"compact": 1 << 14, "none": 1 << 13}
