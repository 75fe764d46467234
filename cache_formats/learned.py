"""What a dynamic .lkc remembers besides counts: recycled logits, runs, and `auto`'s weights."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cache_formats.container import Container, ContainerWriter
from cache_formats.tables import BREAK, MAX_TOKEN, TOKEN_BITS, Table, Tokens, count_ngrams

Expected = NDArray[Any]

ANY = -1  # In `after`: a place whose token does not matter.
MAX_EXPECTED = 1 << 16
RECORD = np.dtype([("after", "<i4", 3), ("tokens", "<i4", 4), ("probs", "<f4", 4)])
_SECTION = "expected"


def nothing_expected() -> Expected:
    return np.zeros(0, RECORD)


def newest(earlier: Expected, later: Expected) -> Expected:
    """Return the last record for each key, in order, less the oldest records past MAX_EXPECTED."""
    records = np.concatenate([earlier, later])
    keys = (records["after"][::-1].astype(np.int64) & MAX_TOKEN) @ (1 << TOKEN_BITS * np.arange(3))
    from_the_end = np.sort(np.unique(keys, return_index=True)[1])[:MAX_EXPECTED]
    return records[len(records) - 1 - from_the_end[::-1]]


def write_expected(writer: ContainerWriter, expected: Expected) -> None:
    if len(expected):
        writer.add(_SECTION, [expected.tobytes()])


def read_expected(container: Container) -> Expected:
    container.verify([_SECTION])
    expected = container.array(_SECTION, RECORD)[-MAX_EXPECTED:].copy()
    bounds = {"after": (ANY, MAX_TOKEN), "tokens": (0, MAX_TOKEN), "probs": (0, 2)}
    for name, (least, most) in bounds.items():
        if not np.all((least <= expected[name]) & (expected[name] <= most)):
            raise container.damaged("its recycled logits are out of range")
    return expected


MAX_HISTORY_TOKENS = 1 << 19
DYNAMIC_ORDERS = (1, 2, 3, 4)
_WEIGHTS = "weights."


class Run(NamedTuple):
    """One request: the part of its prompt that was new, and the answer."""

    prompt: Tokens
    answer: Tokens


@dataclass(frozen=True)
class History:
    """The tokens of runs, oldest first. `lengths` has each run's prompt and answer lengths."""

    tokens: Tokens = field(default_factory=lambda: np.empty(0, np.int32))
    lengths: NDArray[np.int32] = field(default_factory=lambda: np.empty((0, 2), np.int32))

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "History":
        tokens = np.concatenate([cls().tokens, *(part for run in runs for part in run)])
        lengths = np.array([[len(part) for part in run] for run in runs], np.int32).reshape(-1, 2)
        return cls(tokens.astype(np.int32), lengths[lengths.any(axis=1)])

    def __len__(self) -> int:
        return len(self.tokens)

    def followed_by(self, later: "History") -> "History":
        """Join two histories, and drop the oldest tokens past MAX_HISTORY_TOKENS."""
        tokens = np.concatenate([self.tokens, later.tokens])
        ends = np.cumsum(np.concatenate([self.lengths, later.lengths]))
        excess = max(0, len(tokens) - MAX_HISTORY_TOKENS)
        lengths = np.diff(np.maximum(ends - excess, 0), prepend=0).astype(np.int32).reshape(-1, 2)
        return History(tokens[excess:], lengths[lengths.any(axis=1)])

    def pushed_out_by(self, later: "History") -> Iterator[Table]:
        """Count the n-grams that `followed_by` drops, those across the cut too."""
        if (excess := len(self) + len(later) - MAX_HISTORY_TOKENS) > 0:
            tokens = np.concatenate([self.with_breaks(), later.with_breaks()])
            cut = np.flatnonzero(tokens != BREAK)[excess]
            yield from filter(len, (count_ngrams(tokens[: cut + n], n) for n in DYNAMIC_ORDERS))

    @property
    def orders(self) -> list[int]:
        """The key lengths that `tables` has."""
        longest = self.lengths.sum(axis=1).max(initial=0)
        return [order for order in DYNAMIC_ORDERS if order < longest]

    def with_breaks(self) -> Tokens:
        return np.insert(self.tokens, np.cumsum(self.lengths.sum(axis=1)), BREAK)

    def tables(self) -> Iterator[Table]:
        """Count the runs as llama.cpp's dynamic cache would."""
        tokens = self.with_breaks()
        return (count_ngrams(tokens, order) for order in self.orders)


@dataclass(frozen=True)
class Learned:
    history: History = field(default_factory=History)
    # Keyed by the name of the network's shape, since weights fit only the shape that learned them.
    weights: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    expected: Expected = field(default_factory=nothing_expected)

    def __bool__(self) -> bool:
        return bool(self.history or self.weights or len(self.expected))

    @property
    def max_token(self) -> int:
        return int(
            max(self.history.tokens.max(initial=-1), self.expected["tokens"].max(initial=-1))
        )

    def followed_by(self, later: "Learned") -> "Learned":
        return Learned(
            self.history.followed_by(later.history),
            self.weights | later.weights,
            newest(self.expected, later.expected),
        )


def write_learned(writer: ContainerWriter, learned: Learned) -> None:
    if learned.history:
        writer.add("history.tokens", [learned.history.tokens.astype("<i4").tobytes()])
        writer.add("history.lengths", [learned.history.lengths.astype("<i4").tobytes()])
    for shape, values in sorted(learned.weights.items()):
        writer.add(_WEIGHTS + shape, [values.astype("<f4").tobytes()])
    write_expected(writer, learned.expected)


def read_learned(container: Container) -> Learned:
    weight_sections: Iterable[str] = [n for n in container.sections if n.startswith(_WEIGHTS)]
    container.verify(["history.tokens", "history.lengths", *weight_sections])
    tokens = container.array("history.tokens", "<i4").copy()
    lengths = container.array("history.lengths", "<i4").copy()
    if (
        len(lengths) % 2
        or lengths.sum(dtype=np.int64) != len(tokens)
        or np.any(lengths < 0)
        or np.any((tokens < 0) | (tokens > MAX_TOKEN))
    ):
        raise container.damaged("its history's tokens or lengths are invalid")
    weights = {
        name.removeprefix(_WEIGHTS): container.array(name, "<f4").copy() for name in weight_sections
    }
    if not all(np.isfinite(values).all() for values in weights.values()):
        raise container.damaged("its weights are not all numbers")
    return Learned(History(tokens, lengths.reshape(-1, 2)), weights, read_expected(container))
