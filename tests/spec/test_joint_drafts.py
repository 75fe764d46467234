"""The drafts of a step are planned together, and experts are priced before any step is timed."""

import math
from dataclasses import replace

import numpy as np
import pytest

from lookup_cli.base.drafts import ROOT, Draft
from lookup_cli.engine.session import Session
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.spec.costs.curve import NUM_SIZES, CostCurve
from lookup_cli.spec.costs.model import CostModel
from lookup_cli.spec.costs.passes import Proposed, joint_drafts
from lookup_cli.spec.settings import PLAIN, DraftFiles, Speculation
from tests.rig.basics import steady_model
from tests.rig.kernel_rig import needs_kernels
from tests.rig.stepping import greedy, letters, started, stepping
from tests.rig.tiny_models import Shape, write_model


def in_tiles(size, _is_draft=False):
    """Each eight tokens cost about a plain step, as with AVX-512 VNNI."""
    return 0.06 * math.ceil(size / 8) + 0.001 * size


def test_free_places_go_to_the_likeliest_guesses_of_any_request():
    curve = CostCurve.guess(0.06, 0.07)
    curve.logs[:NUM_SIZES] = np.log([in_tiles(size) for size in range(1, NUM_SIZES + 1)])
    drafts = [[0.3], [0.6, 0.5, 0.1], [0.4], [], [0.2], []]
    proposals = [Proposed(1, probs) for probs in drafts]
    assert joint_drafts(proposals, curve, 0) == [0, 2, 0, 0, 0, 0]
    assert joint_drafts([*proposals, *[Proposed(1, [0.9])] * 2], curve, 0) == [0] * 8
    # A fixed draft stays, and the second tile that it has begun is filled.
    fixed = Proposed(1, [0.1] * 3, is_fixed=True)
    assert joint_drafts([*proposals, fixed], curve, 0) == [1, 3, 1, 0, 1, 0, 3]


def test_a_cut_tree_keeps_its_likeliest_nodes():
    draft = Draft(5)
    for token, parent in enumerate((ROOT, 0, 1, ROOT, 3)):
        draft.add(token, parent, 0)
    draft.probs[:] = 0.5, 0.1, 0.1, 0.4, 0.4
    draft.keep_likeliest(3)
    assert draft.edges() == {(ROOT, 0): 0, (ROOT, 3): 1, (1, 4): 2}


@needs_kernels
@pytest.mark.parametrize(("parallel", "least"), [(2, 1.15), (6, 1.02), (8, 0.98)])
def test_drafts_never_lose_under_load(parallel, least):
    """The curve starts as a straight line, and has to find the tiles by itself."""
    path = write_model("a.gguf", "llama", context=4096)

    def run(speculation):
        model = steady_model(path, Engine(threads=1, parallel=parallel), modelled=in_tiles)
        model.costs.curve.logs = CostCurve.usual().logs
        model.reserve_parallel(parallel)
        session = Session(model, speculation, DraftFiles())
        sampling = Sampling(temperature=0.3, seed=1, ignore_eos=True)
        with stepping(model) as stepper:
            requests = (
                replace(greedy(letters(30, n), 200), sampling=sampling) for n in range(parallel)
            )
            generations = [started(session, request) for request in requests]
            stepper.until_done(*generations)
        seconds = sum(in_tiles(sum(batch)) for batch in stepper.batches)
        return seconds, [generation.finish().tokens for generation in generations]

    (plain, truth), (drafted, found) = run(PLAIN), run(Speculation())
    assert found == truth
    assert plain / drafted >= least


def test_a_first_draft_is_dearer_the_more_of_a_step_goes_to_experts():
    def guess(architecture, inner):
        path = write_model(f"{architecture}-{inner}.gguf", architecture, shape=Shape(inner=inner))
        return CostModel(GgufModel(path, Engine()), Engine(), None).curve.relative(0)[[1, 3, 7]]

    dense, few, many = guess("llama", 128), guess("qwen3moe", 32), guess("qwen3moe", 512)
    assert np.all(dense < few) and np.all(few < many) and np.all(many < [2, 4, 4])
