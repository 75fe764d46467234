"""How we store a head of keys or values: whole numbers, which are multiples of one step.

They take the bytes that llama.cpp set aside for F16 or Q8_0. In F16's room a number has 16 bits. In
Q8_0's it is a byte times a *multiplier*, which each 16 numbers share and which follows them all.

A step is a float with two bits of mantissa, whose *code* is one byte. A row of keys carries its own
code and that of its cell's values, which the softmax needs before any value is read. In 16 bits the
two codes replace the lowest bits of the first 16 numbers, in turns. In 8 bits they take the highest
bits of the first multipliers.

A cell thus holds all that it means, wherever it is copied.

Cells that a GPU reads too must stay in F16. We *stamp* those: the codes replace the same lowest
bits, so that a row becomes whole numbers as it is read, with no search for its step.
"""

import ctypes
from collections.abc import Sequence
from ctypes import c_int64, c_void_p
from dataclasses import dataclass

from lookup_cli.kernels.ggml.hook import CLAIM_FIELDS, Thread
from lookup_cli.kernels.ggml.library import F16_TYPE, Q8_0_TYPE, Tensor
from lookup_cli.kernels.ir.code import Code, Module
from lookup_cli.kernels.ir.values import (
    F16,
    F32,
    I1,
    I8,
    I16,
    I32,
    I64,
    POINTER,
    Array,
    Struct,
    Type,
    Value,
    vector,
)

CHUNK = 16  # Floats that are rounded at a time. It fixes the order of sums on every processor.
# The smallest head that has room for the two codes, in each type that we write ourselves.
SMALLEST_HEADS = {F16_TYPE: CHUNK, Q8_0_TYPE: 4 * CHUNK}
LARGEST_VALUE = 8191  # Three bits stay unused, so that weighted sums overflow less often.
_MULTIPLIER_BITS = 6  # With a byte, that stays within LARGEST_VALUE.
_CODE_SHIFT, _FIRST_CODE = 21, (127 - 32) * 4  # Steps run from 2**-32 to 2**32.
_LARGEST_SHORT = 32700
_ROUNDING = 1.5 * 2**23  # Added to a float, it leaves the nearest whole number in the low bits.
# Two vectors of this length have a dot product that fits 32 bits, with room for their rounding.
_LONGEST, _LONGEST_IN_BYTES = 46000, 44000


class CacheClaim(ctypes.Structure):
    """On one layer's keys, and on its values too if we write them."""

    _fields_ = (
        *CLAIM_FIELDS,
        ("keys", c_void_p),  # The tensor of the keys.
        ("widen_keys", c_void_p),  # ggml's functions, for a cache that ggml writes.
        ("widen_values", c_void_p),
        ("is_on_values", c_int64),
    )


