import numpy as np
import pytest
from prompts import CODE, REPETITIVE

from lookup_cli.drafting.catalog import EXACT_DRAFT
from lookup_cli.drafting.interfaces import ROOT, Draft
from lookup_cli.jobs.checking import check_against_plain
from lookup_cli.jobs.loaded_model import Ask
from lookup_cli.model.context import Context
from lookup_cli.model.settings import Engine, Sampling


def test_a_batch_gives_the_very_logits_of_single_steps(model):
    context, size = Context(model.gguf, Engine(), 1024, 64), EXACT_DRAFT + 1
    tokens = model.tokenizer.encode((CODE * 20).encode())[: 500 + size].tolist()
    context.decode(tokens[:500], range(500), 0)
    together = context.decode(tokens[500:], range(500, 500 + size), size).copy()
    context.truncate(500)
    for row, token in enumerate(tokens[500:]):
        assert np.array_equal(context.decode([token], [500 + row], 1)[0], together[row])


def test_check_reports_the_first_difference(model):
    prompt, ask = model.tokenizer.encode(REPETITIVE.encode()), Ask(sampling=Sampling(temperature=0))
    found = check_against_plain(
        model, prompt, ask, model.tokenizer.encode(b" three four nine").tolist()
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


@pytest.mark.parametrize("exact", [False, True])
def test_a_k_quant(spawn, k_quant_path, exact):
    flags = (
        "-m",
        k_quant_path,
        "-p",
        CODE,
        "-n",
        60,
        "--temp",
        0,
        "--spec-type",
        "ngram-cache",
        "--draft",
        12,
    )
    errors = spawn(*flags, "--check", *["--exact"] * exact).communicate()[1].decode()
    assert ("only with --exact" in errors) != exact
    assert "check: identical" in errors if exact else "check: " in errors


def test_a_later_turn_is_cut_into_the_same_batches(model):
    """Plain decoding leaves one token pending, and an accepted last draft none."""
    first, new = (model.tokenizer.encode(text.encode()) for text in (REPETITIVE, CODE * 3))
    rows = []
    for num_accepted in (0, 1):
        target = model.start(len(first), Ask())
        target.context.clear()
        target.sync(first)
        draft = Draft(1)
        draft.size, draft.tokens[0] = num_accepted, 77
        target.evaluate(draft)
        target.keep([0] * num_accepted, [77])
        target.sync(np.concatenate([first, [77], new]))
        rows.append(target.evaluate(Draft(0)).logits(ROOT).copy())
    assert np.array_equal(*rows)
