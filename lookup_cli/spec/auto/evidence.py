"""Collecting the candidate tokens for one position, with each source's evidence for them."""

from cache_formats.identity import MAX_ORDER
from cache_formats.packed import (
    NO_KEY,
    NUM_KEYS,
    NUM_LEADERS,
    find_key,
    follower_count,
    followers_of_key,
    has_summary,
    leader,
    read_follower,
    summarize,
)
from cache_formats.support.jit import inline, subroutine
from cache_formats.tables import BREAK, Tokens
from lookup_cli.llama.spelling import longest_token
from lookup_cli.spec.auto.layout import (
    ALIGNED,
    ANSWER_LOG,
    BARE_IS_NAME,
    BARE_RANK,
    BYTE_END,
    BYTE_LONGEST,
    BYTE_RECENT,
    BYTE_RESPLIT,
    BYTE_WORD,
    CONTEXT_LOG,
    CURSOR_AT,
    CURSOR_FIELDS,
    CURSOR_IDLE,
    CURSOR_LOG,
    CURSOR_RUN,
    CURSOR_SIZE,
    CURSORS,
    DISTANCE,
    EXPECTED,
    HITS,
    LEVELS,
    LOG_FIELDS,
    LONGEST,
    MAX_CANDIDATES,
    MAX_SEEN,
    NEAR_LENGTH,
    NEAR_OFFSET,
    NUM_BANDS,
    NUM_CURSORS,
    NUM_FIELDS,
    NUM_GENERATED,
    NUM_LOGS,
    NUM_LOOKUPS,
    PASSED_OVER,
    RECENT,
    RESUMES,
    SIMILAR,
    SKIP_SIMILAR,
    SKIPS,
    STORED,
    TRAIL_SIZE,
    WORD_CURSOR,
    Integers,
    Position,
    Stores,
)
from lookup_cli.spec.auto.logs import (
    CHAIN_ORDERS,
    START,
    UNIGRAM_MASK,
    WINDOW,
    ByteLog,
    Log,
    bucket_of,
    compare,
    is_in_word,
    write_token,
)
from lookup_cli.spec.auto.recycling import NUM_EXPECTED, find_entry

# Only the latest matches on each chain are read, which bounds the time and favours recent text.
_MAX_VISITS = (64, 48, 24, 12)
_MAX_SKIP_VISITS = 16
_CHAIN_LEVELS = (0, 1, 3, 5, len(LEVELS))  # Each chain counts the levels up to the next one's.
_NEAR_BEFORE, _NEAR_AFTER = 4, 48
# The match length that moves each cursor to a new place. The first cursor jumps readily, and the
# second stays with its copy.
_JUMP_LENGTHS = (4, 12)


@subroutine
def gather(stores: Stores, position: Position, trail: Integers, end: int) -> None:
    """Collect the evidence for what follows the context log's first `end` tokens."""
    context = stores.logs[CONTEXT_LOG].tokens
    for slot in range(len(position.slots)):
        position.slots[slot] = 0
    position.seen[0] = 0
    for field in range(NUM_FIELDS):
        position.evidence[0, field] = 0
    for cursor in range(NUM_CURSORS):
        if trail[cursor * CURSOR_SIZE + CURSOR_RUN]:
            _near_cursor(stores, position, trail, cursor, end)
    for kind in range(NUM_LOOKUPS):
        back = int(kind == PASSED_OVER)
        slot, key = find_entry(stores.expectations, context, end - back, 1 if back else kind)
        entry = stores.expectations[slot]
        for place in range(NUM_EXPECTED if entry.key == key else 0):
            if entry.probs[place] > 0 and not (back and entry.tokens[place] == context[end - 1]):
                position.evidence[row_for(position, entry.tokens[place]), EXPECTED + kind] = (
                    entry.probs[place]
                )
                position.evidence[0, EXPECTED + kind] += entry.probs[place]
    for cache in range(2):
        _from_stored(stores, position, cache, end)
    for index in range(NUM_LOGS):
        _from_log(stores.logs[index], index * LOG_FIELDS, position, context, end)
    from_bytes(stores, position, trail, end)
    for token in stores.frequent:
        if position.seen[0] < MAX_CANDIDATES:
            row_for(position, token)


