"""The two ways to multiply some rows with some tokens: our tiles, and ggml's own dot products."""

import ctypes
from ctypes import c_int64, c_void_p
from typing import Protocol

from lookup_cli.kernels import activations
from lookup_cli.kernels.code import Code, Module
from lookup_cli.kernels.formats import Format
from lookup_cli.kernels.hook import CLAIM_FIELDS
from lookup_cli.kernels.isa import InstructionSet
from lookup_cli.kernels.tiles import write_tile
from lookup_cli.kernels.values import F32, I32, POINTER, VOID, Array, Struct, Value


class WeightClaim(ctypes.Structure):
    _fields_ = (
        *CLAIM_FIELDS,
        ("block", c_int64),  # Activations that are rounded together,
        ("record_size", c_int64),  # and the bytes that they become.
        ("packed", c_void_p),
        ("round", c_void_p),  # This and the next are ggml's, for the general path.
        ("dot", c_void_p),
    )


class Multiplier(Protocol):
    num_rows: int
    max_tokens: int

    def round(self, claim: Struct, floats: Value, records: Value, num_blocks: Value) -> None: ...

    def matrix(self, claim: Struct, weights: Struct, number: Value) -> Value:
        """The address of one matrix of the weights."""

    def multiply(
        self,
        code: Code,
        claim: Struct,
        weights: Struct,
        rows: tuple[Value, Value],
        tokens: tuple[Value, Value],
        results: Value,
        prefetch: tuple[Value, Value],
    ) -> None:
        """`rows` and `tokens` are an address and a count. Results go token by token."""


class Tuned:
    def __init__(self, module: Module, isa: InstructionSet, format_: Format) -> None:
        self.num_rows, self.max_tokens = isa.tile[0] * isa.lanes, isa.tile[1]
        self._block = format_.block
        self._round = activations.write_rounding(module, isa, format_)
        self._tiles = {
            count: write_tile(module, isa, format_, count) for count in range(1, isa.tile[1] + 1)
        }

    def round(self, claim: Struct, floats: Value, records: Value, num_blocks: Value) -> None:
        self._round(floats, records, num_blocks)

    def matrix(self, claim: Struct, weights: Struct, number: Value) -> Value:
        return claim.packed + number * weights.ne[1].rounded_up(self.num_rows) * weights.nb[1]

    def multiply(
        self,
        code: Code,
        claim: Struct,
        weights: Struct,
        rows: tuple[Value, Value],
        tokens: tuple[Value, Value],
        results: Value,
        prefetch: tuple[Value, Value],
    ) -> None:
        num_blocks = weights.ne[0] // self._block
        for count in code.cases(tokens[1], self._tiles):
            self._tiles[count](rows[0], num_blocks, tokens[0], results, *prefetch)


class General:
    """Any type and shape, unpacked. It makes the very calls of a plain step, whatever the batch."""

    num_rows, max_tokens = 16, 8

    def round(self, claim: Struct, floats: Value, records: Value, num_blocks: Value) -> None:
        claim.round.call(VOID, floats, records, num_blocks * claim.block)

    def matrix(self, claim: Struct, weights: Struct, number: Value) -> Value:
        depth = weights.ne[2]
        return weights.data + number % depth * weights.nb[2] + number // depth * weights.nb[3]

    def multiply(
        self,
        code: Code,
        claim: Struct,
        weights: Struct,
        rows: tuple[Value, Value],
        tokens: tuple[Value, Value],
        results: Value,
        prefetch: tuple[Value, Value],
    ) -> None:
        width, stride, unused = weights.ne[0].to(I32), weights.nb[1], code.integer(0)
        for row in code.range(0, rows[1]):
            for token in code.range(0, tokens[1]):
                result = Array(results, F32).at(token * self.num_rows + row)
                record = Array(tokens[0], POINTER)[token]
                arguments = (result, unused, rows[0] + row * stride, unused, record, unused)
                claim.dot.call(VOID, width, *arguments, code.constant(I32, 1))
