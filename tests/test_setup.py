"""What `make setup` says of a machine that it cannot serve, or not fully."""

import runpy
import subprocess
from pathlib import Path

import pytest

from tests.rig.basics import ROOT


def program(name, output):
    Path(name).write_text(f"#!/bin/sh\necho '{output}'\n")
    Path(name).chmod(0o755)


def test_an_intel_mac_gets_one_line_before_anything_is_made():
    program("python", "Darwin x86_64")
    Path("pyproject.toml").touch()
    command = ["make", "-s", "-f", ROOT / "Makefile", "setup", "PYTHON=./python"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "no wheel for an Intel Mac" in result.stderr.splitlines()[0]
    assert result.returncode and not Path(".venv").exists()


@pytest.mark.parametrize(
    ("vendor", "programs", "expected"),
    [
        ("0x1af4", [], None),
        ("0x1af4", ["nvidia-smi"], "WHEELS=cu124"),
        ("0x10de", ["nvcc"], "-DGGML_CUDA=on"),
        ("0x1002", ["hipcc"], "-DGGML_HIP=on"),
        ("0x1002", [], "-DGGML_VULKAN=on"),
    ],
)
def test_an_unused_gpu_gets_the_command_that_would_use_it(monkeypatch, vendor, programs, expected):
    Path("renderD128/device").mkdir(parents=True)
    Path("renderD128/device/vendor").write_text(f"{vendor}\n")
    for name in programs:
        program(name, "GPU 0: a card")
    monkeypatch.setenv("PATH", str(Path.cwd()))
    script = runpy.run_path(str(ROOT / "scripts/gpu_advice.py"))
    text = script["advice"](script["vendors"](Path()))
    assert expected in text if expected else text is None
