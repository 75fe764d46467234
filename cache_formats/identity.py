"""A cache's format and tokenizer. This module is light enough for `--help` to import."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

MAX_ORDER = 8  # The most tokens in a key.


class Format(StrEnum):
    LLAMA = "llama"
    MAPPED = "mapped"

    @classmethod
    def for_name(cls, path: Path) -> "Format":
        return cls.MAPPED if path.suffix.lower() == ".lkc" else cls.LLAMA


@dataclass(frozen=True)
class Vocabulary:
    """Identifies a tokenizer. Tokenizers with equal fingerprints give ordinary text equal ids."""

    name: str
    fingerprint: str
    size: int

    def __str__(self) -> str:
        return f"{self.name} ({self.size:,} tokens, fingerprint {self.fingerprint[:8]})"
