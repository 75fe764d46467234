"""Hybrid models, and llama.cpp's kernels, with several texts in turn and at once."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lookup_cli.cli.report import progress
from lookup_cli.engine.drafters import DrafterPool
from lookup_cli.engine.events import Progress
from lookup_cli.engine.session import Session
from lookup_cli.kv import kinds as recurrent
from lookup_cli.llama.settings import Engine
from lookup_cli.spec.costs.curve import CostCurve
from lookup_cli.spec.costs.passes import Proposed, even_drafts
from lookup_cli.spec.settings import PLAIN, DraftFiles, Speculation
from tests.rig.basics import steady_model
from tests.rig.kernel_rig import needs_kernels
from tests.rig.scripts import Scripted
from tests.rig.stepping import greedy, letters, started, stepping, with_logits
from tests.rig.tiny_models import RECURRENT, write_model

pytestmark = needs_kernels


def loaded(architecture, parallel=1, is_server=False, **options):
    if not (path := Path(f"{architecture}.gguf")).exists():
        write_model(path, architecture, context=4096, weights="Q8_0")
    model = steady_model(
        path, Engine(**{"threads": 1, "ctx_size": 4096} | options), is_server=is_server
    )
    model.reserve_parallel(parallel)
    return model


def text(count, seed):
    return bytes((letters(count, seed) - 3).tolist()).decode()


def three_chats(model, *, drops_reasoning):
    """Return the tokens that were reused, and each request with its answer."""
    session, system = Session(model, Speculation(), DraftFiles()), text(300, 0)
    chats, reused, asked = [[{"role": "system", "content": system}] for _ in range(3)], 0, []
    for number in range(12):
        chat = chats[number % 3]
        chat.append({"role": "user", "content": text(40, 1 + number)})
        title = [{"role": "user", "content": f"{text(80, 99)} {chat[-1]['content']}"}]
        for messages in (chat, title):
            generation = session.generate(greedy(list(messages), 30))
            answer = generation.finish()
            reused += answer.n_prompt - answer.n_evaluated
            asked.append((generation.request.prompt, answer.tokens))
            said = answer.text[10 * drops_reasoning :]
            messages.append({"role": "assistant", "content": said})
    return reused, asked


@functools.cache
def reused_by_a_plain_model(drops_reasoning):
    plain = loaded("llama", is_server=True)
    return three_chats(plain, drops_reasoning=drops_reasoning)[0]


@pytest.mark.parametrize("drops_reasoning", [False, True])
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("qwen35", {}),
        ("qwen35", {"parallel": 8}),
        ("mamba", {"parallel": 2}),
        ("gemma3", {}),
        ("gemma3", {"is_server": True}),
        ("llama", {"kernels": "llama"}),
        ("lfm2", {"kernels": "llama"}),
    ],
)
def test_chats_in_turn_reuse_as_much_as_on_a_plain_model(architecture, options, drops_reasoning):
    most = reused_by_a_plain_model(drops_reasoning)
    reused, asked = three_chats(loaded(architecture, **options), drops_reasoning=drops_reasoning)
    print(f"{reused / most:.1%}")
    # Without checkpoints at turns, what two texts share is reused only in whole blocks.
    assert reused >= (0.85 if architecture == "llama" else 0.9) * most > 4000
    alone = Session(loaded(architecture, **options), PLAIN, DraftFiles())
    for prompt, tokens in asked if "kernels" not in options else ():
        assert alone.generate(greedy(prompt, 30, cache_prompt=False)).finish().tokens == tokens


def test_a_text_that_comes_back_on_llama_cpps_kernels_has_the_same_bits():
    def logits(*prompts):
        model = loaded("llama", kernels="llama")
        for prompt in prompts:
            generation, rows = with_logits(model, greedy(prompt, 5))
            answer = generation.finish()
        return answer.n_evaluated, np.array(rows).tolist()

    first, longer = letters(200, 0), np.append(letters(200, 0), letters(30, 1))
    in_a_row, with_another = logits(first, longer), logits(first, letters(333, 2), longer)
    assert with_another[0] < 30 + 64 and np.allclose(with_another[1], in_a_row[1], atol=0.05)
    assert logits(first, first)[1] == logits(first, letters(333, 2), first)[1]


@pytest.mark.parametrize("architecture", [*RECURRENT, "gemma3"])
@settings(max_examples=8)
@given(seed=st.integers(0, 10**6))
def test_requests_at_once_with_unequal_drafts_get_their_own_tokens(architecture, seed):
    """The KV cache is too small for all, so some are preempted, and some are cancelled."""
    random, model = (
        np.random.default_rng(seed),
        loaded(architecture, 4, ctx_size=512, ubatch_size=24),
    )
    session, alone = (Session(it, PLAIN, DraftFiles()) for it in (model, loaded(architecture)))
    with stepping(model) as stepper:
        pairs = []
        for _ in range(7):
            shared = letters(random.integers(1, 150), random.integers(2))
            request = greedy(
                np.append(shared, letters(random.integers(40), 9)), random.integers(1, 70)
            )
            truth = alone.generate(request).finish().tokens
            drafter = Scripted(truth, random.integers(0, [9, 3], (5, 2)).tolist())
            generation = session.generate(request, drafters=DrafterPool(lambda own=drafter: own))
            generation.start()
            pairs.append((generation, truth))
            stepper.run(random.integers(4))
        pairs.pop(random.integers(7))[0].abort()
        stepper.until_done(*(generation for generation, _ in pairs))
    assert all(generation.finish().tokens == truth for generation, truth in pairs)
    assert all(len(set(batch)) == 1 for batch in stepper.batches) == (architecture == "mamba")
    assert max(map(len, stepper.batches)) > 1


def test_requests_with_one_prefix_prefill_it_once():
    session, shared = Session(model := loaded("qwen35", 4), PLAIN, DraftFiles()), letters(700, 0)
    with stepping(model) as stepper:
        prompts = [shared, shared, np.append(shared[:333], letters(20, 1))]
        stepper.until_done(*(started(session, greedy(prompt, 2)) for prompt in prompts))
    assert sum(map(sum, stepper.batches)) < 760


def test_chains_are_cut_to_share_a_pass_unless_one_is_worth_its_own():
    curve = CostCurve.guess(1, 2.05)
    assert even_drafts([Proposed(1, [0.5] * size) for size in (3, 3, 4, 3)], curve) == [3] * 4
    assert even_drafts([Proposed(1, [0.3] * size) for size in (0, 0, 1, 0)], curve) == [0] * 4
    assert even_drafts([Proposed(1, []), Proposed(1, [1.0] * 7)], curve) == [0, 7]


def test_own_states_keep_to_their_budget(monkeypatch):
    state = loaded("qwen35").kv.context.states.state_bytes
    for num_states, expected in ((100, 8), (3, 3), (0, 1)):
        monkeypatch.setattr(recurrent, "free_memory", lambda n=num_states: 4 * n * state)
        session = Session(model := loaded("qwen35", is_server=True), PLAIN, DraftFiles())
        for generation in [started(session, greedy(letters(40, n), 9)) for n in range(12)]:
            generation.finish()
        assert len(model.kv.context.states.texts) == model.kv.max_running == expected


def test_states_keep_to_their_budgets(monkeypatch):
    monkeypatch.setattr(recurrent.HybridContext, "fits", lambda _: False)
    model = loaded("qwen35", 4, cache_ram=1)
    session = Session(model, PLAIN, DraftFiles())
    for seed in range(40):
        session.generate(greedy(letters(300, seed), 2)).finish()
    state = max(len(model.kv.context.save_state(number)) for number in range(5))
    assert 1 << 19 < model.kv.store.memory.size <= 1 << 20
    for num_states, expected in ((100, (5, 7)), (16, (5, 2)), (3, (3, 0)), (0, (2, 0))):
        monkeypatch.setattr(recurrent, "free_memory", lambda n=num_states: 4 * n * state)
        context = loaded("qwen35", 4).kv.context
        assert (context.num_sequences, context.num_snapshots) == expected


def test_a_long_prompt_shows_its_progress_and_the_time_left(lookup, monkeypatch):
    session = Session(loaded("llama", ubatch_size=200), PLAIN, DraftFiles())
    events = [it for it in session.generate(greedy(letters(999, 0), 1)) if isinstance(it, Progress)]
    assert events[0].seconds_left is None and events[1].seconds_left > events[-1].seconds_left == 0
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    outcome = lookup("generate", "-m", "llama.gguf", "-p", text(999, 0), "-n", 1, "-ub", 200)
    assert re.search(r"Reading the prompt: \d+ of 1,000 tokens, \d+ s left", outcome.err)
