"""Token recycling: the model's top tokens after recent keys, kept from logits already computed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cache_formats.hashing import extend_hash, place_of
from cache_formats.learned import ANY, RECORD, Expected
from cache_formats.support.jit import inline, kernel
from cache_formats.tables import Tokens

Expectations = NDArray[Any]
Floats = NDArray[np.float32]

NUM_EXPECTED = 4
# A key is the last token, the last two, or the two before the last. The third kind lets the model's
# prediction after a rejected token serve for the token that replaced it.
NUM_KEY_KINDS = 3
KEY_TOKENS = 3
_FIELDS = ["after", "tokens", "probs"]
_IS_IN_KEY = np.array([[0, 0, 1], [0, 1, 1], [1, 1, 0]], bool)
# Only entries that this process has written have an `after`, and only those entries are saved.
_ENTRY = np.dtype([("key", np.int32), *RECORD.descr])


def new_expectations(stored: Expected) -> Expectations:
    table = np.zeros(1 << 16, _ENTRY)
    table["after"] = ANY
    for kind, is_in_key in enumerate(_IS_IN_KEY):
        if len(records := stored[_have_key(stored, is_in_key)]):
            _restore(table, kind, *(np.ascontiguousarray(records[name]) for name in _FIELDS))
    return table


def written(table: Expectations) -> Expected:
    table = table.copy()  # The step thread may be writing to it.
    is_written = np.any([_have_key(table, is_in_key) for is_in_key in _IS_IN_KEY], axis=0)
    return table[is_written][_FIELDS].astype(RECORD)


def _have_key(records: Expected, is_in_key: NDArray[np.bool_]) -> Any:
    return ((records["after"] >= 0) == is_in_key).all(axis=1)


@kernel
def _restore(table: Expectations, kind: int, after: Tokens, tokens: Tokens, probs: Floats) -> None:
    for row in range(len(after)):
        slot, key = find_entry(table, after[row], KEY_TOKENS, kind)
        entry = table[slot]
        entry.key = key
        for place in range(NUM_EXPECTED):
            entry.tokens[place], entry.probs[place] = tokens[row, place], probs[row, place]


@inline
def find_entry(table: Expectations, tokens: Tokens, end: int, kind: int) -> tuple[int, int]:
    """Return the key's slot, and the check value that the slot holds if it belongs to this key."""
    key_hash = extend_hash(kind, tokens[end - 2] if kind else 0)
    key_hash = extend_hash(key_hash, tokens[end - 3] if kind == 2 else tokens[end - 1])
    return place_of(key_hash, len(table)), (key_hash >> 16) & 0x3FFFFFFF | 1


@kernel
def remember(table: Expectations, endings: Tokens, tokens: Tokens, probs: Floats) -> None:
    """Blend each row's top tokens into the entries for the keys in that row's `endings`."""
    for row in range(len(endings)):
        for kind in range(NUM_KEY_KINDS):
            slot, key = find_entry(table, endings[row], KEY_TOKENS, kind)
            entry = table[slot]
            kept = 0.5 if entry.key == key else 0.0
            entry.key = key
            for place in range(KEY_TOKENS):
                entry.after[place] = endings[row, place] if _IS_IN_KEY[kind, place] else ANY
            for place in range(NUM_EXPECTED):
                entry.probs[place] *= kept
            for rank in range(NUM_EXPECTED):
                _blend(entry, tokens[row, rank], (1 - kept) * probs[row, rank])


@inline
def _blend(entry: Any, token: int, prob: float) -> None:
    weakest = 0
    for place in range(NUM_EXPECTED):
        if entry.tokens[place] == token:
            entry.probs[place] += prob
            return
        if entry.probs[place] < entry.probs[weakest]:
            weakest = place
    if prob > entry.probs[weakest]:
        entry.tokens[weakest], entry.probs[weakest] = token, prob
