"""Say so if this machine has a GPU that the installed llama.cpp will not use."""

import shutil
import subprocess
import sys
from pathlib import Path

from lookup_cli.llama.gpus.devices import gpus

_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}


def vendors(drm: Path) -> set[str]:
    """WSL shows an NVIDIA card only to nvidia-smi."""
    numbers = (path.read_text().strip() for path in drm.glob("renderD*/device/vendor"))
    found = {_VENDORS[number] for number in numbers if number in _VENDORS}
    if shutil.which("nvidia-smi") and subprocess.getoutput("nvidia-smi -L").startswith("GPU"):
        found.add("NVIDIA")
    return found


def advice(found: set[str]) -> str | None:
    def compiling(backend: str) -> str:
        return f"CMAKE_ARGS=-DGGML_{backend}=on PIP_NO_CACHE_DIR=1 make setup"

    if "NVIDIA" in found:
        vendor, command = (
            "NVIDIA",
            compiling("CUDA") if shutil.which("nvcc") else "make setup WHEELS=cu124",
        )
    elif "AMD" in found and shutil.which("hipcc"):
        vendor, command = "AMD", compiling("HIP")
    elif found:
        vendor, command = min(found), f"{compiling('VULKAN')}    # It needs Vulkan's SDK."
    else:
        return None
    return (
        f"This machine has an {vendor} GPU, which this build will not use. To use it, run:\n"
        f"    rm -r .venv && {command}"
    )


if __name__ == "__main__":
    if not gpus() and (text := advice(vendors(Path("/sys/class/drm")))):
        print(text, file=sys.stderr)
