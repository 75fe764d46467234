"""For `make test-archs`: every model of llama.cpp's test-llama-archs."""

import pytest
from filelock import FileLock

from cache_formats.support.files import user_cache_folder
from lookup_cli.llama.native import SUPPORTED_VERSION
from tests.rig.architectures import DISTINCT, check_model, graph_facts, write_models

FOLDER = user_cache_folder() / f"test-architectures-{SUPPORTED_VERSION}"
DIFFUSION = ("dream-dense", "llada-dense", "llada-moe-moe", "rnd1-moe")


def _models():
    with FileLock(f"{FOLDER}.lock"):
        if not (complete := FOLDER / "complete").exists():
            write_models(FOLDER)
            complete.touch()
    return [path for path in sorted(FOLDER.glob("*.gguf")) if path.stem not in DIFFUSION]


MODELS = _models()


@pytest.mark.parametrize("weights", ["F32", "Q4_K_M"])
@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_a_model_gives_its_plain_answer(path, weights):
    check_model(path, weights)


def test_the_quick_tests_have_every_shape_of_graph():
    facts = {path.stem: graph_facts(path) for path in MODELS}
    known = set().union(*(facts[name] for name in DISTINCT))
    assert {name: own - known for name, own in facts.items() if own - known} == {}


@pytest.mark.parametrize("name", DIFFUSION)
def test_a_diffusion_model_is_refused(lookup, name):
    outcome = lookup("generate", "-m", FOLDER / f"{name}.gguf", "-p", "abc")
    outcome.assert_refused(name, "token by token")
