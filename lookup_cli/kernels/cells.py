"""The order in which a KV cache's cells were written.

A token's ancestors were written before it, in order, wherever their cells lie. So attention that
sums in this order gives the same bits in reused cells, in a tree, and beside other sequences.
"""

import ctypes
from collections.abc import Iterator
from ctypes import c_int64, c_void_p

from lookup_cli.kernels.code import Code
from lookup_cli.kernels.ggml import Tensor
from lookup_cli.kernels.hook import CLAIM_FIELDS, Thread
from lookup_cli.kernels.values import I32, I64, Array, Struct, Value

SLACK = 64  # A log holds at most twice the cells, and this many more.


class CacheClaim(ctypes.Structure):
    """On one layer's keys."""

    _fields_ = (
        *CLAIM_FIELDS,
        ("num_cells", c_int64),
        ("end", c_int64),  # No cell from here on was ever written.
        ("length", c_int64),
        ("log", c_void_p),  # Cells, oldest first. -1 where one was written again.
        ("places", c_void_p),  # Each cell's place in the log, or -1.
        ("widen_keys", c_void_p),  # ggml's functions, for types without an entry of ours.
        ("widen_values", c_void_p),
    )


class WriteLog:
    def __init__(self, code: Code, claim: Value) -> None:
        self._code, self.claim = code, Struct(claim, CacheClaim)
        self._log, self._places = Array(self.claim.log, I32), Array(self.claim.places, I32)

    def cells(self) -> Iterator[Value]:
        for place in self._code.range(0, self.claim.length):
            cell = self._log[place].to(I64)
            with self._code.when(cell >= 0):
                yield cell

    def has(self, cell: Value) -> Value:
        return self._places[cell] >= 0

    def add(self, cell: Value) -> None:
        code, claim = self._code, self.claim
        with code.when(self.has(cell)):
            self._log[self._places[cell].to(I64)] = -1
        claim.place("end").store(claim.end.at_least(cell + 1))
        self._put(cell, claim.length)
        claim.place("length").store(claim.length + 1)
        with code.when(claim.length >= 2 * claim.end + SLACK):
            length = code.variable(0)
            for kept in self.cells():
                self._put(kept, length.value)
                length.value += 1
            claim.place("length").store(length.value)

    def _put(self, cell: Value, place: Value) -> None:
        self._log[place], self._places[cell] = cell.to(I32), place.to(I32)


def watch_writes(code: Code, claim: Value, thread: Thread, op: Struct) -> None:
    with code.when(thread.number.equals(0)):
        log, cells = WriteLog(code, claim), Struct(op.src[1], Tensor)
        for index in code.range(0, cells.ne[0]):
            log.add(Array(cells.data, I64)[index])
