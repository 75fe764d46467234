"""Fitting, on modelled GPUs. `make test-gpu` holds it to llama-server's on a real backend."""

import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lookup_cli.llama.gpus.fitting import fit_context, fit_layers
from lookup_cli.llama.gpus.footprint import Footprint, Share
from lookup_cli.llama.gpus.layout import Layout
from tests.rig.tiny_models import write_model

WHOLE, MARGIN = Layout(None, -1), 10
DENSE = {"attn_q.weight": 20, "ffn_up.weight": 30}
SPARSE = {"attn_q.weight": 20, **{f"ffn_{it}_exps.weight": 100 for it in ("up", "gate", "down")}}


def machine(tensors, *free, num_layers=6):
    """A layer's KV cache takes a byte for every 256 cells, and the output 40."""
    names = [f"GPU{number}" for number in range(len(free))]

    def measure(layout, size):
        count = num_layers + 1 if layout.num_layers < 0 else layout.num_layers
        shares = layout.shares or [len(range(n, count, len(free))) for n in range(len(free))]
        homes = ["CPU"] * (num_layers + 1 - count)
        homes += itertools.chain(*([name] * n for name, n in zip(names, shares, strict=True)))
        weights = dict.fromkeys((*names, "CPU"), 0) | {homes[-1]: 40}
        for (layer, home), (name, own) in itertools.product(enumerate(homes[:-1]), tensors.items()):
            matches = (to for it, to in layout.overrides if re.search(it, f"blk.{layer}.{name}"))
            weights[next(matches, home)] += own
        found = [
            Share(
                name, room, homes.count(name), weights[name], homes[:-1].count(name) * size // 256
            )
            for name, room in zip(weights, (*free, 0), strict=True)
        ]
        return Footprint(found[:-1], found[-1], 0, tensors is SPARSE, 0)

    return measure


def fitted(measure):
    return measure(fit_layers(measure, WHOLE, 256, [MARGIN] * 4), 256)


@pytest.mark.parametrize(("free", "size"), [(2000, 32768), (650, 12800), (300, 4096)])
def test_the_context_shrinks_first(free, size):
    assert fit_context(machine(DENSE, free), WHOLE, 4096, 32768, [MARGIN]) == size


@pytest.mark.parametrize(
    ("tensors", "free", "num_layers", "weights"),
    [
        (DENSE, 356, 7, 340),
        (DENSE, 355, 6, 290),
        (DENSE, 49, 0, 0),
        (SPARSE, 175, 6, 140),
        (SPARSE, 176, 7, 160),
        (SPARSE, 600, 7, 560),
        (SPARSE, 700, 7, 660),
    ],
)
def test_experts_leave_before_layers(tensors, free, num_layers, weights):
    (gpu,) = fitted(machine(tensors, free)).gpus
    assert (gpu.num_layers, gpu.weights) == (num_layers, weights)


@given(
    st.sampled_from([DENSE, SPARSE]), st.lists(st.integers(MARGIN, 1200), min_size=1, max_size=3)
)
def test_every_gpu_keeps_its_margin_and_little_room_is_wasted(tensors, free):
    found = fitted(machine(tensors, *free))
    assert min(gpu.left for gpu in found.gpus) >= MARGIN
    if found.cpu.weights:
        assert min(gpu.left for gpu in found.gpus) <= MARGIN + 101


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--device CUDA0", ["--device", "CUDA0", "no GPU"]),
        ("-ot exps=CUDA1", ["-ot", "CUDA1", "no GPU"]),
        ("-ot exps", ["-ot", "REGEX=DEVICE"]),
        ("-ot (exps=CPU", ["-ot", "regular expression"]),
        ("-ts 3:1", ["-ts", "3,1"]),
        ("--fit-target -5", ["--fit-target"]),
        ("--fit maybe", ["--fit", "on, off"]),
    ],
)
def test_bad_placement(lookup, flags, words):
    lookup("-m", write_model("a.gguf", "llama"), "-p", "a", *flags.split()).assert_refused(
        *words, status=2
    )


def test_without_a_gpu_placement_is_named_and_changes_nothing(lookup):
    line = ("-m", write_model("a.gguf", "qwen3moe"), "-p", "abc", "-n", 9, "-s", 1, "--json")
    placed = lookup(*line, "-ngl", 99, "-ncmoe", 1, "-sm", "row", "-ot", "exps=CPU", "-nkvo")
    assert "-ngl, -ot, --n-cpu-moe, -sm, --kv-offload: no effect" in placed.err
    assert placed.json["tokens"] == lookup(*line).json["tokens"]
    assert lookup("serve", "--list-devices").out == "Available devices:\n  (none)\n"
