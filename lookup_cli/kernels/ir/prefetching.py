"""Fetching the next weights, or cells of the KV cache, evenly while the arithmetic goes on."""

import ctypes
from collections.abc import Iterator
from ctypes import c_int64, c_void_p

from lookup_cli.kernels.ir.code import Code
from lookup_cli.kernels.ir.values import POINTER, Array, Struct, Value

_FRACTION_BITS = 16


def spread_prefetches(ahead: Value, pace: Value, size: int, num_turns: int) -> Iterator[None]:
    """Prefetch for `size` bytes of weights over so many turns. A burst would stall the work."""
    num_lines = -(-size // 64)
    for turn in range(num_turns):
        for _ in range(turn * num_lines // num_turns, (turn + 1) * num_lines // num_turns):
            ahead.prefetch(2)  # To the second-level cache: a fifth faster than the first, on Zen 4.
            ahead += pace
        yield


class PrefetchState(ctypes.Structure):
    _fields_ = (("rows", c_void_p), ("num_done", c_int64), ("due", c_int64), ("pace", c_int64))


class Prefetcher:
    """For the rows of a block of cells, which lie apart. A few are fetched at each `tick`."""

    def __init__(self, code: Code, state: Value, row_bytes: int) -> None:
        self._code, self._row_bytes = code, row_bytes
        self.address, self._state = state, Struct(state, PrefetchState)

    def start(self, rows: Value, num_rows: Value, num_ticks: Value) -> None:
        """`rows` holds the addresses. No more than `num_ticks` ticks may follow."""
        state, zero = self._state, self._code.integer(0)
        state.place("rows").store(rows)
        state.place("num_done").store(zero)
        state.place("due").store(zero)
        state.place("pace").store((num_rows << _FRACTION_BITS) // num_ticks)

    def tick(self) -> None:
        state = self._state
        due = state.due + state.pace
        for index in self._code.range(state.num_done, due >> _FRACTION_BITS):
            row = Array(state.rows, POINTER)[index]
            # A row that is no multiple of a cache line may reach into one line more.
            for offset in sorted({*range(0, self._row_bytes, 64), self._last_offset}):
                (row + offset).prefetch(2)
        state.place("due").store(due)
        state.place("num_done").store(due >> _FRACTION_BITS)

    @property
    def _last_offset(self) -> int:
        return self._row_bytes - 1 if self._row_bytes % 64 else 0
