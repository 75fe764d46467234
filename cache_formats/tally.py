"""A sum of tables of any size, in bounded memory."""

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from cache_formats.support.errors import blaming
from cache_formats.tables import BLOCK_ROWS, Table, add_streams, add_tables, in_blocks, whole_keys

_Run = list[tuple[int, int]]  # A sorted stream on disk: each block's offset and rows.
_SPILLED_BLOCK_ROWS = 1 << 14
_MAX_OPEN_RUNS = 32


def scratch_file(folder: Path | None) -> IO[bytes]:
    """Open an unnamed temporary file, which not even a killed process leaves behind."""
    with blaming(folder or tempfile.gettempdir(), "write scratch files"):
        return tempfile.TemporaryFile(dir=folder)


class Tally(contextlib.AbstractContextManager["Tally"]):
    """Adds tables up, and spills sorted runs to a scratch file past `memory` bytes."""

    def __init__(self, memory: int, scratch: Path | None) -> None:
        self._max_held = memory // 2  # Adding two tables needs as much memory again.
        self._scratch = scratch
        self._file = scratch_file(scratch)
        self._held: dict[int, list[Table]] = defaultdict(list)
        self._runs: dict[int, list[_Run]] = defaultdict(list)

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):  # A full disk has been reported already.
            self._file.close()

    def add(self, table: Table) -> None:
        if not table:
            return
        stack = self._held[table.order]
        stack.append(table)
        if sum(held.nbytes for tables in self._held.values() for held in tables) > self._max_held:
            self._spill()
        # Adding only tables of like size keeps the work at n log n.
        while len(stack) > 1 and len(stack[-2]) < 2 * len(stack[-1]):
            stack[-2:] = [add_tables(stack[-2:])]

    def blocks(self) -> Iterator[Table]:
        """Yield the sum: order by order, sorted, and with no key split between blocks."""
        for order in sorted(self._held):
            runs = self._runs[order]
            while len(runs) > _MAX_OPEN_RUNS:
                joined = add_streams(self._read(order, run) for run in runs[:_MAX_OPEN_RUNS])
                runs[:] = [*runs[_MAX_OPEN_RUNS:], self._write(joined)]
            streams = [self._read(order, run) for run in runs] + self._held_streams(order)
            yield from whole_keys(add_streams(streams))

    def _held_streams(self, order: int) -> list[Iterator[Table]]:
        return [in_blocks(table, BLOCK_ROWS // 4) for table in self._held[order]]

    def _spill(self) -> None:
        for order, stack in self._held.items():
            if stack:
                self._runs[order].append(self._write(add_streams(self._held_streams(order))))
                stack.clear()

    def _write(self, blocks: Iterator[Table]) -> _Run:
        run = []
        with blaming(self._scratch or tempfile.gettempdir(), "write scratch files"):
            for block in blocks:
                for part in in_blocks(block, _SPILLED_BLOCK_ROWS):
                    run.append((self._file.seek(0, 2), len(part)))
                    self._file.write(part.rows.data)
                    self._file.write(part.counts.data)
            self._file.flush()
        return run

    def _read(self, order: int, run: _Run) -> Iterator[Table]:
        for offset, num_rows in run:
            block = Table.allocate(order, num_rows)
            self._file.seek(offset)
            for array in (block.rows, block.counts):
                array.data.cast("B")[:] = self._file.read(array.nbytes)
            yield block
