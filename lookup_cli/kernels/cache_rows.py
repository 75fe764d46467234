"""How we store a head of keys or values: whole numbers, which are multiples of one step.

They take the bytes that llama.cpp set aside for F16 or Q8_0, as 16 or 8 bits each. A step is a
float with two bits of mantissa, whose *code* is one byte. A row of keys carries its own code and
that of its cell's values, which the softmax needs before any value is read. In 16 bits the two
codes replace the lowest bits of the first 16 numbers, in turns. In 8 bits they follow the numbers.

A cell thus holds all that it means, wherever it is copied.
"""

import ctypes
from ctypes import c_int64, c_void_p
from dataclasses import dataclass

from lookup_cli.kernels.code import Code, Module
from lookup_cli.kernels.ggml import F16_TYPE, Q8_0_TYPE, Tensor
from lookup_cli.kernels.hook import CLAIM_FIELDS, Thread
from lookup_cli.kernels.values import (
    F32,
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
OUR_TYPES = (F16_TYPE, Q8_0_TYPE)
_CODE_SHIFT, _FIRST_CODE = 21, (127 - 32) * 4  # Steps run from 2**-32 to 2**32.
_LARGEST_SHORT = 32700
# Two vectors of this length have a dot product that fits 32 bits, with room for their rounding.
_LONGEST = 46000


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

    @property
    def element(self) -> Type:
        return I8 if self.is_ours and self.type_id == Q8_0_TYPE else I16

    @property
    def stored_size(self) -> int:
        """The numbers in a row of our form."""
        return self.size if self.is_ours else -(-self.size // CHUNK) * CHUNK

    @property
    def largest_value(self) -> int:
        """Values leave three bits unused, so that their weighted sums overflow less often."""
        return 127 if self.element == I8 else 8191


class RowWriter:
    """The functions that round a head's floats into a row."""

    def __init__(self, module: Module, keys: Head, values: Head) -> None:
        self._keys, self._values = keys, values

        code = Code(module, "store_keys", [POINTER, POINTER])
        floats, row = code.args
        chunks = load_chunks(floats, F32, keys.size)
        own_code = _code_of(least_step(chunks, keys.element))
        _store(row, keys, rounded(chunks, step_of(own_code)))
        self._put_code(row, own_code, 0)
        self.store_keys = code.finish()

        code = Code(module, "store_values", [POINTER, POINTER, POINTER])
        floats, row, row_of_keys = code.args
        chunks = load_chunks(floats, F32, values.size)
        own_code = _code_of(_largest(chunks) / values.largest_value)
        _store(row, values, rounded(chunks, step_of(own_code)))
        self._put_code(row_of_keys, own_code, 1)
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

    def _put_code(self, row_of_keys: Value, own_code: Value, which: int) -> None:
        if self._keys.element == I8:
            (row_of_keys + self._keys.size + which).store(own_code.to(I8))
            return
        pairs = row_of_keys.load(vector(I32, 8))
        bits = (own_code.splat(8) >> pairs.like(range(8))) & 1
        row_of_keys.store(pairs & ~(1 << 16 * which) | bits << 16 * which)


def step_of(own_code: Value) -> Value:
    return (own_code + _FIRST_CODE << _CODE_SHIFT).view(F32)


def log_step_of(own_code: Value) -> Value:
    """The step's logarithm to the base 2, too low by 0.09 at most."""
    return own_code.to(F32) * 0.25 + (_FIRST_CODE // 4 - 127)


def least_step(chunks: list[Value], element: Type) -> Value:
    """Return the finest step for a key or a query whose dot products cannot overflow."""
    if element == I8:
        return _largest(chunks) / 127
    squares = chunks[0] * chunks[0]
    for chunk in chunks[1:]:
        squares = chunk.fma(chunk, squares)
    for half in (8, 4, 2, 1):
        squares = squares.shuffled(range(half)) + squares.shuffled(range(half, 2 * half))
    length = squares.view(F32).intrinsic("llvm.sqrt.f32", F32)
    return (length / _LONGEST).at_least(_largest(chunks) / _LARGEST_SHORT)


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


def _store(row: Value, head: Head, chunks: list[Value]) -> None:
    for start, chunk in zip(range(0, head.size, CHUNK), chunks, strict=True):
        whole = chunk.to(head.element).shuffled(range(min(CHUNK, head.stored_size - start)))
        Array(row, head.element).at(start).store(whole)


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
