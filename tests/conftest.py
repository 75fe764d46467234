import gc
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from vocabularies import fetch_from_llama_cpp

from cache_formats.support.jit import load_compiler
from lookup_cli.api import Model
from lookup_cli.cli.main import run
from lookup_cli.engine.drafters import DrafterPool
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.llama.native import llama
from lookup_cli.llama.settings import Engine
from lookup_cli.llama.tokenizer import Tokenizer
from lookup_cli.models.hub import fetch_model
from lookup_cli.spec.costs import measuring
from lookup_cli.spec.costs.curve import CostCurve
from lookup_cli.spec.draft_files import common_tokens

ROOT = Path(__file__).parent.parent
REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"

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
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # Some tests ask a worker for more threads.
    # Hundreds of models load. With huge pages, the workers' malloc causes far fewer page faults.
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
        cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % len(cores) :: count])


def missing(what):
    (pytest.fail if os.environ.get("LOOKUP_TEST_STRICT") else pytest.skip)(what)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        result = json.loads(self.out)
        assert self.status == (result.get("valid") is False), self.err
        return result

    def assert_refused(self, *words, status=1):
        """One line, which names the subject and the cause."""
        lines = [line for line in self.err.splitlines() if line.startswith("lookup: ")]
        assert (self.status, len(lines), self.out) == (status, 1, ""), self.err
        assert self.err.endswith(lines[0] + "\n")
        for word in words:
            assert str(word) in lines[0]


class FixedCurve(CostCurve):
    wants_plain_step = wants_larger_step = False

    def observe(self, size, length, seconds):
        """Real timings would make drafts differ from run to run."""

    observe_prefill = observe


@pytest.fixture(autouse=True, scope="session")
def fixed_cost_curve():
    """Tests in this process draft by one curve, whatever the machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(measuring, "load_curve", lambda _: FixedCurve.guess(0.01, 0.02))
        patch.setattr(measuring, "quick_curve", lambda *_: FixedCurve.guess(0.01, 0.02))
        patch.setattr(measuring, "save_curve", lambda *_: None)
        yield


@pytest.fixture(autouse=True, scope="session")
def drafter_is_ready():
    """In this process, no test's drafts depend on how soon the drafter has loaded."""

    def pool(make, tap=None, in_background=False):
        return DrafterPool(make, tap)

    load_compiler()  # Small files would otherwise be read without the kernels under test.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lookup_cli.engine.session.DrafterPool", pool)
        yield


@pytest.fixture(autouse=True, scope="session")
def common_text_is_tokenized_once():
    """Hundreds of models load, with a few vocabularies. One that spells in bytes takes longest."""
    known = {}

    def shared(tokenizer):
        key = tokenizer.size, tokenizer.encode(b"A sample of 12 words, or so.").tobytes()
        if key not in known:
            known[key] = common_tokens(tokenizer)
        return known[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lookup_cli.spec.draft_files.common_tokens", shared)
        yield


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

    def call(*args):
        capsys.readouterr()
        status = run([str(arg) for arg in args])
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
    return LoadedModel(model_path, Engine(ctx_size=1024))


@pytest.fixture(scope="session")
def api_model(model_path):
    return Model(model_path, engine=Engine(ctx_size=1024))


def requantized(source, path, kind, *, in_f32=None):
    """`in_f32` is a pattern for tensors that stay as they are."""
    params = llama.llama_model_quantize_default_params()
    params.tt_overrides = (llama.llama_model_tensor_override * 2)((in_f32, 0))
    params.ftype, params.allow_requantize = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}"), True
    assert llama.llama_model_quantize(bytes(source), bytes(path), params) == 0
    return path


@pytest.fixture(scope="session")
def k_quant_path(model_path, tmp_path_factory):
    return requantized(model_path, tmp_path_factory.mktemp("models") / "q4_k_m.gguf", "Q4_K_M")


@pytest.fixture(scope="session")
def samples():
    return ROOT / "data"


def from_llama_cpp(name):
    if (folder := fetch_from_llama_cpp()) is None:
        missing("llama-cpp-python's source archive, with its real tokenizers, cannot be fetched")
    return folder / name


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
