import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lookup_cli.cli.main import make_app
from lookup_cli.llama import cores, settings

COMMANDS = [command.callback.__name__ for command in make_app().registered_commands]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_a_command_to_paste(lookup, command):
    assert f"\n    lookup {command} " in lookup(command, "--help").out


@pytest.mark.parametrize("command", ["generate", "serve", "create", "stats", "bench"])
def test_help_begins_with_the_common_flags_and_has_each_once(lookup, command):
    text = lookup(command, "--help").out
    assert text.index("\nCommon:\n  -m, --model") < text.index("\nOptions:")
    assert text.count("--lookup-cache-static") == 1


def test_help_imports_nothing_heavy():
    probe = "import sys; from lookup_cli.cli.main import run; run(['--help']); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", probe], text=True).split()
    assert not {"numpy", "numba", "llama_cpp", "rich", "huggingface_hub", "dask"} & set(modules)


@pytest.mark.parametrize("command", ["create", "merge", "stats"])
def test_entry_points(command):
    program = Path(sys.executable).with_name(f"lookup-{command}")
    assert f"lookup {command} " in subprocess.check_output([program, "--help"], text=True)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("generate -mli", ["-mli", "no such option"]),
        ("generate --spec-typ none", ["did you mean --spec-type"]),
        ("generate -p", ["-p", "needs a value"]),
        ("generate -p a -n many", ["-n", "integer"]),
        ("generate -p a -m a -hf b/c", ["-m", "-hf"]),
        ("generate -p a -np 4", ["-np", "--batch"]),
        ("generate -p a --spec-type eagle", ["--spec-type", "eagle"]),
        ("generate -p a --temp nan", ["--temp"]),
        ("generate -p a -ngl some", ["-ngl", "some"]),
        ("generate -p a -fa off -ctv q8_0", ["-fa", "-ctv"]),
        (
            "generate -p a --draft 2 --spec-draft-n-min 3",
            ["--spec-draft-n-min", "--spec-draft-n-max"],
        ),
        ("generate -p a -hf nothing", ["-hf", "USER/MODEL"]),
        ("stats -f a --context-min-percent 1,2", ["--context-min-percent", "four"]),
        ("stats", ["-f"]),
        ("create -f a", ["-lcs"]),
        ("merge a", ["only file"]),
        ("frobnicate", ["frobnicate"]),
    ],
)
def test_bad_usage(lookup, line, words):
    lookup(*line.split()).assert_refused(*words, status=2)


def test_idle_llama_flags_are_named(lookup):
    np.save("a.npy", np.arange(9))
    outcome = lookup("create", "-ngl", 99, "-fa", "-f", "a.npy", "-lcs", "out", "--ctx_size=512")
    assert outcome.status == 0
    assert "-ngl, -fa, --ctx-size: no effect" in outcome.err


def test_a_file_name_is_neither_markup_nor_control_codes(lookup):
    lookup("inspect", "[red]\x1b[2J\n").assert_refused(r"[red]\x1b[2J\n")


@pytest.mark.parametrize(("quota", "most"), [("50000 100000", 1), ("max 100000", None)])
def test_threads_fit_a_containers_quota(monkeypatch, quota, most):
    monkeypatch.setattr(cores, "CPU_QUOTA_FILE", Path("cpu.max"))
    unlimited = settings.threads_or_cores()
    Path("cpu.max").write_text(quota)
    assert settings.threads_or_cores() == (most or unlimited)


@pytest.mark.parametrize(
    ("atoms", "capacities", "allowed", "expected"),
    [
        ("", None, range(12), 8),
        ("8-11", None, range(12), 4),
        ("8-10,11", None, range(8, 11), 3),
        ("8-11", None, [0, 1, 2, 9], 2),
        ("", [1024] * 4 + [800] * 4 + [300] * 4, range(12), 4),
    ],
)
def test_threads_go_to_fast_physical_cores(monkeypatch, atoms, capacities, allowed, expected):
    """The machine has four cores of two threads, and then four of one."""
    files = {"cpu_atom/cpus": atoms}
    for cpu in range(12):
        folder, first = f"system/cpu/cpu{cpu}", cpu // 2 * 2
        files[f"{folder}/topology/thread_siblings_list"] = (
            f"{first}-{first + 1}" if cpu < 8 else cpu
        )
        files |= {f"{folder}/cpu_capacity": capacities[cpu]} if capacities else {}
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{content}\n")
    monkeypatch.setattr(cores, "DEVICES", Path())
    monkeypatch.setattr(cores, "CPU_QUOTA_FILE", Path("none"))
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    assert cores.default_threads() == expected
