"""The two ways to multiply some rows with some tokens: our tiles, and ggml's own dot products."""

import ctypes
from ctypes import c_int64, c_void_p
from typing import Protocol

from lookup_cli.kernels import activations
from lookup_cli.kernels.code import Code, Module
from lookup_cli.kernels.hook import CLAIM_FIELDS
from lookup_cli.kernels.isa import InstructionSet
from lookup_cli.kernels.packing import write_packing
from lookup_cli.kernels.tiles import write_tile
from lookup_cli.kernels.values import F32, I32, POINTER, VOID, Array, Struct, Value
from lookup_cli.kernels.weight_blocks import Format


class WeightClaim(ctypes.Structure):
    _fields_ = (
        *CLAIM_FIELDS,
        ("block", c_int64),  # Activations that are rounded together,
        ("record_size", c_int64),  # and the bytes that they become.
        ("packed", c_void_p),  # Null for weights that stay as the file has them.
        ("round", c_void_p),  # This and the next are ggml's, for the general path.
        ("dot", c_void_p),
    )


class Multiplier(Protocol):
    num_rows: int
    max_tokens: int
    pack_tile: Code | None  # What the file's rows need before `multiply` can take them.

    def row_size(self, weights: Struct) -> Value:
        """Return the bytes from one row to the next, as `multiply` takes them."""

    def round(self, claim: Struct, floats: Value, records: Value, num_blocks: Value) -> None: ...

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
        self.num_rows, self.max_tokens = isa.tile_rows, isa.tile[1]
        self.pack_tile: Code | None = write_packing(module, isa, format_)
        self._format = format_
        self._round = activations.write_rounding(module, isa, format_)
        self._tiles = {
            count: write_tile(module, isa, format_, count) for count in range(1, isa.tile[1] + 1)
        }

    def row_size(self, weights: Struct) -> Value:
        return weights.ne[0] // self._format.block * sum(self._format.units)

    def round(self, claim: Struct, floats: Value, records: Value, num_blocks: Value) -> None:
        self._round(floats, records, num_blocks)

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
        num_blocks = weights.ne[0] // self._format.block
        for count in code.cases(tokens[1], self._tiles):
            self._tiles[count](rows[0], num_blocks, tokens[0], results, *prefetch)


class General:
    """For rows that end inside a block. It makes the calls of a plain step, whatever the batch."""

    num_rows, max_tokens = 16, 8
    pack_tile: Code | None = None

    def row_size(self, weights: Struct) -> Value:
        return weights.nb[1]

    def round(self, claim: Struct, floats: Value, records: Value, num_blocks: Value) -> None:
        claim.round.call(VOID, floats, records, num_blocks * claim.block)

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
