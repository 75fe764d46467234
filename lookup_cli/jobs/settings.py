"""What a caller gives a big job: memory, a scratch folder, and a place to report progress."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from lookup_cli.base.limits import parse_size

DEFAULT_MEMORY = "2G"


@dataclass(frozen=True)
class Budget:
    memory: int  # Bytes of data, on top of the program itself.
    scratch: Path | None = None  # None means the output's folder, since /tmp may be in RAM.

    @classmethod
    def parse(cls, memory: str | int, scratch: Path | None = None) -> "Budget":
        return cls(parse_size("--memory", memory), scratch)


class Progress(Protocol):
    def begin(
        self, stage: str, total: int | None, *, in_bytes: bool = True, unit: str = ""
    ) -> None: ...

    def advance(self, amount: int) -> None: ...


class Silent:
    def begin(
        self, stage: str, total: int | None, *, in_bytes: bool = True, unit: str = ""
    ) -> None:
        """Nobody is watching."""

    def advance(self, amount: int) -> None:
        """Nobody is watching."""


SILENT = Silent()
