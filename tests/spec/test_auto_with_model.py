"""`auto` with a draft model: one tree for both, and what its catching up may cost."""

import numpy as np

from lookup_cli.base.drafts import Source
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.spec.auto.draft_probs import DraftModelStats
from lookup_cli.spec.settings import PLAIN, DraftFiles, Speculation
from tests.rig.basics import steady, steady_model
from tests.rig.tiny_models import write_model

GREEDY = Sampling(temperature=0, ignore_eos=True)
SHORT = np.arange(100, 110, dtype=np.int32)


def helped(seconds, prompt=SHORT, max_tokens=40, path=None, sampling=GREEDY):
    """A model drafts for itself, at the price of a step of 1 and of 8 tokens that is given."""
    path = path or write_model("a.gguf", "llama")
    model = steady_model(path, Engine(), modelled=steady((0.1, 0.12), seconds))
    model.measured_curve()
    speculation = Speculation(draft_model=str(path))
    context = model.draft_model(speculation)[0].kv.context
    request, num_timed = (
        Request(prompt=prompt, max_tokens=max_tokens, sampling=sampling),
        context.num_decoded,
    )
    plain, answer = (
        Session(model, choice, DraftFiles()).generate(request).finish()
        for choice in (PLAIN, speculation)
    )
    assert answer.tokens == plain.tokens
    return answer.figures, context.num_decoded - num_timed


def test_it_is_asked_only_where_it_pays():
    (cheap, _), (dear, num_read) = helped((0.001, 0.002)), helped((0.2, 0.4))
    assert cheap.accepted_by_source[Source.DRAFT_MODEL] > 0
    assert cheap.num_steps < dear.num_steps
    assert num_read == 0


def test_its_guesses_and_the_ngrams_share_steps(model_path, tokenizer):
    prompt = tokenizer.encode(b"Anna keeps bees in Oslo. Ben keeps goats in Bergen. Anna keeps")
    figures, _ = helped((0.001, 0.002), prompt, path=model_path)
    assert figures.accepted_by_source[Source.DRAFT_MODEL] > 0
    assert figures.accepted_by_source[Source.CONTEXT] > 0
    assert figures.tokens_per_step > 4


def test_a_long_prompt_is_prefilled_only_if_that_is_repaid():
    prompt = np.random.default_rng(0).integers(3, 250, 400, np.int32)
    assert helped((0.001, 0.002), prompt)[1] > 200
    assert helped((0.001, 0.008), prompt, max_tokens=3)[1] == 0
    assert helped((0.002, 0.012), prompt)[1] == 0 < helped((0.002, 0.012))[1]


def test_a_draft_model_that_was_timed_in_a_busy_spell_is_asked_again():
    machine = [steady(draft=(1, 2))]
    path = write_model("a.gguf", "llama")
    model = steady_model(path, Engine(), modelled=lambda *given: machine[0](*given))
    session = Session(model, Speculation(draft_model=str(path)), DraftFiles())
    machine[0], drafted = steady(draft=(1e-4, 2e-4)), []
    for seed, length in enumerate((20, 120)):
        request = Request(
            prompt=SHORT, max_tokens=length, sampling=Sampling(seed=seed, ignore_eos=True)
        )
        drafted.append(
            session.generate(request).finish().figures.drafted_by_source[Source.DRAFT_MODEL]
        )
    assert drafted[0] == 0 < drafted[1]


def test_a_draft_model_that_is_too_dear_is_seldom_timed():
    figures, num_read = helped((1, 2), max_tokens=300, sampling=Sampling(seed=1, ignore_eos=True))
    assert 0 < num_read < figures.num_steps


def test_a_draft_model_that_did_badly_is_tried_again_within_an_answer():
    stats = DraftModelStats()
    fresh = stats.tokens_per_miss
    for _ in range(2000):
        stats.note(1.0, 0.0)
    for _ in range(100):
        stats.note(0.0, 0.0)
    assert stats.tokens_per_miss > 0.8 * fresh
