"""Damaged input gives an InputError, and nothing else. long_fuzz.py goes on for longer."""

import random
from itertools import cycle

import pytest

from cache_formats.support.errors import InputError
from lookup_cli.chat.parsing.splitting import Form
from lookup_cli.constraints.structure import Schema
from lookup_cli.constraints.validation import why_invalid
from tests.rig.bodies import with_odd_value
from tests.rig.fuzz_targets import TARGETS, is_refused, mutated
from tests.rig.logs import CHATS, lines
from tests.rig.real_schemas import SCHEMAS

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("name", TARGETS)
def test_damage_is_refused_or_harmless(name):
    original, rngs = TARGETS[name][0](), map(random.Random, range(120))
    assert sum(is_refused(name, mutated(original, rng), rng) for rng in rngs) > 10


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