@dataclass(frozen=True)
class Head:
    """A head of keys or of values."""

    type_id: int
    size: int
    num_bytes: int
    is_ours: bool  # Whether we write it. Otherwise each row is converted when it is read.
    is_latent: bool = False  # Whether these values are the first numbers of the keys' row.
    is_stamped: bool = False

    @property
    def element(self) -> Type:
        return I8 if self.is_ours and self.type_id == Q8_0_TYPE else I16

    @property
    def stored_size(self) -> int:
        """The numbers in a row of our form."""
        return self.size if self.is_ours else -(-self.size // CHUNK) * CHUNK


@dataclass(frozen=True)
class RowForm:
    """How one row holds a head's numbers."""

    head: Head
    has_codes: bool

    @property
    def code_bits(self) -> int:
        """The bits that each of the first multipliers gives up for the codes."""
        needed = -(-16 * CHUNK // self.head.size) if self.has_codes else 0
        return max(needed, 8 - _MULTIPLIER_BITS)

    @property
    def largest_multiplier(self) -> int:
        return 255 >> self.code_bits

    def load(self, row: Value, start: int, count: int) -> Value:
        """Return some of the whole numbers. Those past the row's end are zeros."""
        stored = load_padded(row, self.head.element, self.head.stored_size, start, count)
        if not self.head.is_stamped:
            return stored
        bits = (row.load(vector(I32, 8)) >> (0 if self.has_codes else 16)).to(I1)
        step = step_of(bits.view(I8).to(I32, signed=False))
        shifted = stored.view(F16).to(F32).fma(step.like(1) / step, _ROUNDING)
        whole = shifted.view(I16).shuffled(range(0, 2 * count, 2))
        if self.has_codes and start < CHUNK:
            codes = stored.like([int(start + place < CHUNK) for place in range(count)])
            return whole ^ (whole ^ stored) & codes
        return whole

    def multipliers(self, row: Value, start: int, count: int) -> Value:
        """Return some of the multipliers' bytes, with any codes still in them."""
        return load_padded(row + self.head.size, I8, self.head.size // CHUNK, start, count)

    def store(self, row: Value, chunks: list[Value], finest_step: Value) -> Value:
        """Round floats into the row, and return the code of their step."""
        head, most = self.head, self.largest_multiplier
        if head.is_stamped:
            for start, chunk in zip(range(0, head.size, CHUNK), chunks, strict=True):
                halves = chunk.to(F16).shuffled(range(min(CHUNK, head.size - start)))
                (row + 2 * start).store(halves)
            # A code may add to a number its lowest bit, which is a large part of a tiny one.
            return _code_of(finest_step.fma(1 + 2**-9, 2**-24 / LARGEST_VALUE * CHUNK))
        if head.element == I8:
            finest_step = finest_step.at_least(_largest(chunks) / (127 * most))
        step = step_of(own_code := _code_of(finest_step))
        for number, chunk in enumerate(chunks):
            own_step = step
            if head.element == I8:
                multiplier = ((_largest([chunk]) / (step * 127)).to(I32) + 1).at_most(most)
                (row + head.size + number).store(multiplier.to(I8))
                own_step = step * multiplier.to(F32)
            whole = rounded([chunk], own_step)[0].to(head.element)
            count = min(CHUNK, head.stored_size - number * CHUNK)
            Array(row, head.element).at(number * CHUNK).store(whole.shuffled(range(count)))
        return own_code

    def put_code(self, row: Value, own_code: Value, which: int) -> None:
        """`which` is 0 for the keys' code, and 1 for the values'."""
        if self.head.element == I16:
            pairs = row.load(vector(I32, 8))
            bits = (own_code.splat(8) >> pairs.like(range(8))) & 1
            row.store(pairs & ~(1 << 16 * which) | bits << 16 * which)
            return
        for number, (first, to) in enumerate(self._code_pieces()):
            mask = 255 << 8 * which >> first << to & 255
            piece = (own_code << 8 * which >> first << to).to(I8) & mask
            place = row + self.head.size + number
            place.store(place.load(I8) & ~mask | piece)

    def codes_in(self, words: Sequence[Value]) -> Value:
        """Return the two codes as the halves of a word. `words` hold the multipliers' bytes."""
        both = words[0].like(0)
        for number, (first, to) in enumerate(self._code_pieces()):
            both |= (words[number // 4] >> number % 4 * 8 + to & 255 >> to) << first
        return both & 255 | both << 8 & 255 << 16

    def _code_pieces(self) -> list[tuple[int, int]]:
        """For each multiplier with a piece of the codes' 16 bits: its first bit there, and here."""
        return [(first, 8 - self.code_bits) for first in range(0, 16, self.code_bits)]


class RowWriter:
    """The functions that round a head's floats into a row."""

    def __init__(self, module: Module, keys: Head, values: Head) -> None:
        self._keys, self._values = keys, values
        self.key_form = RowForm(keys, has_codes=True)
        self.value_form = self.key_form if values.is_latent else RowForm(values, has_codes=False)

        code = Code(module, "store_keys", [POINTER, POINTER])
        floats, row = code.args
        chunks = load_chunks(floats, F32, keys.size)
        step = least_step(chunks, _LONGEST_IN_BYTES if keys.element == I8 else _LONGEST)
        if values.is_latent:  # Writing the codes may move a number by 1.
            largest = _largest(load_chunks(floats, F32, values.size))
            step = step.at_least(largest / (LARGEST_VALUE - 1))
        own_code = self.key_form.store(row, chunks, step)
        for which in (0, 1) if values.is_latent else (0,):
            self.key_form.put_code(row, own_code, which)
        self.store_keys = code.finish()

        code = Code(module, "store_values", [POINTER, POINTER, POINTER])
        floats, row, row_of_keys = code.args
        if not values.is_latent:
            chunks = load_chunks(floats, F32, values.size)
            own_code = self.value_form.store(row, chunks, _largest(chunks) / LARGEST_VALUE)
            for target in (row_of_keys, row) if values.is_stamped else (row_of_keys,):
                self.key_form.put_code(target, own_code, 1)
        self.store_values = code.finish()

    def set_rows(self, code: Code, claim: Value, thread: Thread, op: Struct) -> None:
        """ggml's SET_ROWS. A graph writes a layer's keys before its values."""
        own, source = Struct(claim, CacheClaim), Struct(op.src[0], Tensor)
        cells, keys = Array(Struct(op.src[1], Tensor).data, I64), Struct(own.keys, Tensor)
        num_heads = keys.ne[0] // self._keys.size
        for are_values in code.branches(own.is_on_values.differs(0)):
            head = self._values if are_values else self._keys
            for index in code.range(*thread.share_of(source.ne[1] * num_heads)):
                token, number = index // num_heads, index % num_heads
                floats = source.data + token * source.nb[1] + number * (4 * head.size)
                row = op.data + cells[token] * op.nb[1] + number * head.num_bytes
                if are_values:
                    row_of_keys = keys.data + cells[token] * keys.nb[1]
                    self.store_values(floats, row, row_of_keys + number * self._keys.num_bytes)
                else:
                    self.store_keys(floats, row)


def step_of(own_code: Value) -> Value:
    return (own_code + _FIRST_CODE << _CODE_SHIFT).view(F32)


def log_step_of(own_code: Value) -> Value:
    """The step's logarithm to the base 2, too low by 0.09 at most."""
    return own_code.to(F32) * 0.25 + (_FIRST_CODE // 4 - 127)


def least_step(chunks: list[Value], longest: int = _LONGEST) -> Value:
    """Return the finest step for a key or a query whose dot products cannot overflow."""
    squares = chunks[0] * chunks[0]
    for chunk in chunks[1:]:
        squares = chunk.fma(chunk, squares)
    for half in (8, 4, 2, 1):
        squares = squares.shuffled(range(half)) + squares.shuffled(range(half, 2 * half))
    length = squares.view(F32).intrinsic("llvm.sqrt.f32", F32)
    return (length / longest).at_least(_largest(chunks) / _LARGEST_SHORT)


def rounded(chunks: list[Value], step: Value) -> list[Value]:
    inverse = step.like(1) / step
    return [(chunk * inverse).nearest().to(I32) for chunk in chunks]


def load_chunks(address: Value, element: Type, size: int) -> list[Value]:
    return [load_padded(address, element, size, start, CHUNK) for start in range(0, size, CHUNK)]


def load_padded(address: Value, element: Type, size: int, start: int, count: int) -> Value:
    """Load `count` elements from `start` on. Those past `size` are zeros, and are not read."""
    num_real = max(0, min(count, size - start))
    if not num_real:
        return address.zeros(vector(element, count))
    real = Array(address, element).at(start).load(vector(element, num_real))
    if num_real == count:
        return real
    return real.shuffled([min(place, num_real) for place in range(count)], real.like(0))


def _largest(chunks: list[Value]) -> Value:
    """As whole numbers, magnitudes keep their order."""
    top = chunks[0].view(I32) & 0x7FFFFFFF
    for chunk in chunks[1:]:
        top = top.at_least(chunk.view(I32) & 0x7FFFFFFF)
    return top.reduced("smax").view(F32)


def _code_of(step: Value) -> Value:
    """Round up to the next step that has a code."""
    own_code = (step.view(I32) + (1 << _CODE_SHIFT) - 1 >> _CODE_SHIFT) - _FIRST_CODE
    return own_code.at_least(0).at_most(255)
