"""The table from a candidate token to its row of evidence."""

from cache_formats.tables import BREAK
from lookup_base.jit import inline
from lookup_cli.drafting.auto.layout import MAX_SEEN, NUM_FIELDS, Position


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
