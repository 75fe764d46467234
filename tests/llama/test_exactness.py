from pathlib import Path

import numpy as np
import pytest

from lookup_cli.base.drafts import ROOT, Draft
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import check_against_plain
from lookup_cli.llama.context import Context
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.native_context import lacks_room_to_rotate
from lookup_cli.llama.settings import Engine, Sampling
from tests.rig.basics import requantized, steady_model
from tests.rig.kernel_rig import needs_kernels
from tests.rig.prompts import CODE, REPETITIVE
from tests.rig.stepping import own_runner, prefilled
from tests.rig.tiny_models import WIDE, Shape, write_model
from tests.rig.weights import TYPES

LLAMA = Engine(kernels="llama")
SIZES = (2, 3, 4, 7, 8, 32, 63, 64)


def differing_sizes(path, engine):
    """Return the batches that differ from single steps, and the context's own verdict."""
    context = Context(GgufModel(path, engine), engine, 512, 4)
    tokens = np.random.default_rng(0).integers(3, 259, 400).tolist()
    context.decode(tokens[:300], range(300), 0)
    alone = [context.decode([tokens[at]], [at], 1)[0].copy() for at in range(300, 364)]
    found = []
    for size in SIZES:
        context.truncate(300)
        together = context.decode(tokens[300 : 300 + size], range(300, 300 + size), size)
        found += [] if np.array_equal(together, alone[:size]) else [size]
    return found, context.exactness


@pytest.mark.parametrize("weights", [name for name in TYPES if name[:3] not in ("IQ1", "IQ2")])
def test_llama_cpps_kernels_are_never_called_exact_where_they_differ(weights):
    path = write_model("tiny.gguf", "llama", shape=WIDE, weights=weights, padding=61)
    differing, verdict = differing_sizes(path, LLAMA)
    assert differing or weights not in ("F16", "Q4_K", "Q6_K")
    assert all(map(verdict.why_inexact, differing))


@needs_kernels
def test_the_verdict_follows_the_tensors():
    def verdict(architecture, weights, **options):
        path = write_model(
            f"{architecture}{weights}", architecture, shape=WIDE, weights=weights, **options
        )
        return differing_sizes(path, LLAMA)

    # These files have no general.file_type.
    differing, plain = verdict("llama", "Q8_0")
    assert (set(differing) - {64}, plain.why_inexact(63)) == (set(), None)
    assert "63 tokens" in plain.why_inexact(64)
    differing, experts = verdict("qwen3moe", "Q8_0")
    assert differing[0] < 64
    assert "ffn_gate_inp in F32" in experts.why_inexact(2)


@needs_kernels
def test_a_real_q4_0_file_has_an_output_layer_that_is_tiled():
    source = write_model("tiny.gguf", "llama", shape=WIDE, padding=61)
    differing, verdict = differing_sizes(requantized(source, Path("q4_0.gguf"), "Q4_0"), LLAMA)
    assert (differing[0], verdict.why_inexact(7)) == (8, None)
    assert "output in Q6_K only with --exact" in verdict.why_inexact(8)


def test_another_processor_is_not_vouched_for(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    _, verdict = differing_sizes(write_model("tiny.gguf", "llama", weights="Q8_0"), Engine())
    assert verdict.why_inexact(1) is None
    assert "this processor" in verdict.why_inexact(2)


def test_check_reports_the_first_difference(model):
    request = Request(prompt=REPETITIVE.encode(), sampling=Sampling(temperature=0))
    found = check_against_plain(
        model, request, model.tokenizer.encode(b" three four nine").tolist()
    )
    assert (found["position"], found["text"], found["plain_text"]) == (2, " nine", " five")
    assert found["logit_gap"] > 1


def test_settings_that_are_not_exact_are_named(lookup, model_path):
    flags = (
        "generate",
        "-m",
        model_path,
        "-p",
        REPETITIVE,
        "-n",
        20,
        "--temp",
        0,
        "--spec-type",
        "ngram-cache",
    )
    assert "--exact" in lookup(*flags, "-fa", "off").err
    assert "--exact" not in lookup(*flags).err
    lookup(*flags, "-fa", "off", "--exact").assert_refused("--exact", "-fa", status=2)


@pytest.mark.parametrize(
    ("flags", "is_exact"),
    [("", True), ("--exact", True), ("--kernels llama", False), ("--kernels llama --exact", True)],
)
def test_a_k_quant(spawn, k_quant_path, flags, is_exact):
    flags += " -n 60 --temp 0 --spec-type ngram-cache --draft 12 --check"
    errors = spawn("-m", k_quant_path, "-p", CODE, *flags.split()).communicate()[1].decode()
    assert ("only with --exact" in errors) != is_exact
    assert "check: identical" in errors if is_exact else "check: " in errors


def test_a_later_turn_is_cut_into_the_same_batches(model_path):
    """Plain decoding leaves one token pending, and an accepted last draft none."""
    model = steady_model(model_path, LLAMA)
    first, new = (model.tokenizer.encode(text.encode()) for text in (REPETITIVE, CODE * 3))
    rows = []
    for num_accepted in (0, 1):
        runner = own_runner(model.gguf, 512, kernels="llama")
        kv = prefilled(runner, first)
        draft = Draft(1)
        draft.size, draft.tokens[0] = num_accepted, 77
        runner.run([kv.stage(draft)])
        kv.keep([0] * num_accepted, [77])
        runner.kv.release(kv)
        kv = prefilled(runner, np.concatenate([first, [77], new]))
        rows.append(runner.run([kv.stage(Draft(0))])[0].logits(ROOT).copy())
    assert np.array_equal(*rows)


@pytest.mark.parametrize(("num_used", "lacks_room"), [(10, False), (11, True)])
def test_a_quantized_cache_runs_where_llama_cpps_graph_would_overflow(num_used, lacks_room):
    shape = Shape(head_size=64, layers=21, experts=16, experts_used=num_used)
    engine = Engine(cache_type_k="q8_0", cache_type_v="q8_0")
    model = GgufModel(write_model("a.gguf", "qwen3moe", shape=shape), engine)
    assert lacks_room_to_rotate(model.weights, engine) == lacks_room
    assert np.isfinite(Context(model, engine, 256, 1).decode([100, 101], range(2), 1)).all()
