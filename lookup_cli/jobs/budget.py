"""The memory and the scratch folder of a big job."""

import re
from dataclasses import dataclass
from pathlib import Path

from lookup_base.errors import UsageError

MIN_MEMORY = 1 << 20
DEFAULT_MEMORY = "2G"


@dataclass(frozen=True)
class Budget:
    memory: int  # Bytes of data, on top of the program itself.
    scratch: Path | None = None  # None means the output's folder, since /tmp may be in RAM.

    @classmethod
    def parse(cls, memory: str | int, scratch: Path | None = None) -> "Budget":
        """Read "512M", "1.5G", "2GiB" or a number of bytes."""
        size = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt]?)(?:i?b)?", str(memory).strip().lower())
        if not size:
            raise UsageError(f"--memory: {memory!r} is not a size such as 512M or 2G")
        in_bytes = int(float(size[1]) * 1024 ** " kmgt".index(size[2] or " "))
        if in_bytes < MIN_MEMORY:
            raise UsageError(f"--memory: {memory} is below the minimum of 1M")
        return cls(in_bytes, scratch)
