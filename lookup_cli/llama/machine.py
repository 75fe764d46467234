"""What other programs leave of this machine's cores and memory."""

import contextlib
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")
_WINDOW_SECONDS, _GLANCE_SECONDS = 0.2, 0.05  # The system counts in ticks of 10 ms.
# A program that competes with our threads gets at least half a core. Less is background noise.
_NOISE_CORES = 0.4


def free_memory() -> int:
    """In bytes, counting file caches as free, and heeding `docker run --memory`."""
    free: int = psutil.virtual_memory().available
    try:
        usage = dict(line.split() for line in (CGROUP / "memory.stat").read_text().splitlines())
        return min(free, int((CGROUP / "memory.max").read_text()) - int(usage["anon"]))
    except (OSError, ValueError, KeyError):  # There is no such file, or it says "max".
        return free


class FreeCores:
    """ggml's threads spin while they wait, so one that shares its core holds all the others up."""

    def __init__(self) -> None:
        every = range(os.cpu_count() or 1)
        self._cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(every)
        self.total = self._count = len(self._cores)
        self._looked, self._others = time.monotonic(), self._seconds_of_others()
        self._own, self._num_lent = time.process_time(), 0

    def count(self) -> int:
        """The cores that others left lately, and at least 1. It is cheap to ask often."""
        if time.monotonic() - self._looked >= _WINDOW_SECONDS:
            was_idle = self._look()
            # What ran while this process was idle may be over, such as an agent's build.
            if was_idle and self._count < self.total:
                time.sleep(_GLANCE_SECONDS)
                self._look()
        return max(1, self._count - self._num_lent)

    def _look(self) -> bool:
        """Count the free cores since the last look. Return whether this process was mostly idle."""
        now, own, others = time.monotonic(), time.process_time(), self._seconds_of_others()
        seconds = now - self._looked
        taken, was_idle = (others - self._others) / seconds, own - self._own < seconds / 4
        self._count = max(1, self.total - math.ceil(max(0, taken - _NOISE_CORES)))
        self._looked, self._own, self._others = now, own, others
        return was_idle

    @contextlib.contextmanager
    def lending_one(self) -> Iterator[None]:
        """Leave a core to a thread of this process, which `count` would take for the model's."""
        self._num_lent += 1
        try:
            yield
        finally:
            self._num_lent -= 1

    def _seconds_of_others(self) -> float:
        """Programs that were made nice give way by themselves, and are not counted."""
        try:
            times = psutil.cpu_times(percpu=True)
        except OSError:  # A sandbox may hide them.
            return 0.0
        # A container's view may number its own cores from 0.
        ours = (
            times
            if len(times) == len(self._cores)
            else [core for number, core in enumerate(times) if number in self._cores]
        )
        return sum(core.user + core.system for core in ours) - time.process_time()
