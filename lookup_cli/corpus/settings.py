"""What to read, and how. Light enough for `--help` to import."""

import codecs
from dataclasses import dataclass
from pathlib import Path

from cache_formats.support.errors import UsageError

STDIN = Path("-")
INPUT_FORMATS = ("text", "jsonl", "json", "csv")


@dataclass(frozen=True)
class Input:
    path: Path  # A file, a folder, or STDIN.
    binary: bool = False  # Take the bytes as they are, as `-bf` does.

    def __str__(self) -> str:
        return "standard input" if self.path == STDIN else str(self.path)


@dataclass(frozen=True, kw_only=True)
class Reading:
    encoding: str | None = None  # For text without a byte order mark. None is UTF-8.
    escape: bool = False
    field: str | None = None  # The field to read from each record of a log.
    prompt_field: str | None = None
    input_format: str | None = None  # None takes the format from each file's name.
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    is_one_of_many: bool = False

    def __post_init__(self) -> None:
        if self.input_format not in (None, *INPUT_FORMATS):
            choices = ", ".join(INPUT_FORMATS)
            raise UsageError(f"--input-format: {self.input_format!r} is not one of {choices}")
        try:
            "".encode(self.encoding or "utf-8")
            codecs.getincrementaldecoder(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UsageError(
                f"--encoding: {self.encoding!r} is not a text encoding; try cp1252 or utf-16"
            ) from None
