import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from lookup_cli.api import Model
from lookup_cli.cli.main import run
from lookup_cli.llama.settings import Engine
from lookup_cli.llama.tokenizer import Tokenizer
from lookup_cli.models.hub import fetch_model
from lookup_cli.spec.settings import PLAIN
from lookup_cli.spec.sources import make_drafter
from tests.rig.basics import (
    REPO,
    ROOT,
    Outcome,
    from_llama_cpp,
    missing,
    requantized,
    steady,
    steady_model,
)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure():
    """Each of xdist's workers keeps to its own cores, since llama.cpp's threads wait by spinning."""
    gc.set_threshold(50_000)  # As the program does. Writing a kernel makes millions of objects.
    for name in [name for name in os.environ if name.startswith("LLAMA_ARG_")]:
        del os.environ[name]
    os.environ["LOOKUP_PRESETS"] = ""  # The user's own presets would change what the tests run.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # Some tests ask a worker for more threads.
    # Hundreds of models load. With huge pages, the workers' malloc causes far fewer page faults.
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
        cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % len(cores) :: count])


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_works():
    """A shell's background job ignores Ctrl-C, and nohup SIGHUP. Their children inherit that."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def lookup(capsys):
    """Run a command line in this process."""

    def call(*args, modelled=None):
        capsys.readouterr()
        status = run([str(arg) for arg in args], modelled or steady())
        return Outcome(status, *capsys.readouterr())

    return call


@pytest.fixture
def piped(lookup, model_path, monkeypatch):
    def chat(lines, *flags, model=model_path):
        Path("stdin").write_bytes("\r\n".join(lines).encode())
        with open("stdin") as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            return lookup("generate", "-m", model, "--temp", 0, "-n", 12, *flags)

    return chat


@pytest.fixture(scope="session")
def spawn():
    """Start a command line in a process of its own."""

    def start(*args, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(
            [sys.executable, "-m", "lookup_cli", *map(str, args)], **pipes | options
        )

    return start


@pytest.fixture(scope="session")
def model_path():
    return fetch_model(REPO)


@pytest.fixture(scope="session")
def tokenizer(model_path):
    return Tokenizer.open(model_path)


@pytest.fixture(scope="session")
def model(model_path):
    return steady_model(model_path, Engine(ctx_size=1024))


@pytest.fixture(scope="session")
def api_model(model_path):
    return Model(model_path, engine=Engine(ctx_size=1024))


@pytest.fixture(scope="session")
def k_quant_path(model_path, tmp_path_factory):
    return requantized(model_path, tmp_path_factory.mktemp("models") / "q4_k_m.gguf", "Q4_K_M")


@pytest.fixture(scope="session")
def samples():
    return ROOT / "data"


@pytest.fixture(scope="session")
def vocabulary_path(model_path):
    return lambda name: (
        model_path if name == "smollm" else from_llama_cpp(f"ggml-vocab-{name}.gguf")
    )


@pytest.fixture(scope="session")
def real_template():
    return lambda name: from_llama_cpp(f"{name}.jinja").read_text()


@pytest.fixture(scope="session")
def peer():
    """Run one of llama.cpp's own programs."""
    folders = [os.environ.get("LLAMA_CPP_BIN", ""), str(ROOT / ".peer/bin"), os.environ["PATH"]]
    search = os.pathsep.join(folders)
    if not shutil.which("llama-lookup-create", path=search):
        missing("llama.cpp's programs are missing: `make peer` installs them")

    def call(program, *args):
        command = [shutil.which(program, path=search), *map(str, args)]
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )
        assert result.returncode == 0, result.stderr[-2000:]
        return result.stdout + result.stderr

    return call


@pytest.fixture
def gate(monkeypatch):
    """Making a drafter hangs until this event is set."""
    opened = threading.Event()
    monkeypatch.setattr(
        "lookup_cli.engine.session.make_drafter",
        lambda choice, *rest: (choice == PLAIN or opened.wait()) and make_drafter(choice, *rest),
    )
    yield opened
    opened.set()
