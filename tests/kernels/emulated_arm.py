"""For `make test-arm`: the real Arm kernels under qemu, beside their x86 twins in this process."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lookup_cli.kernels.matmul.formats import FORMATS
from lookup_cli.llama.native import llama
from tests.rig.kernel_cases import LAYERS, Text, normal
from tests.rig.kernel_rig import THREADS
from tests.rig.servers import Server
from tests.rig.twins import attention, delta_rule, products
from tests.rig.weights import block_of, quantized

ARM_PYTHON = os.environ["LOOKUP_ARM_PYTHON"]
PROMPT = "Write this again, twice: The quick brown fox jumps over the lazy dog, and then it rests under a tall tree by the river."
RERUN = """
import pickle, sys
sys.path.append(sys.argv[1])
function, cases = pickle.load(sys.stdin.buffer)
pickle.dump([function(*case) for case in cases], sys.stdout.buffer)
"""


def assert_twins(function, cases):
    command = [ARM_PYTHON, "-c", RERUN, Path(__file__).parents[2]]
    on_arm = pickle.loads(subprocess.check_output(command, input=pickle.dumps((function, cases))))
    for number, (case, theirs) in enumerate(zip(cases, on_arm, strict=True)):
        assert np.isfinite(theirs).all() and theirs.any(), number
        assert function(*case).tobytes() == theirs.tobytes(), number


def test_products_give_the_bits_of_x86():
    cases = []
    for name in FORMATS:
        width = 3 * max(block_of(name), 32)
        rows = quantized(normal(0, 45, width), name)
        cases += [(name, rows, normal(n, n, width), THREADS[n % 3]) for n in (*range(1, 9), 19)]
    assert_twins(products, cases)


def test_attention_gives_the_bits_of_x86():
    cases, random = [], np.random.default_rng(0)
    for layer in LAYERS.values():
        for length, num_queries in ((3, 1), (150, 9), (700, 2)):
            cells = random.permutation(length + 9)[:length]
            cases.append((Text(layer, length, 0, num_queries), cells, THREADS[num_queries % 3]))
    assert_twins(attention, cases)


def test_the_delta_rule_gives_the_bits_of_x86():
    vectors, gates = normal(0, 3, 1, 5, 2, 32) / 6, np.abs(normal(1, 2, 1, 5, 2, 1)) / 3
    assert_twins(delta_rule, [(normal(2, 2, 32, 32), *vectors, -gates[0], gates[1])])


@pytest.fixture(scope="module", params=["Q8_0", "Q4_K_M"])
def weights(request, model_path, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / f"{request.param}.gguf"
    settings = llama.llama_model_quantize_default_params()
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{request.param}")
    settings.allow_requantize = True
    assert llama.llama_model_quantize(bytes(model_path), bytes(path), settings) == 0
    return path


@pytest.mark.parametrize("sampling", [("--temp", "0"), ("--temp", "0.8", "--seed", "3")])
def test_drafted_answers_equal_plain_ones(weights, sampling):
    """The prompt is long enough for the BLAS library to want its products."""
    flags = ["-m", weights, "--chat", "-p", PROMPT, "-n", "16", "-c", "256", *sampling]
    drafting = ["--spec-type", "prompt-lookup", "--prompt-lookup-min", "1", "--check", "--json"]
    command = [ARM_PYTHON, "-m", "lookup_cli", "generate", "--kernels", "auto", *flags, *drafting]
    result = json.loads(subprocess.check_output(command))
    assert (result["kernels"], result["inexact"]) == ("neon-dotprod", None)
    assert result["check"]["identical"] and result["n_accept"] > 0
    print(result["text"])


def test_a_request_is_served(model_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", ARM_PYTHON)
    with Server("-m", model_path, "-c", 256, "--spec-type", "ngram-cache") as server:
        asked = {"prompt": "The capital of France is", "max_tokens": 6, "temperature": 0}
        assert (
            "Paris" in server.http.post("/v1/completions", json=asked).json()["choices"][0]["text"]
        )
