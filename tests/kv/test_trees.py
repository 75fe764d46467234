"""Verifying a tree equals verifying each of its branches alone."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lookup_cli.base.drafts import ROOT, Draft, Source
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.settings import Engine
from lookup_cli.spec.costs.curve import linear_cost
from lookup_cli.spec.replay import ReplayTarget, decode, replay_limits
from tests.rig.prompts import CODE
from tests.rig.stepping import own_runner, prefilled


@st.composite
def trees(draw, tokens=(0, 1, 2)):
    draft, edges = Draft(12), set()
    for _ in range(draw(st.integers(0, 12))):
        edge = (
            draw(st.just(draft.size - 1) | st.integers(ROOT, draft.size - 1)),
            draw(st.sampled_from(tokens)),
        )
        if edge not in edges:
            edges.add(edge)
            draft.add(edge[1], edge[0], Source.CONTEXT)
    return draft


def paths(draft):
    found = {ROOT: []}
    for (parent, _), node in draft.edges().items():
        found[node] = [*found[parent], node]
    return found


def chain(tokens):
    draft = Draft(len(tokens))
    for token in tokens:
        draft.add(token, draft.size - 1, Source.CONTEXT)
    return draft


class Always:
    def __init__(self, draft):
        self.propose, self.commit = lambda _: draft, lambda *_: None


def first_step(draft, truth):
    target = ReplayTarget(np.array(truth), replay_limits(linear_cost(0)))
    return next(decode(Always(draft), target))


@given(trees(), st.lists(st.integers(0, 2), min_size=1, max_size=8))
def test_a_replay_accepts_the_best_branch(draft, truth):
    branches = [
        first_step(chain(draft.tokens[path]), truth).tokens for path in paths(draft).values()
    ]
    assert first_step(draft, truth).tokens == max(branches, key=len)


@pytest.fixture(scope="module", params=["auto", "llama"])
def runner(request, model_path):
    engine = Engine(kernels=request.param)
    return own_runner(GgufModel(model_path, engine), 256, kernels=request.param)


@pytest.mark.parametrize("grown_in_parts", [False, True])
@settings(max_examples=6)
@given(draft=trees(tokens=(472, 1003, 198)), data=st.data())
def test_live_logits_equal_each_branch_alone(runner, tokenizer, grown_in_parts, draft, data):
    prompt, size = tokenizer.encode(CODE.encode()), draft.size
    kv = prefilled(runner, prompt)
    logits = {}
    for draft.size in sorted({data.draw(st.integers(0, size)), size}) if grown_in_parts else [size]:
        (rows,) = runner.run([kv.stage(draft)])
        logits |= {
            node: rows.logits(node).copy() for node in range(ROOT, draft.size) if node not in logits
        }

    # Keeping any path, on a side branch too, leaves the cache as plain decoding would.
    kept = paths(draft)[data.draw(st.integers(ROOT, size - 1))]
    tokens = [*draft.tokens[kept].tolist(), 5]
    kv.keep(kept, tokens)
    after = runner.run([kv.stage(Draft(0))])[0].logits(ROOT).copy()
    runner.kv.release(kv)

    expected = [(draft.tokens[path].tolist(), logits[node]) for node, path in paths(draft).items()]
    for branch, row in [*expected, (tokens, after)]:
        kv = prefilled(runner, prompt)
        (alone,) = runner.run([kv.stage(chain(branch))])
        runner.kv.release(kv)
        assert np.array_equal(alone.logits(len(branch) - 1), row)
