"""Kill `create`, `merge` and a dynamic save at random moments, and fill the disk under them.

Each job runs in a fork of a warm process, so that the kills land in its work and not in imports.
"""

import errno
import os
import random
import signal
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from cache_formats.dynamic import add_to_dynamic
from cache_formats.identity import Vocabulary
from cache_formats.learned import History, Learned, Run
from cache_formats.support.errors import InputError
from lookup_cli.api import create_cache, merge_caches
from tests.stress import STRESS

TOKENS = (np.random.default_rng(0).zipf(1.2, 600_000) % 40_000).astype(np.int32)


VOCABULARY = Vocabulary("test", "0" * 64, 40_000)


REFUSED, CRASHED = 1, 2

SAVE = partial(
    add_to_dynamic,
    learned=Learned(History.of([Run(TOKENS[:1000], TOKENS[1000:100_000])])),
    vocabulary=VOCABULARY,
)
# Each job, with its output's name. The small budget makes them spill to scratch.
JOBS = {
    "create": (partial(create_cache, ["corpus.npy"], memory="4M"), "out.lkc"),
    "merge": (lambda out: merge_caches(["other.bin", out], out, memory="4M"), "out"),
    "save": (SAVE, "out.lkc"),
    "save in llama.cpp's format": (SAVE, "out.bin"),
}


def in_child(job, output, kill_after=None):
    if child := os.fork():
        if kill_after is not None:
            time.sleep(kill_after)
            os.kill(child, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = CRASHED
    try:
        job(output)
        status = 0
    except InputError as error:
        status = REFUSED if os.strerror(errno.ENOSPC) in str(error) else CRASHED
    finally:
        os._exit(status)


def leftovers(output):
    return sum(
        path != output and path.suffix not in (".lock", ".bak") for path in output.parent.iterdir()
    )


def old_and_new(job, output):
    np.save("corpus.npy", TOKENS)
    np.save("old.npy", TOKENS[:200_000])
    create_cache(["corpus.npy"], "other.bin")
    create_cache(["old.npy"], output)
    old = output.read_bytes()
    job(output)
    new = output.read_bytes()
    output.write_bytes(old)
    return old, new


@pytest.mark.parametrize(("job", "name"), JOBS.values(), ids=JOBS)
def test_a_kill_leaves_the_old_file_or_the_new_one(job, name):
    Path("outputs").mkdir()
    old, new = old_and_new(job, output := Path("outputs", name))
    rng, num_kills, started = random.Random(0), 0, time.perf_counter()
    assert in_child(job, output) == 0
    seconds = time.perf_counter() - started
    while num_kills < 4 * STRESS:
        output.write_bytes(old)
        num_kills += in_child(job, output, rng.uniform(0, 1.1 * seconds)) == -signal.SIGKILL
        assert output.read_bytes() in (old, new)
        assert leftovers(output) <= 1
    assert (in_child(job, output), leftovers(output)) == (0, 0)


@pytest.mark.skipif("SMALL_DISK" not in os.environ, reason="SMALL_DISK names a tmpfs of 64 MB")
@pytest.mark.parametrize(("job", "name"), JOBS.values(), ids=JOBS)
def test_a_full_disk_is_refused_until_there_is_room(job, name):
    with tempfile.TemporaryDirectory(dir=os.environ["SMALL_DISK"]) as folder:
        old, new = old_and_new(job, output := Path(folder, name))
        filler, disk = output.with_name("filler.lock"), os.statvfs(folder)
        filler.write_bytes(bytes(disk.f_bavail * disk.f_frsize))
        while (status := in_child(job, output)) and filler.stat().st_size:
            assert (status, output.read_bytes() == old, leftovers(output)) == (REFUSED, True, 0)
            os.truncate(filler, max(0, filler.stat().st_size - len(new) // 4))
        assert output.read_bytes() == new