@subroutine
def _from_log(log: Log, base: int, position: Position, context: Tokens, end: int) -> None:
    evidence = position.evidence
    for chain in range(len(CHAIN_ORDERS) - 1, -1, -1):
        at, num_matches = log.latest[chain, bucket_of(context, end, CHAIN_ORDERS[chain])], 0
        for _ in range(_MAX_VISITS[chain]):
            if not at:
                break
            length, similar = compare(context, end, log.tokens, at)
            if length >= CHAIN_ORDERS[chain]:
                row = row_for(position, log.tokens[at])
                for level in range(_CHAIN_LEVELS[chain], _CHAIN_LEVELS[chain + 1]):
                    evidence[row, base + level] += length >= LEVELS[level]
                    evidence[0, base + level] += length >= LEVELS[level]
                num_matches += 1
                if chain < 3:
                    evidence[row, base + RECENT + chain] += 1 / num_matches
                if length > evidence[row, base + LONGEST]:
                    evidence[row, base + LONGEST] = length
                    evidence[row, base + DISTANCE] = log.size[0] - at
                evidence[row, base + SIMILAR] = max(evidence[row, base + SIMILAR], similar)
                evidence[0, base + LONGEST] = max(evidence[0, base + LONGEST], length)
                evidence[0, base + SIMILAR] = max(evidence[0, base + SIMILAR], similar)
            at = log.earlier[at, chain]

    # Skip-grams: matches that ignore the last token, as in lines that differ in one name or number.
    at = log.latest[1, bucket_of(context, end - 1, 2)]
    for _ in range(_MAX_SKIP_VISITS):
        if not at:
            break
        length, similar = compare(context, end - 1, log.tokens, at)
        if length >= 2 and at + 1 < log.size[0] and log.tokens[at] != context[end - 1]:
            row = row_for(position, log.tokens[at + 1])
            evidence[row, base + SKIPS] += 1
            evidence[0, base + SKIPS] += 1
            evidence[row, base + SKIP_SIMILAR] = max(evidence[row, base + SKIP_SIMILAR], similar)
        at = log.earlier[at, 1]


@subroutine
def _near_cursor(
    stores: Stores, position: Position, trail: Integers, cursor: int, end: int
) -> None:
    """Add the tokens near a cursor: after an edit, a copy tends to resume where it broke off."""
    own, base = cursor * CURSOR_SIZE, CURSORS + cursor * CURSOR_FIELDS
    log, at = stores.logs[trail[own + CURSOR_LOG]], trail[own + CURSOR_AT]
    context, evidence = stores.logs[CONTEXT_LOG].tokens, position.evidence
    size = end if trail[own + CURSOR_LOG] == CONTEXT_LOG else log.size[0]
    aligned = at + trail[own + CURSOR_IDLE]
    if at < size:
        evidence[row_for(position, log.tokens[at]), base + RESUMES] = 1
    if aligned < size:
        evidence[row_for(position, log.tokens[aligned]), base + ALIGNED] = 1
    for near in range(max(START, at - _NEAR_BEFORE), min(size, at + _NEAR_AFTER)):
        if log.tokens[near - 1] == context[end - 1]:
            row = row_for(position, log.tokens[near])
            length, _ = compare(context, end, log.tokens, near)
            if length > evidence[row, base + NEAR_LENGTH]:
                evidence[row, base + NEAR_LENGTH] = length
                evidence[row, base + NEAR_OFFSET] = near - at


