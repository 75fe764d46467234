"""What users' scripts and files rely on: stored files, and what the manual shows."""

import pytest

from cache_formats.cache import Cache
from tests.rig import oracle, surface

PROMISED = surface.FACTS.parent


def test_nothing_promised_is_gone_or_changed(model_path):
    promised = set(surface.FACTS.read_text().splitlines())
    assert sorted(promised - surface.facts(model_path)) == []


@pytest.mark.parametrize(
    "changed",
    [lambda b, a=1: 0, lambda a, *, b=1: 0, lambda a, b=1, *, c: 0],
    ids=["order", "kind", "a new need"],
)
def test_a_changed_signature_would_be_noticed(changed):
    promised = set(surface.signature_facts("f", lambda a, b=1: 0))
    assert promised <= set(surface.signature_facts("f", lambda a, b=1, c=2: 0))
    assert promised - set(surface.signature_facts("f", changed))


@pytest.mark.parametrize(("name", "source"), [("static-1", "static"), ("dynamic-1", "history")])
def test_stored_files_open_whole(lookup, model_path, name, source):
    path = PROMISED / f"{name}.lkc"
    assert lookup("inspect", path, "-m", model_path, "--check").status == 0
    assert oracle.read_any(path) == oracle.read_llama(PROMISED / f"{name}.bin")
    assert bool(Cache(path).learned.weights) == (source == "history")
    flags = ("-f", PROMISED / f"{name}.tokens", "-lcs" if source == "static" else "-lcd", path)
    spec_type = "ngram-cache" if source == "static" else "auto"
    assert (
        lookup("stats", *flags, "--spec-type", spec_type, "--json").json["sources"][source][
            "n_accept"
        ]
        > 10
    )
