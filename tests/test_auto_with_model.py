"""`auto` with a draft model: one tree for both, and what its catching up may cost."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import FixedCurve
from tiny_models import write_model

from lookup_cli.base.drafts import Source
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.spec.auto.draft_probs import DraftModelStats
from lookup_cli.spec.costs import measuring
from lookup_cli.spec.draft_files import DraftFiles
from lookup_cli.spec.models import runner as draft_costs
from lookup_cli.spec.settings import PLAIN, Speculation

GREEDY = Sampling(temperature=0, ignore_eos=True)
SHORT = np.arange(100, 110, dtype=np.int32)


@pytest.fixture
def helped(monkeypatch):
    """A model drafts for itself, at the price of a step of 1 and of 8 tokens that is given."""

    def run(seconds, prompt=SHORT, max_tokens=40, path=None):
        monkeypatch.setattr(measuring, "load_curve", lambda _: FixedCurve.guess(0.1, 0.12))
        monkeypatch.setattr(measuring, "quick_curve", lambda *_: FixedCurve.guess(*seconds))
        path = path or write_model("a.gguf", "llama")
        model, speculation = LoadedModel(path, Engine()), Speculation(draft_model=str(path))
        request = Request(prompt=prompt, max_tokens=max_tokens, sampling=GREEDY)
        plain, answer = (
            Session(model, choice, DraftFiles()).generate(request).finish()
            for choice in (PLAIN, speculation)
        )
        assert answer.tokens == plain.tokens
        return answer.figures, model.draft_model(speculation).runner.context.num_decoded

    return run


def test_it_is_asked_only_where_it_pays(helped):
    (cheap, _), (dear, num_read) = helped((0.001, 0.002)), helped((0.2, 0.4))
    assert cheap.accepted_by_source[Source.DRAFT_MODEL] > 0
    assert cheap.num_steps < dear.num_steps
    assert num_read == 0


def test_its_guesses_and_the_ngrams_share_steps(helped, model_path, tokenizer):
    prompt = tokenizer.encode(b"Anna keeps bees in Oslo. Ben keeps goats in Bergen. Anna keeps")
    figures, _ = helped((0.001, 0.002), prompt, path=model_path)
    assert figures.accepted_by_source[Source.DRAFT_MODEL] > 0
    assert figures.accepted_by_source[Source.CONTEXT] > 0
    assert figures.tokens_per_step > 4


def test_a_long_prompt_is_prefilled_only_if_that_is_repaid(helped):
    prompt = np.random.default_rng(0).integers(3, 250, 400, np.int32)
    assert helped((0.001, 0.002), prompt)[1] > 200
    assert helped((0.001, 0.008), prompt, max_tokens=3)[1] == 0
    assert helped((0.002, 0.012), prompt)[1] == 0 < helped((0.002, 0.012))[1]


def test_a_draft_model_that_was_timed_in_a_busy_spell_is_asked_again(monkeypatch):
    curves = itertools.chain(
        [FixedCurve.guess(1, 2)], itertools.repeat(FixedCurve.guess(1e-4, 2e-4))
    )
    monkeypatch.setattr(measuring, "quick_curve", lambda *_: next(curves))
    pace, now = [0.0], [0.0]

    def clock():
        now[0] += pace[0]
        return now[0]

    monkeypatch.setattr(draft_costs, "time", SimpleNamespace(perf_counter=clock))
    model = LoadedModel(path := write_model("a.gguf", "llama"), Engine())
    session = Session(model, Speculation(draft_model=str(path)), DraftFiles())
    request, drafted = Request(prompt=SHORT, max_tokens=20, sampling=Sampling(seed=1)), []
    for pace[0] in (0.0, 0.2):  # The seconds of a step.
        answer = session.generate(request.seeded(offset=len(drafted))).finish()
        drafted.append(answer.figures.drafted_by_source[Source.DRAFT_MODEL])
    assert drafted[0] == 0 < drafted[1]


def test_pauses_between_answers_cause_few_timings(monkeypatch):
    timings, hours = [], itertools.count(0, 3600)
    curve = FixedCurve.guess(1, 2)
    monkeypatch.setattr(measuring, "quick_curve", lambda *_: timings.append(1) or curve)
    monkeypatch.setattr(draft_costs, "time", SimpleNamespace(perf_counter=hours.__next__))
    costs = draft_costs.DraftCosts(None, None, 8, 8)
    costs.measure()
    for _ in range(20):
        costs.refresh()
    assert 1 < len(timings) < 5


def test_a_draft_model_that_did_badly_is_tried_again_within_an_answer():
    stats = DraftModelStats()
    fresh = stats.tokens_per_miss
    for _ in range(2000):
        stats.note(1.0, 0.0)
    for _ in range(100):
        stats.note(0.0, 0.0)
    assert stats.tokens_per_miss > 0.8 * fresh
