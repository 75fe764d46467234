"""Evidence from matches by bytes: " Oslo" in the prompt gives "Os" after a quote, and then "lo"."""

from cache_formats.tables import BREAK
from lookup_base.jit import inline, subroutine
from lookup_cli.drafting.auto.byte_log import ByteLog, is_in_word, write_token
from lookup_cli.drafting.auto.evidence_rows import row_for
from lookup_cli.drafting.auto.layout import (
    ANSWER_LOG,
    BARE_IS_NAME,
    BARE_RANK,
    BYTE_END,
    BYTE_LONGEST,
    BYTE_RECENT,
    BYTE_RESPLIT,
    BYTE_WORD,
    CONTEXT_LOG,
    WORD_CURSOR,
    Integers,
    Position,
    Stores,
)
from lookup_cli.drafting.auto.token_log import (
    CHAIN_ORDERS,
    START,
    UNIGRAM_MASK,
    WINDOW,
    bucket_of,
    compare,
)
from lookup_cli.drafting.spelling import longest_token

_MAX_VISITS = (24, 16, 8, 4)
_MIN_BYTES = 4  # Of a match that is not a whole word's beginning.
_SPACE, _QUOTE, _APOSTROPHE, _BACKTICK, _STAR = b" \"'`*"
_NUM_BARE, _BARE_REACH = 6, 160


@subroutine
def from_bytes(stores: Stores, position: Position, trail: Integers, end: int) -> None:
    text, context = stores.text, stores.logs[CONTEXT_LOG]
    log, evidence = text.folded, position.evidence
    size = last = log.size[0]
    for at in range(context.size[0], end):  # The draft's path.
        last = write_token(text, context.tokens[at], last)
    word = 0
    while word < WINDOW - 1 and is_in_word(log.tokens[last - 1 - word]):
        word += 1
    evidence[0, BYTE_WORD], num_matches = word, 0
    for chain in range(len(CHAIN_ORDERS) - 1, -1, -1):
        order = CHAIN_ORDERS[chain]
        at = log.latest[chain, bucket_of(log.tokens, last, order)]
        for _ in range(
            _MAX_VISITS[chain] if order >= _MIN_BYTES or order <= word < 2 * order else 0
        ):
            if not at:
                break
            length, _ = compare(log.tokens, last, log.tokens, at)
            is_word = 0 < word <= length and not is_in_word(log.tokens[at - 1 - word])
            is_chains_own = length < 2 * order or chain == len(CHAIN_ORDERS) - 1
            if is_word if order < _MIN_BYTES else order <= length and is_chains_own:
                row, num_matches = row_for(position, _token_from(text, at, size)), num_matches + 1
                evidence[row, BYTE_RECENT] += 1 / num_matches
                if length > evidence[row, BYTE_LONGEST]:
                    evidence[row, BYTE_LONGEST], evidence[row, BYTE_WORD] = length, word * is_word
                    evidence[row, BYTE_RESPLIT] = text.token_at[at] == BREAK
                    evidence[row, BYTE_END] = at * (is_word and at < stores.answer_start)
                evidence[0, BYTE_LONGEST] = max(evidence[0, BYTE_LONGEST], length)
            at = log.earlier[at, chain]
    byte = log.tokens[last - 1]
    if byte in (_QUOTE, _APOSTROPHE, _BACKTICK, _STAR) and not is_in_word(log.tokens[last - 2]):
        _bare_words(stores, position, trail[WORD_CURSOR])


@inline
def _token_from(text: ByteLog, at: int, size: int) -> int:
    token = text.token_at[at]
    return token if token != BREAK else longest_token(text.spelling, text.text, at, size)


@subroutine
def _bare_words(stores: Stores, position: Position, cursor: int) -> None:
    """After an opening quote, a word of the prompt comes without its space.

    Words tend to be taken in their order, so these are the next ones after the last that was
    copied, or else the prompt's last. Common words are passed over.
    """
    text, end, rank = stores.text, stores.answer_start, 0
    first = max(START, cursor or end - _BARE_REACH)
    common = stores.logs[ANSWER_LOG]
    position.evidence[0, BARE_RANK] = 1 + (cursor > 0)
    for at in range(first, min(end, first + _BARE_REACH)):
        byte, starts_word = text.text[at], is_in_word(text.folded.tokens[at])
        if starts_word and 0 < text.text[at - 1] <= _SPACE and rank < _NUM_BARE:
            spaced = max(text.token_at[at - 1], text.token_at[at])
            is_rare = 5000 * common.unigrams[spaced & UNIGRAM_MASK] < common.size[0]
            if is_rare:
                row = row_for(position, longest_token(text.spelling, text.text, at, end))
                rank += 1
                if not position.evidence[row, BARE_RANK]:
                    position.evidence[row, BARE_RANK] = 1 / rank
                    position.evidence[row, BARE_IS_NAME] = 65 <= byte <= 90
