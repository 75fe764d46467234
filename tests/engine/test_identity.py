"""With the real model, drafting changes the number of steps and nothing else."""

import functools
import itertools
from dataclasses import replace

import pytest

from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.llama.settings import Sampling
from lookup_cli.spec.catalog import METHODS
from lookup_cli.spec.settings import DraftFiles, Speculation
from tests.rig.prompts import CODE, PROMPTS, REPETITIVE

GREEDY = Sampling(temperature=0)
# Heads have test_heads.py.
DRAFTERS = [name for name, method in METHODS.items() if name != "none" and not method.head]


@pytest.fixture(scope="module")
def answer(model, k_quant_path):
    @functools.cache
    def generate(spec_type, prompt, max_tokens, sampling=GREEDY, stop=(), length=None):
        speculation = Speculation(spec_type=spec_type, draft_n_max=length)
        if speculation.uses_draft_model:
            speculation = replace(speculation, draft_model=str(k_quant_path), draft_p_min=0.2)
        session = Session(model, speculation, DraftFiles())
        request = Request(
            prompt=prompt.encode(), max_tokens=max_tokens, sampling=sampling, stop=stop
        )
        return session.generate(request).finish()

    return generate


def same_as_plain(answer, spec_type, *args, **options):
    drafted = answer(spec_type, *args, **options)
    plain = answer("none", *args, **options)
    assert (drafted.tokens, drafted.text, drafted.stop_reason) == (
        plain.tokens,
        plain.text,
        plain.stop_reason,
    )
    figures = drafted.figures
    assert figures.num_accepted <= figures.num_drafted
    assert figures.num_accepted + figures.num_steps - len(drafted.tokens) in (0, 1)
    return drafted


@pytest.mark.parametrize("spec_type", DRAFTERS)
def test_twenty_prompts(answer, spec_type):
    samplings = itertools.cycle([GREEDY, Sampling(seed=7)])
    answers = [same_as_plain(answer, spec_type, prompt, 16, next(samplings)) for prompt in PROMPTS]
    assert sum(each.figures.num_accepted > 0 for each in answers) >= 5
    assert any(each.figures.num_accepted < each.figures.num_drafted for each in answers)


@pytest.mark.parametrize("spec_type", DRAFTERS)
@pytest.mark.parametrize("max_tokens", [0, 1, 2, 3, 7])
def test_n_is_never_exceeded(answer, spec_type, max_tokens):
    result = same_as_plain(answer, spec_type, REPETITIVE, max_tokens, length=16)
    assert (len(result.tokens), result.stop_reason) == (max_tokens, "length")


@pytest.mark.parametrize("spec_type", DRAFTERS)
def test_an_end_token_inside_a_draft(answer, spec_type):
    turn = "<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\n"
    prompt = (turn + "Hello there, friend!<|im_end|>\n") * 4 + turn
    result = same_as_plain(answer, spec_type, prompt, 40, length=16)
    assert (result.text, result.stop_reason) == ("Hello there, friend!", "eos")
    assert result.figures.num_accepted > 0


@pytest.mark.parametrize("spec_type", DRAFTERS)
@pytest.mark.parametrize(
    ("stop", "max_tokens", "text"),
    [(" five", 30, " three four"), ("ur fi", 30, " three fo"), ("six", 4, " three four five ")],
)
def test_a_stop_string_inside_a_draft(answer, spec_type, stop, max_tokens, text):
    result = same_as_plain(
        answer, spec_type, REPETITIVE, max_tokens, stop=("never", stop), length=16
    )
    assert (result.text, result.stop_reason) == (text, "stop")


@pytest.mark.parametrize("spec_type", DRAFTERS)
def test_penalties(answer, spec_type):
    sampling = Sampling(
        temperature=0, repeat_penalty=1.5, presence_penalty=0.1, frequency_penalty=0.1
    )
    assert (
        same_as_plain(answer, spec_type, CODE, 30, sampling).tokens
        != answer("none", CODE, 30).tokens
    )


@pytest.mark.parametrize(
    "narrowed", [{"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}, {"temperature": 1e-4}], ids=str
)
def test_each_sampler_takes_effect(answer, narrowed):
    wide = {"temperature": 3.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "seed": 1}
    greedy = answer("none", PROMPTS[4], 8).tokens
    assert answer("none", PROMPTS[4], 8, Sampling(**wide)).tokens != greedy
    assert answer("none", PROMPTS[4], 8, Sampling(**wide | narrowed)).tokens == greedy
