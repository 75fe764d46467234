"""Compiled kernels are kept in the user's cache folder. Trouble there only costs time."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from cache_formats.support import compiler

PROGRAM = """
import numpy as np
from cache_formats.tables import _rows_up_to as kernel
rows = np.arange(4).reshape(4, 1)
print(kernel(rows, rows[2:3]), len(kernel.stats.cache_hits))
"""


def result_and_hits(**options):
    environment = {**os.environ, "LOOKUP_CACHE_DIR": "kept"}
    return subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, **options)


def test_a_full_disk_and_a_cut_file_are_overcome():
    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    assert result_and_hits(preexec_fn=no_room) == b"3 0\n"
    assert result_and_hits() == b"3 0\n"
    (index,) = Path("kept").rglob("*.nbi")
    os.truncate(index, 20)
    assert [result_and_hits(), result_and_hits()] == [b"3 0\n", b"3 1\n"]


@pytest.mark.parametrize("pattern", ["*.nbc", "*.nbi"])
def test_a_page_of_zeros_is_compiled_again(pattern):
    result_and_hits()
    (path,) = Path("kept").rglob(pattern)
    content = path.read_bytes()
    start = len(content) // 8
    path.write_bytes((content[:start] + bytes(4096) + content[start + 4096 :])[: len(content)])
    assert [result_and_hits(), result_and_hits()] == [b"3 0\n", b"3 1\n"]


def test_a_kernels_key_follows_every_form_of_import(monkeypatch):
    sources = {
        "a": "from lookup_cli import b\nfrom lookup_cli.c import (\n    X,\n)\nimport lookup_cli.d\n",
        **dict.fromkeys(("__init__", "b", "c", "d"), "X = 1\n"),
    }
    Path("lookup_cli").mkdir()
    for name, source in sources.items():
        Path(f"lookup_cli/{name}.py").write_text(source)
    monkeypatch.setattr(compiler, "_ROOT", Path())
    monkeypatch.setattr(compiler, "_read_module", compiler._read_module.__wrapped__)
    key, keys = compiler.kernel_folder.__wrapped__, set()
    for name in "abcd":
        Path(f"lookup_cli/{name}.py").write_text(sources[name] + "Y = 2\n")
        keys.add(key("lookup_cli.a"))
    assert len(keys) == 4
    Path("lookup_cli/c.py").unlink()
    with pytest.raises(FileNotFoundError):
        key("lookup_cli.a")
