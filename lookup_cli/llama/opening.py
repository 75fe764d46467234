"""Opening a tokenizer, without importing llama.cpp for jobs that need none."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lookup_cli.llama.tokenizer import Tokenizer


def open_tokenizer(model: Path) -> "Tokenizer":
    from lookup_cli.llama.tokenizer import Tokenizer

    return Tokenizer.open(model)
