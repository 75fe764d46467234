"""Damaged input gives an InputError, and nothing else. long_fuzz.py goes on for longer."""

import random
from itertools import cycle

import pytest
from fuzz_targets import TARGETS, is_refused, mutated
from real_schemas import SCHEMAS
from test_logs import CHATS, lines

from cache_formats.support.errors import InputError
from lookup_cli.chat.parsing.splitting import Form
from lookup_cli.constraints.structure import Schema
from lookup_cli.constraints.validation import why_invalid

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("name", TARGETS)
def test_damage_is_refused_or_harmless(name):
    original, rngs = TARGETS[name][0](), map(random.Random, range(120))
    assert sum(is_refused(name, mutated(original, rng), rng) for rng in rngs) > 10


ODD_VALUES = [None, 5, "", "text", "[{}]", [], [None], ["a"], [[1]], {}, {"type": []}, True, 1.5]


def with_odd_value(value, rng):
    """Sound JSON, in which one value is of another kind."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.2:
        return rng.choice(ODD_VALUES)
    changed = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed[key] = with_odd_value(value[key], rng)
    return changed


@pytest.mark.parametrize("shape", CHATS)
def test_any_value_of_a_log_may_be_of_any_kind(shape):
    rngs = map(random.Random, range(100))
    refused = [
        is_refused("a.jsonl", lines([with_odd_value(CHATS[shape], r)]).encode(), r) for r in rngs
    ]
    assert 10 < sum(refused) < 100


def test_any_value_of_a_schema_may_be_of_any_kind(model):
    outcomes = []
    for rng, schema in zip(map(random.Random, range(400)), cycle(SCHEMAS.values()), strict=False):
        odd = Schema.parse(with_odd_value(schema, rng), "-j")
        try:
            outcomes.append(bool(model.forms.structure_constraint(odd)))
            why_invalid(odd, Form().split('{"a": [1]}'), "eos")
        except InputError as error:
            assert "-j" in str(error)
            outcomes.append(False)
    assert 50 < sum(outcomes) < 350
