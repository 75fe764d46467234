"""Counts that change: a trie of n-grams, with one open-addressed table for all its edges.

The node of (a, b, c) holds how often c followed (a, b). Its slot in the table comes from a hash
of the tokens, not of its parent, so the loads for several suffixes need not wait for each other.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cache_formats.hashing import extend_hash, place_of
from cache_formats.support.jit import inline, kernel
from cache_formats.tables import MAX_COUNT, Counts, PackedRows, Table, token_at

_NODE = np.dtype(
    [
        ("token", np.int32),
        ("parent", np.int32),
        ("count", np.int32),
        ("sibling", np.int32),  # A node's children form a ring.
        ("best", np.int32),  # The child with the largest count, or the lowest id on a tie.
        ("best_count", np.int32),
        ("total", np.int64),
    ]
)
ABSENT = 0  # Stands for any n-gram that is not there: its total stays 0.
TOP = 1  # The empty n-gram.


class Trie(NamedTuple):
    nodes: NDArray[Any]  # In the order they were made, so parents come first.
    # Each slot holds a node's number or ABSENT. The last slot holds the newest node's number.
    slots: NDArray[np.int32]


def new_trie(capacity: int = 64) -> Trie:
    raw = np.zeros((capacity + TOP + 2) * _NODE.itemsize, np.uint8)
    start = -raw.ctypes.data % _NODE.itemsize  # Keep each node within one cache line.
    trie = Trie(
        raw[start : start + len(raw) - _NODE.itemsize].view(_NODE),
        np.zeros(2 * capacity + 1, np.int32),
    )
    trie.slots[-1] = TOP
    return trie


def clear(trie: Trie) -> None:
    trie.nodes[TOP], trie.slots[:] = 0, ABSENT
    trie.slots[-1] = TOP


def with_space(trie: Trie, num_new: int) -> Trie:
    """Return the trie, or a larger copy in which each node has the same number."""
    needed = int(trie.slots[-1]) + num_new
    if needed < len(trie.nodes):
        return trie
    return plus_trie(new_trie(max(needed, 2 * len(trie.nodes))), trie)


def plus_trie(trie: Trie, other: Trie) -> Trie:
    trie = with_space(trie, int(other.slots[-1]) - TOP)
    _add_trie(trie, other, np.empty((other.slots[-1] + 1, 2), np.int64))
    return trie


def plus_table(trie: Trie, table: Table) -> Trie:
    while table:
        trie = with_space(trie, len(table) + table.order + 1)
        table = table[_add_rows(trie, table.rows, table.counts, table.order) :]
    return trie


@inline
def node_at(trie: Trie, number: int) -> Any:
    return trie.nodes[np.uint64(number)]


@inline
def _probe(trie: Trie, gram_hash: int, parent: int, token: int) -> tuple[int, int]:
    """Return the child's slot and number. For an ABSENT child, the slot is the free one to use."""
    size = len(trie.slots) - 1
    slot = place_of(gram_hash, size)
    while True:
        number = trie.slots[np.uint64(slot)]
        node = node_at(trie, number)
        if (number == ABSENT) | ((node.parent == parent) & (node.token == token)):
            return slot, number
        slot = slot + 1 if slot + 1 < size else 0


@inline
def find(trie: Trie, gram_hash: int, parent: int, token: int) -> int:
    return ABSENT if parent == ABSENT else _probe(trie, gram_hash, parent, token)[1]


@inline
def add(trie: Trie, gram_hash: int, parent: int, token: int, count: int) -> int:
    """Count `token` after the node `parent`, and return the child."""
    if parent == ABSENT:
        return ABSENT
    (slot, number), above = _probe(trie, gram_hash, parent, token), node_at(trie, parent)
    if number == ABSENT:
        number = trie.slots[-1] + 1
        trie.slots[np.uint64(slot)] = trie.slots[-1] = number
        node = node_at(trie, number)
        node.token, node.parent, node.sibling = token, parent, number
        node.count = node.best = node.best_count = node.total = 0
        if above.best == ABSENT:
            above.best, above.best_count, above.total, node.count = number, count, count, count
            return number
        best = node_at(trie, above.best)
        node.sibling, best.sibling = best.sibling, number
    node = node_at(trie, number)
    count = min(count, MAX_COUNT - node.count)
    node.count += count
    above.total += count
    if node.count > above.best_count or (
        node.count == above.best_count and token < node_at(trie, above.best).token
    ):
        above.best, above.best_count = number, node.count
    return number


@kernel
def _add_trie(trie: Trie, other: Trie, places: NDArray[np.int64]) -> None:
    places[TOP, 0], places[TOP, 1] = TOP, 0  # Each node's number in `trie`, and its hash.
    for number in range(TOP + 1, len(places)):
        node = other.nodes[number]
        gram_hash = places[number, 1] = extend_hash(places[node.parent, 1], node.token)
        places[number, 0] = add(trie, gram_hash, places[node.parent, 0], node.token, node.count)


@kernel
def _add_rows(trie: Trie, rows: PackedRows, counts: Counts, order: int) -> int:
    """Add rows while there is room, and return how many."""
    for row in range(len(rows)):
        if trie.slots[-1] + order + 1 >= len(trie.nodes):
            return row
        number, gram_hash = TOP, 0
        for column in range(order + 1):
            token = token_at(rows, row, column)
            gram_hash = extend_hash(gram_hash, token)
            number = add(trie, gram_hash, number, token, counts[row] * (column == order))
    return len(rows)
