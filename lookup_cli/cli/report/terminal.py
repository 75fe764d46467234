"""Writing to a terminal or a pipe. Control codes in users' text are escaped."""

import json
import logging
import os
import re
import sys
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TextIO

from cache_formats.support.errors import InputError, blaming

# C0 and C1 controls, DEL, and lone surrogates from file names that are not valid Unicode.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_file_log = logging.Logger("--log-file")
_file_log.addHandler(logging.NullHandler())


def printable(text: str, keep: str = "") -> str:
    r"""Spell control codes out ("\x1b"), so that a terminal shows them and does not obey them."""
    return _CONTROLS.sub(
        lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text
    )


def to_stderr(line: str) -> None:
    """Print a line on stderr. If that pipe is closed, discard the line and carry on."""
    _file_log.info(re.sub(r"\x1b\[\d+m", "", line))
    try:
        print(line, file=sys.stderr, flush=True)
    except BrokenPipeError:
        silence(sys.stderr)


def silence(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def note(message: str) -> None:
    to_stderr(printable(message))


def colour_is_welcome(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def _wrapped(text: str, indent: int = 0) -> str:
    """On a terminal, break lines between words."""
    if not sys.stderr.isatty():
        return text
    width = max(os.get_terminal_size(sys.stderr.fileno()).columns or 80, indent + 10)
    return textwrap.fill(text, width, subsequent_indent=" " * indent, break_on_hyphens=False)


def wrapped_note(message: str, indent: int = 0) -> None:
    to_stderr(_wrapped(printable(message), indent))


def quiet_note(message: str) -> None:
    text = _wrapped(printable(message))
    to_stderr(f"\x1b[2m{text}\x1b[0m" if colour_is_welcome(sys.stderr) else text)


def says_yes(reply: str) -> bool:
    return reply.strip().lower() in ("y", "yes")


def print_json(result: Mapping[str, object]) -> None:
    print(json.dumps(result, allow_nan=False))


def print_table(rows: Sequence[Sequence[object]], align: str = "") -> None:
    """Print columns. `align` has "<" or ">" for each; they go left by default."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        sides = align.ljust(len(row), "<")
        padded = (f"{c:{side}{width}}" for c, side, width in zip(row, sides, widths, strict=True))
        print("  ".join(padded).rstrip())


def in_units(num_bytes: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if num_bytes < 1000:
            return f"{num_bytes:.0f} {unit}" if unit == "bytes" else f"{num_bytes:.1f} {unit}"
        num_bytes /= 1000
    return f"{num_bytes:.1f} GB"


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        wrapped_note(record.getMessage())


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        _file_log.removeHandler(self)
        note(f"{self.baseFilename}: cannot write the log: {sys.exception()}. It ends here.")


def show_log(*, verbose: bool = False, file: Path | None = None) -> None:
    """Print the library's notes on stderr, and with `verbose` llama.cpp's log too.

    All that goes there is also added to `file`.
    """
    logger = logging.getLogger("lookup")
    logger.handlers, logger.propagate = [_Notes()], False
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    del _file_log.handlers[1:]
    if file:
        with blaming(file, "write the log"):
            if file.is_file():
                with file.open("rb") as old:
                    if b"\0" in old.read(4096):
                        raise InputError(f"{file}: is not text, so --log-file would damage it")
            handler = _LogFile(file, encoding="utf-8")
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        _file_log.addHandler(handler)
