"""Progress on stderr: a bar on a terminal, and a line now and then in a log."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator

from lookup_cli.cli.report.terminal import colour_is_welcome, in_units, note
from lookup_cli.jobs.settings import Progress

_FIRST_LINE_SECONDS = 1
_LINE_SECONDS = 5
_RATE_SECONDS = 0.5
_WARM_UP_BYTES = 1 << 20


class _Stage:
    """Works out the rate and the time left. `unit` names what a stage without a total counts."""

    def __init__(self, name: str, total: int | None, in_bytes: bool, unit: str) -> None:
        self.name, self.total, self._in_bytes, self._unit = name, total, in_bytes, unit
        self.done = 0
        self._mark = time.monotonic(), 0

    def advance(self, amount: int) -> None:
        # Loading and compiling come before the first real progress, and say nothing of the rate.
        is_warm = self.done >= min((self.total or 0) / 100, _WARM_UP_BYTES) and self.done > 0
        self.done += amount
        if not is_warm:
            self._mark = time.monotonic(), self.done

    def __str__(self) -> str:
        spell = in_units if self._in_bytes else "{:,.0f}".format
        seconds = time.monotonic() - self._mark[0]
        rate = (self.done - self._mark[1]) / seconds if seconds >= _RATE_SECONDS else 0
        speed = f", {spell(rate)}/s" if self._in_bytes and rate else ""
        if not self.total:
            return f"{spell(self.done)} {self._unit or 'so far'}{speed}"
        left = f", {max(self.total - self.done, 0) / rate:.0f} s left" if rate else ""
        return f"{spell(self.done)} of {spell(self.total)}{speed}{left}"


class _Lines(Progress):
    def begin(
        self, stage: str, total: int | None, *, in_bytes: bool = True, unit: str = ""
    ) -> None:
        self._stage = _Stage(stage, total, in_bytes, unit)
        self._next_line = time.monotonic() + _FIRST_LINE_SECONDS
        if in_bytes and (total or 0) > 1 << 22:
            note(f"{stage} {in_units(total or 0)}.")

    def advance(self, amount: int) -> None:
        self._stage.advance(amount)
        if time.monotonic() > self._next_line:
            self._next_line = time.monotonic() + _LINE_SECONDS
            note(f"{self._stage.name}: {self._stage}")


class _Bar(Progress):
    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, TextColumn
        from rich.progress import Progress as Display

        columns = (
            TextColumn("{task.description}"),
            BarColumn(),
            TextColumn("{task.fields[stage]}"),
        )
        self.display = Display(
            *columns,
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )

    def begin(
        self, stage: str, total: int | None, *, in_bytes: bool = True, unit: str = ""
    ) -> None:
        for task in self.display.task_ids:
            self.display.remove_task(task)
        self._stage = _Stage(stage, total, in_bytes, unit)
        self._task = self.display.add_task(stage, total=total, stage=self._stage)

    def advance(self, amount: int) -> None:
        self._stage.advance(amount)
        self.display.advance(self._task, amount)


@contextlib.contextmanager
def showing_progress(*, as_lines: bool = False) -> Iterator[Progress]:
    if sys.stderr.isatty() and not as_lines:
        bar = _Bar()
        with bar.display:
            yield bar
    else:
        yield _Lines()


class PrefillProgress:
    """A long prefill's progress: one line that a terminal redraws, or a line now and then."""

    def __init__(self) -> None:
        self._redraws, self._is_drawn = colour_is_welcome(sys.stderr), False
        self._next_line = time.monotonic() + (
            _FIRST_LINE_SECONDS if self._redraws else _LINE_SECONDS
        )

    def show(self, line: str, *, is_last: bool) -> None:
        self.clear()
        if is_last or time.monotonic() < self._next_line:
            return
        if self._redraws:
            # A line that wrapped could not be erased.
            width = (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
            print(line[:width], end="", file=sys.stderr, flush=True)
            self._is_drawn = True
        else:
            note(line)
            self._next_line = time.monotonic() + _LINE_SECONDS

    def clear(self) -> None:
        if self._is_drawn:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._is_drawn = False
