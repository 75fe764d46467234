"""A model for each distinct shape of graph among llama.cpp's. `make test-archs` runs them all."""

from pathlib import Path

import pytest

from tests.rig.architectures import DISTINCT, check_model, write_models
from tests.rig.basics import requantized
from tests.rig.kernel_rig import needs_kernels

pytestmark = needs_kernels


def written(name):
    architecture = name.rpartition("-")[0]
    return next(
        path for path in write_models(Path("f32"), f"^{architecture}$") if path.stem == name
    )


@pytest.mark.parametrize("name", DISTINCT)
def test_a_model_gives_its_plain_answer(name):
    check_model(written(name), "Q4_K_M")


def test_a_file_whose_norms_were_quantized_is_refused(lookup):
    """llama-quantize does that to this architecture, and llama.cpp then aborts."""
    path = requantized(written("qwen4exp-moe"), Path("broken.gguf"), "Q8_0")
    for kernels in ("own", "llama"):
        outcome = lookup("generate", "-m", path, "-p", "abc", "-n", 2, "--kernels", kernels)
        outcome.assert_refused("broken.gguf", "ple_norm", "--tensor-type")
