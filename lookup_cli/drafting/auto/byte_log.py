"""The prompt and the answer as bytes, so that a match survives another split into tokens."""

from typing import NamedTuple

import numpy as np

from cache_formats.tables import BREAK, Tokens
from lookup_base.jit import inline, kernel, subroutine
from lookup_cli.drafting.auto.token_log import START, Log, append, new_log, truncate, with_space
from lookup_cli.drafting.growing import with_room
from lookup_cli.drafting.spelling import Bytes, Spelling, span_of

MAX_TOKEN_BYTES = 32  # Only a longer token's last bytes are logged.


class ByteLog(NamedTuple):
    folded: Log  # Its "tokens" are bytes, with capitals as small letters.
    text: Bytes
    token_at: Tokens  # The token that starts at each byte, or BREAK.
    spelling: Spelling


def new_byte_log(spelling: Spelling) -> ByteLog:
    size = len((folded := new_log(1 << 16)).tokens)
    return ByteLog(folded, np.zeros(size, np.uint8), np.zeros(size, np.int32), spelling)


def with_byte_space(log: ByteLog, num_bytes: int) -> ByteLog:
    if (folded := with_space(log.folded, num_bytes)) is log.folded:
        return log
    size = len(folded.tokens)
    return ByteLog(folded, with_room(log.text, size), with_room(log.token_at, size), log.spelling)


def with_text(log: ByteLog, kept: Tokens, added: Tokens) -> ByteLog:
    """Cut the log back to its first tokens `kept`, and add others."""
    truncate(log.folded, START + _count_bytes(log.spelling, kept))
    added = np.require(added, np.int32, ["C", "W"])
    log = with_byte_space(log, _count_bytes(log.spelling, added))
    _extend(log, added)
    return log


@inline
def is_in_word(byte: int) -> bool:
    """For a folded byte."""
    return byte >= 128 or 97 <= byte <= 122 or 48 <= byte <= 57


@subroutine
def write_token(log: ByteLog, token: int, at: int) -> int:
    """Write a token's bytes from `at` on, where no hash chain points yet. Return their end."""
    start, end = span_of(log.spelling, token)
    for index in range(max(start, end - MAX_TOKEN_BYTES), end):
        byte = log.text[at] = log.spelling.text[index]
        log.folded.tokens[at] = byte + 32 * (65 <= byte <= 90)
        log.token_at[at] = token if index == start else BREAK
        at += 1
    return at


@subroutine
def append_token(log: ByteLog, token: int) -> None:
    start = log.folded.size[0]
    for at in range(start, write_token(log, token, start)):
        append(log.folded, log.folded.tokens[at])


@kernel
def _extend(log: ByteLog, tokens: Tokens) -> None:
    for token in tokens:
        append_token(log, token)


@kernel
def _count_bytes(spelling: Spelling, tokens: Tokens) -> int:
    count = 0
    for token in tokens:
        start, end = span_of(spelling, token)
        count += min(end - start, MAX_TOKEN_BYTES)
    return count
