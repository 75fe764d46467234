"""Clients of one server learn nothing of each other's text piece by piece."""

import threading
from pathlib import Path

import numpy as np
import pytest

from cache_formats.cache import Cache
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.spec.costs.curve import CostCurve
from lookup_cli.spec.settings import PLAIN, DraftFiles, Speculation
from tests.rig.basics import steady_model
from tests.rig.kernel_rig import needs_kernels
from tests.rig.servers import CHAT, Server, user
from tests.rig.stepping import greedy, letters, started, stepping
from tests.rig.tiny_models import write_model

OPENING, SECRET = letters(90, 0), letters(30, 1)
KINDS = {
    "plain": ("llama", {}),
    "on disk": ("llama", {"prompt_cache": "cache"}),
    "hybrid": ("qwen35", {}),
    "llama.cpp's kernels": ("llama", {"kernels": "llama"}),
}


def session_of(kind="plain", speculation=PLAIN):
    architecture, options = KINDS[kind]
    path = write_model("a.gguf", architecture, weights="Q8_0", context=1024)
    model = steady_model(path, Engine(threads=1, ctx_size=1024, **options), is_server=True)
    return Session(model, speculation, DraftFiles())


def guess(num_right):
    """The opening, so many tokens of the secret, and then wrong ones."""
    return np.concatenate(
        [OPENING, SECRET[:num_right], np.full(30 - num_right, 40 + num_right)], dtype=np.int32
    )


def num_cached(session, prompt, **fields):
    answer = session.generate(greedy(prompt.astype(np.int32), 2, is_apart=True, **fields)).finish()
    return answer.n_prompt - answer.n_evaluated


@needs_kernels
@pytest.mark.parametrize("kind", KINDS)
def test_a_partly_right_guess_reuses_no_more_than_a_wrong_one(kind):
    session = session_of(kind)
    num_cached(session, guess(30))
    num_cached(session, np.append(OPENING, letters(30, 2)))
    # A hybrid has a checkpoint 17 tokens before a prompt's end, which is one more whole piece.
    rights = range(0, 13 if kind == "hybrid" else 29, 4)
    assert {num_cached(session, guess(num_right)) for num_right in rights} == {64}
    answered = np.append(
        guess(30), session.generate(greedy(guess(30), 2, cache_salt="a")).finish().tokens
    )
    assert num_cached(session, np.append(answered, letters(9, 3))) == 121


@needs_kernels
@pytest.mark.parametrize("kind", KINDS)
def test_a_text_that_was_cut_off_is_no_piece_to_guess(kind):
    def cached_with(num_right):
        session = session_of(kind)
        with stepping(session.model) as stepper:
            victim = started(session, greedy(OPENING, 99, is_apart=True, tenant=str(num_right)))
            while len(victim.answer.tokens) < 8:
                stepper.run()
                victim.poll()
            victim.abort()
        prompt = np.append(OPENING, [*victim.answer.tokens[:num_right], 50, 51])
        return num_cached(session, prompt, tenant=str(num_right))

    assert cached_with(0) == cached_with(8) <= len(OPENING)


@needs_kernels
def test_a_request_waits_for_no_part_of_a_block_that_another_is_reading():
    session, rest = session_of(), letters(300, 5)
    for num_right in (0, 29):
        with stepping(session.model) as stepper:
            prompts = (np.append(guess(count), rest).astype(np.int32) for count in (30, num_right))
            both = [
                started(session, greedy(it, 1, is_apart=True, tenant=str(num_right)))
                for it in prompts
            ]
            stepper.until_done(*both)
        assert both[1].finish().n_evaluated == 420 - 64


def test_a_salt_is_trusted_and_a_tenant_shares_nothing():
    session = session_of()
    for fields in ({"cache_salt": "a"}, {"tenant": "a"}, {"tenant": "b", "cache_salt": "a"}):
        assert num_cached(session, guess(30), **fields) == 0
    assert num_cached(session, guess(20), cache_salt="a") == 110
    assert num_cached(session, guess(20), tenant="a") == 64


def test_drafts_know_nothing_of_other_requests():
    def drafts(prompt, seed=1, **fields):
        sampling = Sampling(seed=seed, ignore_eos=True, temperature=2)
        request = Request(prompt=prompt, max_tokens=40, sampling=sampling, is_apart=True, **fields)
        session.model.costs.curve = CostCurve.guess(0.01, 0.02)  # It learns from all steps' times.
        session.model.costs.curve.observe_prefill = lambda *_: None  # A cached prompt has none.
        figures = session.generate(request).finish().figures
        return figures.num_drafted, figures.num_accepted, figures.num_steps

    session = session_of(speculation=Speculation())
    alone = drafts(OPENING)
    session = session_of(speculation=Speculation())
    drafts(OPENING, seed=2)
    drafts(OPENING, logit_bias={5: 0.001})  # It gives the same answer, which its sender knows.
    assert drafts(OPENING) == alone
    for seed in range(3, 12):  # By now, drafters are wiped and used again.
        drafts(OPENING, seed=seed)
    assert drafts(OPENING) == alone
    assert drafts(OPENING, tenant="other") == alone
    assert drafts(OPENING)[1] > alone[1] + 10  # The very same request gets what it would anyway.


def test_many_salts_wait_for_one_drafter(gate):
    model = LoadedModel(write_model("a.gguf", "llama"), Engine(threads=1))
    session = Session(model, Speculation(), DraftFiles(), background=True)
    before = threading.active_count()
    for salt in range(30):
        session.generate(greedy(OPENING, 3, cache_salt=str(salt))).finish()
    assert threading.active_count() <= before + 1


def test_keys_are_tenants_and_the_first_has_the_dynamic_cache(model_path):
    def ask(key, messages, **fields):
        body, headers = {"messages": messages, **fields}, {"Authorization": f"Bearer {key}"}
        answer = server.http.post(CHAT, json=body, headers=headers).json()
        return answer["timings"], answer["choices"][0]["message"]

    system = [{"role": "system", "content": "You keep the lockers of a gym, and are brief. " * 5}]
    flags = ("-m", model_path, "-c", 2048, "--temp", 0, "-n", 12, "-lcd", "d.lkc")
    with Server(*flags, "--api-key", "one,two") as server:
        first, said = ask("one", turn := [*system, *user("My locker code is 481516234200")])
        assert ask("two", turn)[0]["cache_n"] == 0
        guesses = ("981516234200", "481519999999", "481516234209")
        counts = {
            ask("two", system + user(f"My locker code is {it}"))[0]["cache_n"] for it in guesses
        }
        assert len(counts) == 1 and 64 < min(counts) < first["prompt_n"] - 16
        following = ask("one", [*turn, said, *user("Thanks.")])[0]
        assert following["cache_n"] >= first["prompt_n"] + first["predicted_n"] - 1
        assert server.stop()[0] == 0
    assert len(Cache(Path("d.lkc")).learned.history.lengths) == 2
