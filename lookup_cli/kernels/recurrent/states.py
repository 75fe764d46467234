"""A hybrid's recurrent states, kept so that any drafted token can be taken back.

A text has one state, and after it some *held* tokens, which the state has not yet taken in. A held
token keeps only its small change to the state. Branches share the state and hold other tokens, so
to reject a draft is to forget some. Each pass first *settles* the tokens that all branches hold.
"""

import ctypes
import itertools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_int64, c_void_p
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lookup_cli.kernels.ggml.hook import Serves, methods_of
from lookup_cli.kernels.ggml.library import Tensor
from lookup_cli.kernels.ir.compiling import compiled
from lookup_cli.kernels.ir.isa import InstructionSet
from lookup_cli.kernels.recurrent.delta_net import ROWS
from lookup_cli.kernels.recurrent.walk import (
    NOWHERE,
    LayerClaim,
    Plan,
    change_size,
    write_convolution,
    write_walk,
)

Floats = NDArray[np.float32]
_Step = tuple[int, int, int, int]


class RecurrentLayers(NamedTuple):
    convolutions: list[tuple[Tensor, Tensor]]  # Each one's cache and weights.
    delta_rules: list[tuple[Tensor, int, int]]  # Each one's cache, a head's size, and its heads.


@dataclass(eq=False)
class _Token:
    row: int = NOWHERE  # In the batch, while its pass runs.
    has_output: bool = False
    inputs: Floats | None = None  # To all convolutions.
    change: Floats | None = None  # To all matrices.


class _State:
    def __init__(self, matrices: Floats, recent: list[_Token], length: int) -> None:
        self.matrices, self.recent, self.length = matrices, recent, length
        self.texts: weakref.WeakSet[Text] = weakref.WeakSet()


class Text:
    """While it exists, its state takes in no token that it does not hold."""

    def __init__(self, state: _State, held: list[_Token]) -> None:
        self.state, self.held = state, held
        state.texts.add(self)

    @property
    def length(self) -> int:
        return self.state.length + len(self.held)

    def copy(self) -> "Text":
        return Text(self.state, self.held.copy())

    def prefix(self, length: int) -> "Text | None":
        """Return None if the state has gone past that length."""
        num_held = length - self.state.length
        return Text(self.state, self.held[:num_held]) if num_held >= 0 else None