@subroutine
def _from_stored(stores: Stores, position: Position, cache: int, end: int) -> None:
    words, layout = stores.stored[cache]
    context, spans = stores.logs[CONTEXT_LOG].tokens, position.spans[cache]
    for band in range(NUM_BANDS):
        spans[band, 0] = spans[band, 1] = spans[band, 2] = 0
    for order in range(1, MAX_ORDER + 1):
        key = find_key(words, layout, context, end, order) if layout[order, NUM_KEYS] else NO_KEY
        if key != NO_KEY:
            band = min(order, NUM_BANDS) - 1
            spans[band, 0], spans[band, 1] = followers_of_key(words, layout, order, key)
    for band in range(NUM_BANDS):
        start, stop = spans[band, 0], spans[band, 1]
        total = spans[band, 2] = max(0, summarize(words, start, stop)[0])
        at = rank = 0
        while rank < NUM_LEADERS if has_summary(start, stop) else start + at < stop:
            if has_summary(start, stop):
                token = leader(words, start, rank)
                count, rank = follower_count(words, start, stop, token), rank + 1
            else:
                token, count, after = read_follower(words, start + at, stop)
                at = after - start
            row = row_for(position, token)
            share = (band + 1) * count / (total + 1)
            position.evidence[row, STORED + cache] = max(
                position.evidence[row, STORED + cache], share
            )


@subroutine
def follow(
    stores: Stores,
    position: Position,
    trail: Integers,
    token: int,
    is_best_guess: bool,
    after: Integers,
) -> None:
    """Write to `after` the trail that follows `token`. `after` may be `trail` itself."""
    row = position.slots[find_slot(position, token)]
    evidence = position.evidence[row]
    for field in range(TRAIL_SIZE):
        after[field] = trail[field]
    after[HITS] = (trail[HITS] << 1 | is_best_guess) & 0xFFFFFFFF
    after[NUM_GENERATED] += 1
    if row and evidence[BYTE_END]:
        after[WORD_CURSOR] = int(evidence[BYTE_END])
    longest = best_log = 0
    for index in range(NUM_LOGS if row else 0):
        if evidence[index * LOG_FIELDS + LONGEST] > longest:
            longest, best_log = int(evidence[index * LOG_FIELDS + LONGEST]), index
    for cursor in range(NUM_CURSORS):
        own, base = cursor * CURSOR_SIZE, CURSORS + cursor * CURSOR_FIELDS
        if row and not after[own + CURSOR_IDLE] and evidence[base + RESUMES]:
            after[own + CURSOR_AT] += 1
        elif row and evidence[base + NEAR_LENGTH] >= min(max(longest, 2), 4):
            after[own + CURSOR_AT] += int(evidence[base + NEAR_OFFSET]) + 1
        elif longest + 1 >= _JUMP_LENGTHS[cursor]:
            distance = int(evidence[best_log * LOG_FIELDS + DISTANCE])
            after[own + CURSOR_LOG], after[own + CURSOR_RUN] = best_log, longest
            after[own + CURSOR_AT] = max(START, stores.logs[best_log].size[0] - distance + 1)
        else:
            after[own + CURSOR_IDLE] += 1
            continue
        after[own + CURSOR_RUN] += 1
        after[own + CURSOR_IDLE] = 0


_MAX_BYTE_VISITS = (24, 16, 8, 4)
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
            _MAX_BYTE_VISITS[chain] if order >= _MIN_BYTES or order <= word < 2 * order else 0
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


@inline
def find_slot(position: Position, token: int) -> int:
    slot = (token * 40503 >> 4) & (2 * MAX_SEEN - 1)
    while position.slots[slot] and position.seen[position.slots[slot]] != token:
        slot = (slot + 1) & (2 * MAX_SEEN - 1)
    return slot


@inline
def row_for(position: Position, token: int) -> int:
    """Return the token's evidence row, adding one if need be. Overflow goes to a spare last row."""
    slot = find_slot(position, token)
    if not position.slots[slot]:
        if token == BREAK or position.seen[0] == MAX_SEEN - 1:
            return MAX_SEEN
        position.seen[0] += 1
        row = position.slots[slot] = position.seen[0]
        position.seen[row] = token
        for field in range(NUM_FIELDS):
            position.evidence[row, field] = 0
    return position.slots[slot]
