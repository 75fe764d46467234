import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from cache_formats.support.files import replacing
from tests.rig import oracle

WRITER = """
import os, sys, time
from pathlib import Path
from cache_formats.support.files import replacing
with replacing(Path("out")) as file:
    file.write(b"half")
    file.flush()
    os.kill(os.getpid(), int(sys.argv[1]))
    time.sleep(30)
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_writer_leaves_the_old_file_and_the_next_one_tidies_up(number):
    Path("out").write_bytes(b"old")
    assert subprocess.run(
        [sys.executable, "-c", WRITER, str(int(number))], capture_output=True
    ).returncode
    assert Path("out").read_bytes() == b"old"
    assert len(os.listdir()) == (2 if number == signal.SIGKILL else 1)
    with replacing(Path("out")) as file:
        file.write(b"new")
    assert (os.listdir(), Path("out").read_bytes()) == (["out"], b"new")


def test_ctrl_c_ends_create_with_130(spawn):
    process = spawn("create", "-f", "-", "--field", "ids", "-lcs", "out")
    process.stdin.write(b'{"ids": [1, 2, 3]}\n' * 20_000)  # More than a pipe holds: it has started.
    process.stdin.flush()
    process.send_signal(signal.SIGINT)
    errors = process.communicate()[1]
    assert (process.returncode, os.listdir()) == (130, [])
    assert b"Traceback" not in errors


def test_a_closed_stderr_does_not_stop_the_work(spawn):
    Path("a.tokens").write_text("1 2 3")
    process = spawn("create", "-f", "a.tokens", "-lcs", "out", "-ngl", 1)
    process.stderr.close()
    assert (process.wait(), Path("out").exists()) == (0, True)


def test_a_merge_waits_for_a_run_that_saves_to_its_output(lookup, monkeypatch):
    monkeypatch.setattr("cache_formats.dynamic._LOCK_SECONDS", 0)
    oracle.write_llama("mine", oracle.count([[1, 2, 3]]))
    with FileLock(".mine.lock"):
        lookup("merge", "mine", "mine", "mine").assert_refused("mine", "lock")
    assert lookup("merge", "mine", "mine", "mine").status == 0
