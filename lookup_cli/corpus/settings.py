"""What to read, and how. Light enough for `--help` to import."""

import codecs
from dataclasses import dataclass
from pathlib import Path

from cache_formats.support.errors import UsageError
from lookup_cli.base.settings import Settings, setting

STDIN = Path("-")
INPUT_FORMATS = ("text", "jsonl", "json", "csv", "parquet")


@dataclass(frozen=True)
class Input:
    path: Path  # A file, a folder, or STDIN.
    binary: bool = False  # Take the bytes as they are, as `-bf` does.

    def __str__(self) -> str:
        return "standard input" if self.path == STDIN else str(self.path)


@dataclass(frozen=True, kw_only=True)
class Reading(Settings):
    PANEL = "Input"

    encoding: str | None = setting(
        "--encoding",
        "The encoding of files without a byte order mark.",
        usual="UTF-8",
        metavar="NAME",
    )
    escape: bool | None = setting(
        "--escape/--no-escape -e",
        r"Read escapes such as \n and \t.",
        usual="in a raw -p, not in a message",
    )
    field: str | None = setting(
        "--field", "The field to read from each record of a log.", metavar="NAME"
    )
    prompt_field: str | None = setting(
        "--prompt-field", "In a log, the prompt's field. --field is the answer's.", metavar="NAME"
    )
    input_format: str | None = setting(
        "--input-format", "How to parse the files.", usual="by their names", choices=INPUT_FORMATS
    )
    include: tuple[str, ...] = setting(
        "--include", "In a folder, read only matching files.", (), metavar="GLOB"
    )
    exclude: tuple[str, ...] = setting(
        "--exclude", "Skip matching files and folders.", (), metavar="GLOB"
    )
    is_one_of_many: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "input_format", self.input_format and self.input_format.lower())
        super().__post_init__()
        try:
            "".encode(self.encoding or "utf-8")
            codecs.getincrementaldecoder(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UsageError(
                f"--encoding: {self.encoding!r} is not a text encoding; try cp1252 or utf-16"
            ) from None
