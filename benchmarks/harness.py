"""What the benchmarks share: running us and the peer, and printing Markdown tables."""

import argparse
import itertools
import json
import os
import platform
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parent.parent
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLAY_FLAGS = ("-c", 4096, "--spec-draft-n-max", 8)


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


def arguments(description: str | None, model: str = SMALL_MODEL) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", type=model_path, default=model, help="a GGUF, or a repository")
    return parser


def model_path(name: str) -> Path:
    if Path(name).exists():
        return Path(name)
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
    return run(sys.executable, "-m", "lookup_cli", *args, "--json")


def peer_path(program: str) -> str:
    folders = [os.environ.get("LLAMA_CPP_BIN", ""), str(ROOT / ".peer/bin"), os.environ["PATH"]]
    path = shutil.which(program, path=os.pathsep.join(folders))
    if path is None:
        sys.exit(f"{program} is missing: run `make peer`, or set LLAMA_CPP_BIN to its folder")
    return path


def peer(program: str, *args: object) -> Run:
    return run(peer_path(program), *args)


def peer_replay(model: Path, text: Path, *flags: object) -> dict[str, float]:
    result = peer(
        "llama-lookup-stats", "-m", model, "-f", text, "--no-escape", *REPLAY_FLAGS, *flags
    )
    found = dict(re.findall(r"(\w+) += ([\d.]+)", result.stderr))
    return {
        "n_drafted": int(found["n_drafted"]),
        "n_accept": int(found["n_accept"]),
        "t_draft_flat_ms": float(found["t_draft_flat"]),
        "t_draft_us_per_token": 1e3 * float(found["t_draft"]) / int(found["n_drafted"]),
        "peak_mb": result.peak_mb,
    }


def our_replay(model: Path, text: Path, *flags: object) -> dict[str, float]:
    result = ours("stats", "-m", model, "-f", text, "--drop-last", *REPLAY_FLAGS, *flags)
    return {**result.json, "peak_mb": result.peak_mb}


def median(runs: Iterable[dict[str, float]], key: str) -> float:
    return statistics.median(run[key] for run in runs)


def spread(values: Sequence[float], digits: int = 2) -> str:
    middle, low, high = statistics.median(values), min(values), max(values)
    return f"{middle:,.{digits}f} ({low:,.{digits}f}–{high:,.{digits}f})"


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


def print_machine() -> None:
    memory = psutil.virtual_memory().total / 2**30
    print(f"{_processor()}, {os.cpu_count()} cores, {memory:.0f} GiB\n", flush=True)
