"""The two sides of the decoding loop: a drafter proposes tokens, and a target verifies them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from cache_formats.learned import Learned
from cache_formats.tables import Tokens

States = Sequence[NDArray[np.float32]]  # The main model's hidden state after each token.

ROOT = -1  # The node of the last real token, from which every draft grows.


_FREE = np.ones(1 << 13)


class Source(IntEnum):
    """Where a drafted token came from."""

    CONTEXT = 0
    DYNAMIC = 1
    STATIC = 2
    HISTORY = 3
    REFERENCE = 4
    LOGITS = 5
    DRAFT_MODEL = 6
    OWN = 7  # The method's own guess, reported under the method's name and colour.
    PROBE = 8  # Evaluated for its logits, and never accepted.
    COMMON = 9  # The ordinary text that we ship, or a token that is frequent everywhere.
    CONSTRAINT = 10  # Forced by a schema or by a tool call's syntax.

    def label(self, own_name: str) -> str:
        return own_name if self is Source.OWN else self.name.lower()


class Draft:
    """A tree of guesses in reused arrays. A chain has parents[i] == i - 1.

    Parents come before their children, and the likeliest branch comes first. On llama.cpp's kernels
    only that branch stays in the KV cache, and accepted tokens of any other branch are fed to the
    model again.
    """

    def __init__(self, capacity: int) -> None:
        self.tokens = np.zeros(capacity, np.int32)
        self.parents = np.arange(ROOT, capacity + ROOT, dtype=np.int32)
        self.source = np.zeros(capacity, np.int32)
        self.probs = np.ones(capacity)  # Of each node's acceptance, where the method estimates it.
        self.size = 0

    def add(self, token: int, parent: int, source: int) -> int:
        node = self.size
        self.tokens[node], self.parents[node], self.source[node] = token, parent, source
        self.size += 1
        return node

    def edges(self) -> dict[tuple[int, int], int]:
        """Map (parent, token) to the node, for each node that can be accepted."""
        columns = (
            array[: self.size].tolist() for array in (self.parents, self.tokens, self.source)
        )
        return {
            (parent, token): node
            for node, (parent, token, source) in enumerate(zip(*columns, strict=True))
            if source != Source.PROBE
        }

    def rearrange(self, nodes: Sequence[int]) -> None:
        """Keep only these nodes, in this order. Each node's parent must come before the node."""
        chosen = np.array(nodes, np.int64)
        renumbered = np.full(self.size + 1, ROOT, np.int32)  # The extra place serves ROOT.
        renumbered[chosen] = np.arange(len(chosen))
        self.size = len(chosen)
        self.tokens[: self.size] = self.tokens[chosen]
        self.source[: self.size] = self.source[chosen]
        self.probs[: self.size] = self.probs[chosen]
        self.parents[: self.size] = renumbered[self.parents[chosen]]

    def keep_likeliest(self, count: int) -> None:
        """No node is likelier than its parent, so what is left is still a tree."""
        if count < self.size:
            self.rearrange(sorted(np.argsort(-self.probs[: self.size], kind="stable")[:count]))


class Rules(Protocol):
    """A request's grammar or schema, as a drafter can query it."""

    def num_allowed(self, tokens: Sequence[int]) -> int:
        """Return the length of the longest prefix of `tokens` that may come next."""

    def forced(self, tokens: Sequence[int]) -> list[int]:
        """Return the tokens that must follow `tokens`, tokenized as the model likely would."""


@dataclass(slots=True)
class Limits:
    """The limits on the next draft, and the cost of verifying it."""

    max_nodes: int
    max_depth: int
    max_branches: int
    # cost[k]: a step with k drafted tokens, in plain steps.
    cost: NDArray[np.float64] = field(default_factory=lambda: _FREE)
    refeed_cost: float = 0.0  # The cost of each accepted token that must be fed again.
    # In a draft with more nodes than this, one rejection means feeding all accepted tokens again.
    max_undone: int = 1 << 30
    plain_seconds: float = 0.0  # A plain step's time, where it was measured.
    num_left: int = 1 << 30  # The most tokens that the answer can still have.
    rules: Rules | None = None
    # For a head: the hidden states after all tokens but the last. A first step may have fewer.
    states: States = ()
    sequence: int = 0  # Its id in the main model's KV cache, which one kind of head reads.


