"""The names of entries. A key stands for a whole prefix, and for all that computed its KV state."""

import hashlib
from typing import NamedTuple

from cache_formats.tables import Tokens

KEY_BYTES = 32


class Span(NamedTuple):
    """The tokens whose cells an entry holds: a whole block, or the beginning of one."""

    start: int
    end: int
    is_checkpoint: bool = False  # Whether the entry also has the recurrent state at `end`.


def digest(*parts: bytes) -> bytes:
    return hashlib.blake2b(b"".join(parts), digest_size=KEY_BYTES).digest()


class Keys:
    """The keys of one text, which may grow. Each block's key is hashed into those after it."""

    def __init__(self, root: bytes, block_size: int) -> None:
        self._chain, self._block_size = [root], block_size

    def span(self, end: int, *, is_checkpoint: bool = False) -> Span:
        return Span((end - 1) // self._block_size * self._block_size, end, is_checkpoint)

    def of(self, span: Span, tokens: Tokens) -> bytes:
        number = span.start // self._block_size
        while len(self._chain) <= number:
            self._chain.append(self.of(self.span(len(self._chain) * self._block_size), tokens))
        own = tokens[span.start : span.end].astype("<i4").tobytes()
        return digest(self._chain[number], bytes([span.is_checkpoint]), own)
