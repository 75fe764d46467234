"""How many threads to run by default: one for each fast physical core that we may use.

ggml's threads wait for each other after every operation, so one on a much slower core holds up all.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

DEVICES = Path("/sys/devices")
CPU_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")
# Of the fastest core's. Arm's middle cores are above it, and its little ones below.
_LEAST_CAPACITY = 0.6


def default_threads() -> int:
    cores = _linux_cores() or _apple_performance_cores() or _physical_cores()
    return min(cores, _container_cores() or cores)


def _linux_cores() -> int | None:
    if not hasattr(os, "sched_getaffinity"):
        return None
    allowed = os.sched_getaffinity(0)
    # Intel lists its efficiency cores, and Arm gives each core a capacity.
    cpus = allowed - _cpu_list(_read("cpu_atom/cpus")) or allowed
    capacities = {cpu: int(_read(f"system/cpu/cpu{cpu}/cpu_capacity") or 1) for cpu in cpus}
    fast = [cpu for cpu in cpus if capacities[cpu] >= _LEAST_CAPACITY * max(capacities.values())]
    cores = {_read(f"system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in fast}
    return min(len(fast), _physical_cores()) if "" in cores else len(cores)


def _apple_performance_cores() -> int | None:
    if sys.platform == "darwin":
        with contextlib.suppress(OSError, ValueError, subprocess.CalledProcessError):
            command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
            return int(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    return None


def _physical_cores() -> int:
    import psutil

    return psutil.cpu_count(logical=False) or os.cpu_count() or 1


def _container_cores() -> int | None:
    """Read `docker run --cpus`. The engine's threads spin, so more of them would use it up."""
    try:
        quota, period = map(int, CPU_QUOTA_FILE.read_text().split())
    except (OSError, ValueError):  # There is no such file, or it says "max".
        return None
    return max(1, quota // period)


def _read(name: str) -> str:
    try:
        return (DEVICES / name).read_text().strip()
    except OSError:
        return ""


def _cpu_list(text: str) -> set[int]:
    """Linux's "0-2,8" gives {0, 1, 2, 8}."""
    ends = (part.split("-") for part in text.split(",") if part)
    return {cpu for pair in ends for cpu in range(int(pair[0]), int(pair[-1]) + 1)}
