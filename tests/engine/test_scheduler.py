"""Who waits for whom, counted in steps and tokens."""

import itertools

import numpy as np
import pytest

from lookup_cli.engine.events import Progress, Token
from lookup_cli.engine.session import Session
from lookup_cli.llama.settings import Engine
from lookup_cli.spec.settings import PLAIN, DraftFiles, Speculation
from tests.rig.basics import steady_model
from tests.rig.kernel_rig import needs_kernels
from tests.rig.stepping import greedy, letters, started, stepping
from tests.rig.tiny_models import write_model

pytestmark = needs_kernels


def session_with(ctx_size, **options):
    model = steady_model(
        write_model("a.gguf", "llama", context=8192),
        Engine(ctx_size=ctx_size, threads=1, **options),
    )
    return Session(model, PLAIN, DraftFiles())


@pytest.fixture
def session():
    return session_with(8192)


def test_a_short_request_goes_ahead_of_a_long_prompt(session):
    with stepping(session.model) as stepper:
        long = started(session, greedy(letters(6000, 0), 2))
        stepper.run(2)
        short, before = started(session, greedy(letters(30, 1), 16)), len(stepper.batches)
        assert stepper.until_done(short) == 1 + 16
        assert 30 + 16 < sum(map(sum, stepper.batches[before:])) < 6000 / 10
        assert {len(batch) for batch in stepper.batches[before:]} == {2}
        stepper.until_done(long)
    done = [event.num_done for event in long.poll() if isinstance(event, Progress)]
    assert done == sorted(done) and (done[0], done[-1]) == (0, 6000)


def test_an_answer_gets_a_token_in_every_step_beside_prompts(session):
    with stepping(session.model) as stepper:
        answering = started(session, greedy(letters(3, 0), 500))
        prompts = [started(session, greedy(letters(900, seed), 1)) for seed in (1, 2, 3)]
        num_steps = stepper.until_done(*prompts)
        assert sum(isinstance(event, Token) for event in answering.poll()) == num_steps
        answering.abort()
    assert max(map(len, stepper.batches)) == 4
    assert max(map(sum, stepper.batches)) <= 64 + 3


def test_shorter_prompts_cannot_starve_a_long_one(session):
    with stepping(session.model) as stepper:
        long, others = started(session, greedy(letters(700, 0), 1)), []
        for seed in range(1, 60):
            others = [other for other in others if not other.is_done]
            others += [started(session, greedy(letters(200, seed), 1))] if len(others) < 5 else []
            stepper.run()
        assert long.is_done


def test_a_request_waits_only_for_the_prefix_that_it_reuses(session):
    prompt = letters(6000, 0)
    with stepping(session.model) as stepper:
        long = started(session, greedy(prompt, 1))
        sharing = started(session, greedy(np.append(prompt[:700], letters(20, 1)), 1))
        stepper.until_done(sharing)
        assert sum(map(sum, stepper.batches)) < 1500
        long.abort()
    assert sharing.finish().n_evaluated <= 20


def test_a_short_request_does_not_wait_for_a_prefix_that_another_prompt_holds_up(session):
    with stepping(session.model) as stepper:
        held_up = letters(4000, 1)
        others = [started(session, greedy(prompt, 1)) for prompt in (letters(3000, 0), held_up)]
        stepper.until_done(started(session, greedy(np.append(held_up[:40], letters(20, 2)), 1)))
        assert sum(map(sum, stepper.batches)) < 1000
        assert not any(other.is_done for other in others)


def test_a_draft_model_prefills_a_long_prompt_over_several_steps(session):
    speculation = Speculation(spec_type="draft-model", draft_model="a.gguf", draft_p_min=0)
    drafting, request = (
        Session(session.model, speculation, DraftFiles()),
        greedy(letters(1800, 0), 30),
    )
    context, sizes = session.model.draft_model(speculation)[0].kv.context, [0]
    with stepping(session.model) as stepper:
        generation = started(drafting, request)
        while not generation.is_done:
            stepper.run()
            sizes.append(context.num_decoded)
    assert 0 < max(np.diff(sizes)) < 540
    assert generation.finish().figures.num_accepted > 10
    assert generation.answer.tokens == session.generate(request).finish().tokens


def endless(session, seed, size=9, **fields):
    return started(session, greedy(letters(size, seed), -1, **fields))


def steps_for_a_short_request(session, stepper, seed=99, **fields):
    return stepper.until_done(started(session, greedy(letters(20, seed), 4, **fields)))


@pytest.mark.parametrize("count", [8, 16, 40])
def test_a_short_request_gets_in_beside_endless_answers(session, count):
    with stepping(session.model) as stepper:
        others = [endless(session, seed) for seed in range(count)]
        for seed in range(100, 110):
            stepper.run(7)
            assert steps_for_a_short_request(session, stepper, seed) <= 16 + 5
    assert max(map(len, stepper.batches)) == 8 and not any(other.is_done for other in others)


def test_endless_answers_share_the_slots_and_lose_no_cells(session):
    with stepping(session.model) as stepper:
        answers = [endless(session, seed) for seed in range(16)]
        stepper.run(400)
        counts = [sum(isinstance(it, Token) for it in answer.poll()) for answer in answers]
        assert min(counts) > 100
        assert sum(map(sum, stepper.batches)) <= sum(counts) + 16 * 8


def test_a_flood_of_higher_priorities_starves_nobody(session):
    with stepping(session.model) as stepper:
        flood, seeds = [], itertools.count()

        def steps_for(generation):
            for count in itertools.count():
                flood[:] = [other for other in flood if not other.is_done]
                while len(flood) < 24:
                    flood.append(started(session, greedy(letters(20, next(seeds)), 60)))
                if generation.is_done or count == 999:
                    return count
                stepper.run()
            return None

        steps_for(started(session, greedy(letters(9, 0), 40)))
        assert steps_for(started(session, greedy(letters(20, 998), 4, priority=1))) < 20
        assert 100 < steps_for(started(session, greedy(letters(20, 999), 100, priority=1))) < 400


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("llama", {}), ("gemma3", {}), ("qwen35", {}), ("llama", {"kernels": "llama"})],
)
@pytest.mark.parametrize("is_apart", [False, True])
def test_a_full_cache_is_shared_over_time_and_nothing_is_read_twice(
    architecture, options, is_apart
):
    path = write_model("b.gguf", architecture, context=1024, weights="Q8_0")
    model = steady_model(path, Engine(ctx_size=1024, threads=1, **options))
    session = Session(model, PLAIN, DraftFiles())
    requests = [
        greedy(letters(size, size), count, is_apart=is_apart, cache_prompt=size != 601)
        for size, count in ((601, 400), (700, 100))
    ]
    with stepping(model) as stepper:
        running = started(session, requests[0])
        stepper.run(20)
        large, waits = started(session, requests[1]), []
        while not large.is_done:
            waits.append(steps_for_a_short_request(session, stepper, 1000 + len(waits)))
            stepper.run(9)
        assert not running.is_done and max(waits) < 40
        stepper.until_done(running)
    assert sum(map(sum, stepper.batches)) <= 601 + 400 + 700 + 100 + 24 * len(waits)
    model.core.call(model.kv.clear)
    alone = [session.generate(request).finish().tokens for request in requests]
    assert [running.finish().tokens, large.finish().tokens] == alone


def test_a_lower_priority_number_goes_first():
    session = session_with(8192, parallel=1)
    with stepping(session.model) as stepper:
        late, early = (started(session, greedy(letters(9, n), 5, priority=-n)) for n in (0, 1))
        stepper.until_done(early)
        assert late.poll() == []
