"""What tells one kind of cache from another. Light enough for `--help` to import."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path


class Format(StrEnum):
    LLAMA = "llama"
    MAPPED = "mapped"

    @classmethod
    def for_name(cls, path: Path) -> "Format":
        return cls.MAPPED if path.suffix.lower() == ".lkc" else cls.LLAMA


@dataclass(frozen=True)
class Vocabulary:
    """Names a tokenizer. Two with one fingerprint give ordinary text the same ids."""

    name: str
    fingerprint: str
    size: int

    def __str__(self) -> str:
        return f"{self.name} ({self.size:,} tokens, fingerprint {self.fingerprint[:8]})"