def cost_per_node(cost: NDArray[np.float64]) -> float:
    """Return what a drafted token adds to a step, on average over a draft of the usual size."""
    return float(cost[min(8, len(cost) - 1)] - cost[0]) / 8


class TopTokens(Protocol):
    def top(self, nodes: Sequence[int], count: int) -> tuple[Tokens, NDArray[np.float32]]:
        """Return the likeliest tokens after each node, best first, and their probabilities."""


class StepLogits(TopTokens, Protocol):
    """The logits after each node that was just evaluated."""

    def logits(self, node: int) -> NDArray[np.float32]: ...


class Drafter(Protocol):
    def sync(self, tokens: Tokens) -> None:
        """Take `tokens` as the whole context: a new request, a retry, or dropped turns."""

    def propose(self, limits: Limits) -> Draft:
        """Guess what comes next. The caller may prune the draft, which lasts until `commit`."""

    def commit(self, tokens: Tokens, logits: StepLogits | None) -> None:
        """Append the tokens that really came. `logits` is None in a replay."""


@runtime_checkable
class Learner(Protocol):
    """A drafter that learns from each request. A dynamic .lkc stores what it has learned."""

    def sibling(self) -> Drafter:
        """Return a drafter for a concurrent request. The two drafters share what they learn."""

    def finish(self) -> None:
        """End the request, and let sibling drafters draft from its text."""

    def learned(self) -> Learned:
        """Return what has been learned, except the history, which the session keeps.

        Any thread may call this during a step, so it must change nothing.
        """


@runtime_checkable
class Predicting(Protocol):
    """A drafter that can use a predicted output: the caller's guess at the whole answer."""

    def expect(self, prediction: Tokens | None) -> None:
        """Set the predicted output for the request that the next `sync` starts."""


@runtime_checkable
class Translating(Protocol):
    """A drafter whose draft model may have a tokenizer and a chat template of its own."""

    def set_own_prompt(self, tokens: Tokens | None) -> None:
        """Set the draft model's prompt for the request that the next `sync` starts."""


class Target(Protocol):
    @property
    def num_refed(self) -> int:
        """How many accepted tokens the next step will feed again."""

    def prune(self, draft: Draft) -> None:
        """Remove the nodes that could never be picked."""

    def pick(self, node: int) -> int:
        """Return the real token after `node`. The loop calls this once for each real token."""

    def keep(self, path: Sequence[int], tokens: Sequence[int]) -> None:
        """Append the picked tokens. The leading tokens are the accepted nodes in `path`."""


def num_in_place(path: Sequence[int]) -> int:
    """Count the accepted nodes on the first branch: [0, 1, 5, 6] gives 2."""
    return next((depth for depth, node in enumerate(path) if node != depth), len(path))


def common_prefix(one: Tokens, other: Tokens) -> int:
    size = min(len(one), len(other))
    different = np.flatnonzero(one[:size] != other[:size])
    return int(different[0]) if len(different) else size


def with_room(array: NDArray[Any], size: int) -> NDArray[Any]:
    """Return `array`, or a copy padded with zeros, so that it has at least `size` rows."""
    if size <= len(array):
        return array
    larger = np.zeros((max(size, 2 * len(array)), *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger


class HeadInputs(NamedTuple):
    """What a head needs beside the tokens."""

    states: States = ()
    sequence: int = 0
    num_skipped: int = 0  # The request's first tokens, which it is not shown.
    depth: int = 0  # How many places a block should have.
