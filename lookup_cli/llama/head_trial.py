"""Whether llama.cpp gives a model's hidden states, found by trying. Where it cannot, it aborts.

So the trial runs in a process of its own, once for each architecture.
"""

import contextlib
import hashlib
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

from lookup_base.folders import user_cache_folder
from lookup_cli.llama.native import SUPPORTED_VERSION


def gives_layer_inputs(model: Path, architecture: str) -> bool:
    """True also where the trial fails in another way, since loading the model gives that cause."""
    name = hashlib.sha256(f"{SUPPORTED_VERSION} {architecture}".encode()).hexdigest()[:20]
    if (known := user_cache_folder() / "layer-inputs" / name).exists():
        return True
    trial = subprocess.run(
        [sys.executable, "-P", "-m", __name__, model],
        env=os.environ | {"GGML_NO_BACKTRACE": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    if trial.returncode == 0:
        with contextlib.suppress(OSError):  # A read-only cache only costs time.
            known.parent.mkdir(parents=True, exist_ok=True)
            known.touch()
    return trial.returncode != -signal.SIGABRT


def _try(path: Path) -> None:
    from lookup_cli.llama.context import Context
    from lookup_cli.llama.gguf_model import GgufModel
    from lookup_cli.llama.settings import Engine

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # With these settings the weights are only mapped.
    engine = Engine(kernels="llama", exact=True, gpu_layers=0, batch_size=2, ubatch_size=2)
    context = Context(GgufModel(path, engine), engine, 256, 1)
    context.expose(0)
    context.decode([0], [0], 1)


if __name__ == "__main__":
    _try(Path(sys.argv[1]))
