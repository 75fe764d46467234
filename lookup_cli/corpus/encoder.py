"""What the corpus needs of a tokenizer."""

from typing import Protocol

from cache_formats.tables import Tokens


class Encoder(Protocol):
    size: int
    merges_bytes: bool  # Whether tokens spell out the text, as with BPE and SentencePiece.
    opening: Tokens
    closing: Tokens

    @property
    def pieces(self) -> list[bytes]: ...

    @property
    def special_tokens(self) -> list[int]: ...

    def encode(self, text: bytes) -> Tokens: ...


def encode_after(encoder: Encoder, lead: bytes, text: bytes) -> Tokens:
    """Tokenize `text` as it would be after `lead`, given that no token spans the two."""
    return (
        encoder.encode(lead + text)[len(encoder.encode(lead)) :] if lead else encoder.encode(text)
    )
