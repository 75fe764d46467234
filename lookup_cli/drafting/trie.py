"""Counts that change: a trie of n-grams in one open-addressed table.

The node of (a, b, c) holds how often c followed (a, b). Its slot comes from a hash of the
tokens, not of its parent's slot, so the loads for several suffixes need not wait for each other.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cache_formats.jit import inline, kernel
from cache_formats.tables import MAX_COUNT, Counts, Rows, Table, token_at

Nodes = NDArray[Any]
Slots = NDArray[np.int32]

NODE = np.dtype(
    [
        ("token", np.int32),
        ("parent", np.int32),  # FREE in an unused slot.
        ("count", np.int32),
        ("sibling", np.int32),  # A node's children form a ring.
        ("best", np.int32),  # The child with the largest count, and the lowest id on a tie.
        ("best_count", np.int32),
        ("total", np.int64),
    ]
)
FREE = ABSENT = 0  # Slot 0 stands for any n-gram that is not there: its total stays 0.
TOP = 1  # The empty n-gram.
_RESERVED = 2
_MULTIPLIER = 0x1E3779B97F4A7C15


class Trie:
    def __init__(self, capacity: int = 64) -> None:
        self.nodes: Nodes = _aligned_zeros(capacity * 3 // 2 + 2 * _RESERVED)
        self.nodes["parent"][:_RESERVED] = -1
        # How many nodes there are, then their slots, parents first.
        self.slots: Slots = np.zeros(capacity + 1, np.int32)

    def __len__(self) -> int:
        return int(self.slots[0])

    def reserve(self, num_new: int) -> bool:
        """Make room for more nodes. Return whether the present ones moved."""
        needed = len(self) + num_new
        if needed < len(self.slots):
            return False
        larger = Trie(max(needed, 2 * len(self.slots)))
        larger.add_trie(self)
        self.nodes, self.slots = larger.nodes, larger.slots
        return True

    def add_trie(self, other: "Trie") -> None:
        self.reserve(len(other))
        places = np.empty((len(other.nodes), 2), np.int64)
        _add_trie(self.nodes, self.slots, other.nodes, other.slots, places)

    def add_table(self, table: Table) -> None:
        done = 0
        while done < len(table):
            self.reserve(len(table) - done + table.order + 1)
            rest = table[done:]
            done += _add_rows(self.nodes, self.slots, rest.rows, rest.counts, table.order)

    def clear(self) -> None:
        _clear(self.nodes, self.slots)


def _aligned_zeros(size: int) -> Nodes:
    """Keep each node within one cache line."""
    raw = np.zeros((size + 1) * NODE.itemsize, np.uint8)
    start = -raw.ctypes.data % NODE.itemsize
    return raw[start : start + size * NODE.itemsize].view(NODE)


@inline
def extend_hash(prefix_hash: int, token: int) -> int:
    return (prefix_hash + token + 1) * _MULTIPLIER


@inline
def place_of(gram_hash: int, size: int) -> int:
    return (((gram_hash >> 32) & 0xFFFFFFFF) * size) >> 32


@inline
def node_at(nodes: Nodes, slot: int) -> Any:
    return nodes[np.uint64(slot)]


@inline
def _probe(nodes: Nodes, gram_hash: int, parent: int, token: int) -> int:
    """Return the slot that holds this child, or else the free one where it belongs."""
    slot = place_of(gram_hash, len(nodes))
    while True:
        node = node_at(nodes, slot)
        if ((node.parent == parent) & (node.token == token)) | (node.parent == FREE):
            return slot
        slot = slot + 1 if slot + 1 < len(nodes) else 0


@inline
def find(nodes: Nodes, gram_hash: int, parent: int, token: int) -> int:
    if parent == ABSENT:
        return ABSENT
    slot = _probe(nodes, gram_hash, parent, token)
    return ABSENT if node_at(nodes, slot).parent == FREE else slot


@inline
def add(nodes: Nodes, slots: Slots, gram_hash: int, parent: int, token: int, count: int) -> int:
    """Count `token` after the node `parent`, and return the child's slot."""
    if parent == ABSENT:
        return ABSENT
    slot = _probe(nodes, gram_hash, parent, token)
    node, above = node_at(nodes, slot), node_at(nodes, parent)
    if node.parent == FREE:
        node.parent, node.token = parent, token
        slots[0] += 1
        slots[np.uint64(slots[0])] = slot
        if above.best == ABSENT:
            above.best = node.sibling = slot
        else:
            best = node_at(nodes, above.best)
            node.sibling, best.sibling = best.sibling, slot
    count = min(count, MAX_COUNT - node.count)
    node.count += count
    above.total += count
    if node.count > above.best_count or (
        node.count == above.best_count and token < node_at(nodes, above.best).token
    ):
        above.best, above.best_count = slot, node.count
    return slot


@kernel
def _add_trie(
    nodes: Nodes, slots: Slots, other: Nodes, other_slots: Slots, places: NDArray[np.int64]
) -> None:
    places[TOP, 0], places[TOP, 1] = TOP, 0  # Each node's slot here, and its hash.
    for index in range(1, other_slots[0] + 1):
        slot = other_slots[index]
        node = other[slot]
        gram_hash = extend_hash(places[node.parent, 1], node.token)
        places[slot, 0] = add(
            nodes, slots, gram_hash, places[node.parent, 0], node.token, node.count
        )
        places[slot, 1] = gram_hash


@kernel
def _add_rows(nodes: Nodes, slots: Slots, rows: Rows, counts: Counts, order: int) -> int:
    """Add rows while there is room, and return how many."""
    for row in range(len(rows)):
        if slots[0] + order + 1 >= len(slots):
            return row
        slot, gram_hash = TOP, 0
        for column in range(order + 1):
            token = token_at(rows, row, column)
            gram_hash = extend_hash(gram_hash, token)
            slot = add(nodes, slots, gram_hash, slot, token, counts[row] * (column == order))
    return len(rows)


@kernel
def _clear(nodes: Nodes, slots: Slots) -> None:
    for index in range(slots[0] + 1):
        node = nodes[slots[index] if index else TOP]
        node.parent = FREE if index else -1
        node.count = node.best = node.best_count = node.total = 0
    slots[0] = 0
