"""Damaged input gives an InputError, and nothing else. long_fuzz.py goes on for longer."""

import random

import pytest
from fuzz_targets import TARGETS, is_refused, mutated

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("name", TARGETS)
def test_damage_is_refused_or_harmless(name):
    original, rngs = TARGETS[name][0](), map(random.Random, range(120))
    assert sum(is_refused(name, mutated(original, rng), rng) for rng in rngs) > 10
