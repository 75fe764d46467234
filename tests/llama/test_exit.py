"""Metal aborts at exit if a buffer is still allocated, so none may be."""

import sys

import pytest

from tests.rig.buffers import left_at_exit
from tests.rig.tiny_models import write_model


@pytest.mark.skipif(sys.platform != "linux", reason="it counts through LD_PRELOAD")
@pytest.mark.parametrize(
    ("way", "expected"),
    [
        ("script", 0),
        ("serve", 0),
        ("generate -p a -n 3 --spec-type none", 0),
        ("generate -p a --ignore-eos --spec-type none -c 99999", 130),
        ("generate -p a --spec-type none --logit-bias 9999+1", 2),
        pytest.param("bench --curve -d 8", 0, marks=pytest.mark.sweep),
    ],
)
def test_no_buffer_is_left(way, expected):
    status, num_made, num_left = left_at_exit(way, write_model("a.gguf", "llama"))
    assert (status, num_left) == (expected, 0)
    assert num_made >= 3
