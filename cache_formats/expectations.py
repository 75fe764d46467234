"""Recycled logits as a dynamic .lkc stores them: the model's top tokens after recent keys."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cache_formats.container import Container, ContainerWriter
from cache_formats.tables import MAX_TOKEN, TOKEN_BITS

Expected = NDArray[Any]

ANY = -1  # In `after`: a place whose token does not matter.
MAX_EXPECTED = 1 << 16
RECORD = np.dtype([("after", "<i4", 3), ("tokens", "<i4", 4), ("probs", "<f4", 4)])
_SECTION = "expected"


def nothing_expected() -> Expected:
    return np.zeros(0, RECORD)


def newest(earlier: Expected, later: Expected) -> Expected:
    """Return the last record for each key, in order, less the oldest records past MAX_EXPECTED."""
    records = np.concatenate([earlier, later])
    keys = (records["after"][::-1].astype(np.int64) & MAX_TOKEN) @ (1 << TOKEN_BITS * np.arange(3))
    from_the_end = np.sort(np.unique(keys, return_index=True)[1])[:MAX_EXPECTED]
    return records[len(records) - 1 - from_the_end[::-1]]


def write_expected(writer: ContainerWriter, expected: Expected) -> None:
    if len(expected):
        writer.add(_SECTION, [expected.tobytes()])


def read_expected(container: Container) -> Expected:
    container.verify([_SECTION])
    expected = container.array(_SECTION, RECORD)[-MAX_EXPECTED:].copy()
    bounds = {"after": (ANY, MAX_TOKEN), "tokens": (0, MAX_TOKEN), "probs": (0, 2)}
    for name, (least, most) in bounds.items():
        if not np.all((least <= expected[name]) & (expected[name] <= most)):
            raise container.damaged("its recycled logits are out of range")
    return expected
