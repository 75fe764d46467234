"""The tokens of a `tokenizer.json`, as a GGUF lists them."""

from collections.abc import Callable
from typing import Any

import gguf


def add_tokens(
    writer: gguf.GGUFWriter, tokenizer: dict[str, Any], size: int, spell: Callable[[str], str] = str
) -> None:
    """`spell` turns a piece of the vocabulary, but no added token, into llama.cpp's spelling."""
    spellings, kinds = [f"[PAD{token}]" for token in range(size)], [gguf.TokenType.UNUSED] * size
    for piece, token in tokenizer["model"]["vocab"].items():
        spellings[token], kinds[token] = spell(piece), gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        spellings[added["id"]], kinds[added["id"]] = added["content"], kind
    writer.add_token_list(spellings)
    writer.add_token_types(kinds)
