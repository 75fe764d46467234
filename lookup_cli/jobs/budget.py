"""The memory and the scratch folder of a big job."""

from dataclasses import dataclass
from pathlib import Path

from lookup_base.sizes import parse_size

DEFAULT_MEMORY = "2G"


@dataclass(frozen=True)
class Budget:
    memory: int  # Bytes of data, on top of the program itself.
    scratch: Path | None = None  # None means the output's folder, since /tmp may be in RAM.

    @classmethod
    def parse(cls, memory: str | int, scratch: Path | None = None) -> "Budget":
        return cls(parse_size("--memory", memory), scratch)
