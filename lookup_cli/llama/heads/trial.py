"""What llama.cpp can do for a head, found by trying. Where it cannot, it may abort.

So a trial runs in a process of its own, once for each architecture.
"""

import functools
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

from cache_formats.support.errors import InputError
from cache_formats.support.files import Memo
from lookup_cli.base.threads import child_python
from lookup_cli.llama.native import SUPPORTED_VERSION, llama
from lookup_cli.llama.native_context import Role, Weights, new_context, operations
from lookup_cli.llama.settings import Engine

_LAYER_INPUTS, _MTP = "layer-inputs", "mtp"
_CANNOT = 3  # A trial's exit status.
_ENGINE = Engine(batch_size=2, ubatch_size=2)


def gives_layer_inputs(model: Path, architecture: str) -> bool:
    return _passes(_LAYER_INPUTS, model, architecture)


def runs_mtp(model: Path, architecture: str, num_layers: int) -> bool:
    return _passes(_MTP, model, f"{architecture} {num_layers}")


@functools.cache
def _passes(trial: str, model: Path, subject: str) -> bool:
    """True also where the model does not load, since loading it for real gives that cause."""
    memo = Memo("trials", SUPPORTED_VERSION, trial, subject)
    if known := memo.read():
        return known == b"0"
    command, environment = child_python(__name__, trial, model)
    status = subprocess.run(
        command,
        env=environment | {"GGML_NO_BACKTRACE": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    ).returncode
    # An abort may come of a damaged file, so it is not held against the architecture for good.
    if status in (0, _CANNOT):
        memo.write(str(status).encode())
    return status not in (_CANNOT, -signal.SIGABRT, -signal.SIGSEGV)


def _try(trial: str, path: Path) -> int:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    params = llama.llama_model_default_params()  # With these settings the weights are only mapped.
    params.n_gpu_layers, params.use_extra_bufts, params.load_mtp = 0, False, trial == _MTP
    if not (model := llama.llama_model_load_from_file(os.fsencode(path), params)):
        return 1
    if trial == _LAYER_INPUTS:
        context = new_context(Weights(model, path), _ENGINE, 256, 1)
        llama.llama_set_embeddings_layer_inp(context, 0, True)
        token = (llama.llama_token * 1)(0)
        return int(bool(llama.llama_decode(context, llama.llama_batch_get_one(token, 1))))
    try:
        context = new_context(Weights(model, path), _ENGINE, 256, 1, Role(is_mtp=True, lender=None))
    except InputError:
        return _CANNOT
    # An architecture without a graph for MTP builds its usual one.
    names = (source.name for node in operations(context) for _, source in node.sources())
    return 0 if any(b"nextn.eh_proj" in name for name in names) else _CANNOT


if __name__ == "__main__":
    os._exit(_try(sys.argv[1], Path(sys.argv[2])))
