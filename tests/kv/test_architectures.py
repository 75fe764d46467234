"""Rollback on attention, sliding-window, hybrid and recurrent models, with random weights."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lookup_cli.engine.drafters import DrafterPool
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.kernels import survey
from lookup_cli.kernels.ggml import hook
from lookup_cli.kernels.ggml.library import Op
from lookup_cli.kv.kinds import Hybrid, SlidingWindow, kind_of
from lookup_cli.llama import exactness
from lookup_cli.llama.attention_sizes import cell_size
from lookup_cli.llama.context import Context
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.native_context import operations
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.spec.settings import DraftFiles, Speculation
from tests.rig.basics import steady_model
from tests.rig.kernel_rig import needs_kernels
from tests.rig.scripts import PROMPT, Scripted
from tests.rig.tiny_models import ARCHITECTURES, RECURRENT, Shape, write_model

REQUEST = Request(max_tokens=60, sampling=Sampling(seed=1, temperature=0.3, ignore_eos=True))


@pytest.fixture(scope="module", params=[name for name in ARCHITECTURES if name != "gemma2"])
def tiny(request, tmp_path_factory):
    path = write_model(tmp_path_factory.mktemp("models") / "tiny.gguf", request.param)
    model = steady_model(path, Engine(threads=1))
    assert model.gguf.is_recurrent == (request.param in RECURRENT)
    return model


def generate(model, spec_type, prompt=PROMPT, drafter=None):
    session = Session(model, Speculation(spec_type=spec_type), DraftFiles())
    drafters = drafter and DrafterPool(lambda: drafter)
    return session.generate(replace(REQUEST, prompt=prompt), drafters=drafters).finish()


@settings(max_examples=15)
@given(
    script=st.lists(
        st.tuples(st.integers(0, 6), st.sampled_from([0, 1, 20])), min_size=1, max_size=7
    )
)
def test_any_mix_of_accepted_rejected_and_empty_drafts(tiny, script):
    plain = generate(tiny, "none").tokens
    assert len(set(plain)) > 2
    assert generate(tiny, "ngram-cache", drafter=Scripted(plain, script)).tokens == plain


@pytest.mark.parametrize("spec_type", ["auto", "ngram-cache"])
def test_real_drafters_and_a_changed_prompt(tiny, spec_type):
    first = generate(tiny, "none")
    longer = np.array([*PROMPT, *first.tokens, 100], np.int32)
    prompts = (PROMPT, longer, PROMPT[:20], PROMPT[:1])
    drafted = [generate(tiny, spec_type, prompt) for prompt in prompts]
    assert drafted[1].n_evaluated < 20
    assert sum(answer.figures.num_accepted for answer in drafted) > 0
    for prompt, answer in zip(prompts, drafted, strict=True):
        tiny.kv.clear()
        assert generate(tiny, "none", prompt).tokens == answer.tokens


def test_a_prompt_that_differs_near_its_end_is_not_read_again(tiny):
    """As when a template drops the opening of the last turn's reasoning."""
    first = np.tile(PROMPT, 6)
    second = np.array([*first[:-3], *PROMPT[1:9]], np.int32)
    generate(tiny, "auto", first)
    answer = generate(tiny, "auto", second)
    assert answer.n_evaluated < 30
    tiny.kv.clear()
    assert generate(tiny, "none", second).tokens == answer.tokens


@pytest.mark.parametrize(
    ("architecture", "kernels", "num_wrong", "feeds_again"),
    [
        pytest.param("qwen35", "own", 20, False, marks=needs_kernels),
        pytest.param("lfm2", "own", 20, False, marks=needs_kernels),
        ("qwen35", "llama", 1, False),
        ("qwen35", "llama", 20, True),
        ("mamba", "auto", 1, True),
    ],
)
def test_a_hybrid_rolls_back_by_itself_where_it_can(architecture, kernels, num_wrong, feeds_again):
    path = write_model("tiny.gguf", architecture, weights="Q8_0")
    model = steady_model(path, Engine(threads=1, kernels=kernels))
    plain = generate(model, "none").tokens
    answer = generate(model, "ngram-cache", drafter=Scripted(plain, [(2, num_wrong)]))
    assert answer.tokens == plain
    assert (answer.figures.num_refed > 0) == feeds_again


@needs_kernels
@pytest.mark.parametrize("architecture", ["qwen35", "lfm2", "gemma3"])
def test_own_states_and_short_windows_give_the_logits_of_llama_cpps_memory(architecture):
    engine, tokens = Engine(threads=3, ubatch_size=16), np.resize(PROMPT, 600).tolist()
    model = GgufModel(write_model("tiny.gguf", architecture, context=1024), engine)
    kind = kind_of(model, engine, is_draft=False, is_head=False)
    assert kind in (Hybrid, SlidingWindow)

    def logits(context):
        runs = [range(start, start + 12) for start in range(0, len(tokens), 12)]
        rows = (context.decode(tokens[r.start : r.stop], r, 2, [[5]] * 12).copy() for r in runs)
        return np.array(list(rows))

    ours = logits(kind.new_context(model, engine, 1024, 8, False))
    theirs = logits(Context(model, engine, 1024, 8))
    assert np.abs(ours - theirs).max() < 1e-3 * np.abs(theirs).max()


@needs_kernels
@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "mistral4"])
def test_the_header_gives_the_kv_caches_true_size(architecture):
    path = write_model("tiny.gguf", architecture)
    assert cell_size(path) == GgufModel(path, Engine()).backend.cell_size


@needs_kernels
@pytest.mark.parametrize("architecture", ["gemma3n", "mistral4"])
def test_a_trial_shows_unusual_operations_to_be_exact(architecture):
    model = steady_model(write_model("tiny.gguf", architecture, weights="Q8_0"), Engine(threads=1))
    plain = generate(model, "none").tokens
    assert generate(model, "ngram-cache", drafter=Scripted(plain, [(5, 1)])).tokens == plain
    assert model.kv.context.exactness == exactness.EXACT
    assert model.kv.why_one_at_a_time is None


@needs_kernels
def test_a_trial_finds_an_operation_that_is_not_exact(monkeypatch):
    """llama.cpp's attention is such a one, from 64 tokens on."""
    monkeypatch.setattr(exactness, "LLAMA_ATTENTION", exactness.Limit(1, "?", is_certain=False))
    monkeypatch.setattr("lookup_cli.llama.backend.Backend.take_cache", lambda *_: None)
    engine = Engine(threads=1)
    context = Context(GgufModel(write_model("tiny.gguf", "llama"), engine), engine, 256, 1)
    assert context.exactness.is_in_doubt and not context.exactness.keeps_branches


@needs_kernels
@pytest.mark.parametrize("num_snapshots", [0, 7])
def test_our_delta_rule_agrees_with_llama_cpps(monkeypatch, num_snapshots):
    engine, path = Engine(threads=3), write_model("tiny.gguf", "qwen35", shape=Shape(state=48))

    def logits():
        context = Context(GgufModel(path, engine), engine, 256, 2, num_snapshots=num_snapshots)
        rules = (node for node in operations(context.handle) if node.op == Op.GATED_DELTA_NET)
        is_ours = all(map(hook.runs, rules))
        context.decode(PROMPT[:20], range(20), 0)
        return is_ours, context.decode(PROMPT[20:], range(20, len(PROMPT)), 9).copy()

    is_ours, ours = logits()
    monkeypatch.setattr(survey, "delta_net_states", lambda *_: [])
    is_still_ours, theirs = logits()
    assert (is_ours, is_still_ours) == (True, False)
    assert np.abs(ours - theirs).max() < 1e-3 * np.abs(theirs).max()