class States:
    """It claims the layers' caches, and must outlive every graph that uses them."""

    def __init__(self, layers: RecurrentLayers, isa: InstructionSet) -> None:
        self.texts: dict[int, Text] = {}  # By sequence id.
        self._plan, self._kept, self._in_use = Plan(), list[object](), list[object]()
        self._walks: list[Callable[[], None]] = []
        self._num_inputs = self._num_entries = self._num_changes = self._num_earlier = 0
        for cache, weights in layers.convolutions:
            num_taps, width = weights.ne[:2]
            floats = (ctypes.c_float * (width * num_taps)).from_address(weights.data)
            self._kept.append(by_tap := np.reshape(floats, (width, num_taps)).T.copy())
            methods = methods_of(compiled(write_convolution, isa, num_taps))
            self._claim(cache, methods, offset=4 * self._num_inputs, weights=by_tap.ctypes.data)
            self._num_inputs, self._num_earlier = self._num_inputs + width, num_taps - 1
        for cache, size, num_heads in layers.delta_rules:
            library = compiled(write_walk, isa, size)
            offsets = {"offset": 4 * self._num_entries, "change_offset": 4 * self._num_changes}
            claim = self._claim(cache, methods_of(library), num_heads=num_heads, **offsets)
            walk = library.function("walk", c_void_p, c_void_p, c_int64, c_int64)
            self._walks.append(partial(walk, claim, None, 0, num_heads * size // ROWS))
            self._num_entries += num_heads * size * size
            self._num_changes += num_heads * change_size(size)
        self._before_the_start = _Token(inputs=np.zeros(self._num_inputs, np.float32))

    @property
    def state_bytes(self) -> int:
        return 4 * (self._num_entries + self._num_earlier * self._num_inputs)

    def plan(
        self, positions: list[int], sequences: Sequence[Sequence[int]], has_output: list[bool]
    ) -> None:
        """Add a batch's tokens to their texts, and write the plan that its pass will follow."""
        tokens, earlier = list(map(_Token, itertools.count(), has_output)), []
        for token, position, ids in zip(tokens, positions, sequences, strict=True):
            text = self.text_of(ids[0])
            if position != text.length:
                raise ValueError(f"position {position} does not follow a state at {text.length}")
            before = [*text.state.recent, *text.held[-self._num_earlier :]][-self._num_earlier :]
            earlier.append([_address(it.inputs) if it.row < 0 else it.row for it in before])
            self._in_use += before
            for number in ids:
                self.texts[number] = self.texts.get(number) or text.copy()
            for number in ids:
                self.texts[number].held.append(token)
        steps: list[_Step] = []
        for state in dict.fromkeys(self.texts[ids[0]].state for ids in sequences):
            steps += self._settle(state)
            steps += self._walk(state)
            for token in state.recent:
                self._keep_inputs(token)
        taps = [[*before, _address(it.inputs)] for before, it in zip(earlier, tokens, strict=True)]
        self._write_plan(steps, taps)
        for token in tokens:
            token.row = NOWHERE

    def end_pass(self) -> None:
        self._in_use.clear()

    def save(self, sequence: int) -> NDArray[np.uint8]:
        if (text := self.texts.get(sequence)) is None:
            return np.empty(0, np.uint8)
        saved = np.empty(8 + self.state_bytes, np.uint8)
        saved[:8].view(np.int64)[0], floats = text.length, saved[8:].view(np.float32)
        floats[: self._num_entries], matrices = text.state.matrices, floats.ctypes.data
        self._write_plan([(matrices, matrices, NOWHERE, _address(it.change)) for it in text.held])
        for walk in self._walks:
            walk()
        self.end_pass()
        recent = [*text.state.recent, *text.held][-self._num_earlier :]
        floats[self._num_entries :].reshape(len(recent), -1)[:] = [it.inputs for it in recent]
        return saved

    def restore(self, sequence: int, saved: NDArray[np.uint8]) -> None:
        self.texts.pop(sequence, None)
        if len(saved):
            floats, length = saved[8:].view(np.float32), int(saved[:8].view(np.int64)[0])
            rows = floats[self._num_entries :].reshape(self._num_earlier, -1)
            recent = [_Token(inputs=row.copy()) for row in rows]
            self.texts[sequence] = Text(
                _State(floats[: self._num_entries].copy(), recent, length), []
            )

    def text_of(self, sequence: int) -> Text:
        if sequence not in self.texts:
            matrices = np.zeros(self._num_entries, np.float32)
            recent = [self._before_the_start] * self._num_earlier
            self.texts[sequence] = Text(_State(matrices, recent, 0), [])
        return self.texts[sequence]

    def _settle(self, state: _State) -> list[_Step]:
        """A new token with an output stays held, since it may be a draft."""
        texts, matrices, settled = list(state.texts), _address(state.matrices), []
        for token, *others in zip(*(text.held for text in texts), strict=False):
            if (token.has_output and token.row >= 0) or any(it is not token for it in others):
                break
            settled.append(token)
        for text in texts:
            del text.held[: len(settled)]
        steps = [(matrices, matrices, it.row, _address(it.change)) for it in settled]
        for token in settled:
            self._in_use.append(token.change)
            token.change = None
        state.recent = [*state.recent, *settled][-self._num_earlier :]
        state.length += len(settled)
        return steps

    def _walk(self, state: _State) -> Iterator[_Step]:
        """Go through the held tokens that lead to new ones, on scratch states.

        A token's last child takes its scratch state over. The others use the next.
        """
        children: dict[_Token | None, Counter[_Token]] = defaultdict(Counter)
        for text in state.texts:
            if text.held and text.held[-1].row >= 0:
                for parent, token in zip([None, *text.held], text.held, strict=False):
                    children[parent][token] += 1
        waiting = [(token, _address(state.matrices), 0) for token in children[None]]
        while waiting:
            token, source, target = waiting.pop()
            if token.row >= 0:
                token.change = np.empty(self._num_changes, np.float32)
                self._keep_inputs(token)
            yield source, target if children[token] else NOWHERE, token.row, _address(token.change)
            largest_first = enumerate(children[token].most_common())
            waiting += [(child, target, target + (n > 0)) for n, (child, _) in largest_first]

    def _keep_inputs(self, token: _Token) -> None:
        if token.inputs is None:
            token.inputs = np.empty(self._num_inputs, np.float32)

    def _write_plan(self, steps: list[_Step], taps: Sequence[list[int]] = ()) -> None:
        tables = np.array(steps, np.int64), np.array(taps, np.int64)
        self._plan.num_steps, self._plan.steps, self._plan.taps = len(steps), *map(_address, tables)
        self._in_use += tables

    def _claim(self, cache: Tensor, methods: int, **fields: int) -> int:
        claim = LayerClaim(methods, Serves.OWN_STATES, ctypes.addressof(self._plan), **fields)
        self._kept.append(claim)
        cache.claim = address = ctypes.addressof(claim)
        return address


def _address(array: NDArray[np.generic] | None) -> int:
    return NOWHERE if array is None else array.ctypes.data
