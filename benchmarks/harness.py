"""What the benchmarks share: sides that take turns, whole processes, and Markdown tables."""

import argparse
import itertools
import json
import os
import platform
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil

ROOT = Path(__file__).parent.parent
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOOKUP = (sys.executable, "-m", "lookup_cli")
_ICDS = ROOT / "build/vulkan/mesa/share/vulkan/icd.d"
# With these, ggml's Vulkan backend takes Mesa's software device, twice.
SOFTWARE_GPUS = {
    "VK_ICD_FILENAMES": f"{_ICDS}/lvp_icd.{platform.machine()}.json",
    "GGML_VK_VISIBLE_DEVICES": "0,0",
}
_SPIN_SECONDS = 0.02  # A side's threads keep their cores for a while after their work.

Side = TypeVar("Side", bound=Hashable)
Job = TypeVar("Job")
Result = TypeVar("Result")


def alternate(
    sides: Iterable[Side], jobs: Iterable[Job], measure: Callable[[Side, Job], Result]
) -> dict[Side, list[Result]]:
    """Give each job to every side, forwards and backwards in turn, since machines drift."""
    results: dict[Side, list[Result]] = {side: [] for side in sides}
    for number, job in enumerate(jobs):
        for side in list(results)[:: -1 if number % 2 else 1]:
            time.sleep(_SPIN_SECONDS)
            results[side].append(measure(side, job))
    return results


class Worker:
    """A side in a process of its own, which answers each line of JSON with one."""

    def __init__(self, checkout: Path, *arguments: object) -> None:
        command = [sys.executable, *map(str, arguments)]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, cwd=checkout, stdin=pipe, stdout=pipe, text=True)

    def ask(self, *words: object) -> Any:
        print(json.dumps(words), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self) -> None:
        self._process.communicate()


class Failed(Exception):
    """A program ended badly, as the peer does when it runs out of memory."""


@dataclass(frozen=True)
class Run:
    stdout: str
    stderr: str
    seconds: float
    peak_mb: float

    @property
    def json(self) -> dict[str, Any]:
        return json.loads(self.stdout)


def arguments(description: str | None) -> argparse.ArgumentParser:
    """Every benchmark starts here, so its output names the processor."""
    os.environ["LOOKUP_PRESETS"] = ""  # The user's own presets would change what is measured.
    print(machine(), end="\n\n", flush=True)
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", type=model_path, default=SMALL_MODEL, help="or a repository")
    return parser


def model_path(name: str) -> Path:
    if Path(name).exists():
        return Path(name).resolve()
    # In a process of its own, since a child's peak memory starts from its parent's.
    fetch = "import sys, lookup_cli.models.hub as hub; print(hub.fetch_model(sys.argv[1]))"
    return Path(run(sys.executable, "-c", fetch, name).stdout.strip())


def run(*command: object) -> Run:
    """Time a whole process. It may use the free memory, but not push others out."""
    limit = int(0.9 * psutil.virtual_memory().available)
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+", errors="replace") as err:
        started = time.perf_counter()
        process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (limit, limit)),
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, status
        out.seek(0)
        err.seek(0)
        unit = 1 if sys.platform == "darwin" else 1024
        result = Run(out.read(), err.read(), seconds, usage.ru_maxrss * unit / 1e6)
    if status:
        raise Failed(f"{Path(str(command[0])).name}: {result.stderr.strip()[-200:]}")
    return result


def ours(*args: object) -> Run:
    return run(*LOOKUP, *args, "--json")


def peer_path(program: str) -> Path:
    path = Path(os.environ.get("LLAMA_CPP_BIN", ROOT / "build/peer/bin"), program)
    if not path.exists():
        sys.exit(f"{path} is missing: run `make newest-peer`, or set LLAMA_CPP_BIN to its folder")
    return path


def peer(program: str, *args: object) -> Run:
    return run(peer_path(program), *args)


def spread(values: Sequence[float], digits: int = 2) -> str:
    middle, low, high = statistics.median(values), min(values), max(values)
    return f"{middle:,.{digits}f} ({low:,.{digits}f}–{high:,.{digits}f})"


def ratios(tops: Iterable[float], bottoms: Iterable[float], digits: int = 2) -> str:
    """Return the spread of ratios that are each taken within one turn."""
    return spread([top / bottom for top, bottom in zip(tops, bottoms, strict=True)], digits)


def print_markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print(flush=True)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    found = dict(re.findall(r"^(.+?)\s*: (.*)", info.read_text(), re.M)) if info.exists() else {}
    if "model name" not in found:
        return platform.processor() or platform.machine()
    return f"{found['model name']} (family {found['cpu family']}, model {found['model']})"


def machine() -> str:
    memory = psutil.virtual_memory().total / 2**30
    return f"{_processor()}, {os.cpu_count()} cores, {memory:.0f} GiB"
