"""The two ways to multiply rows with tokens: our packed tiles, and ggml's own dot products."""

import ctypes
from collections.abc import Iterator
from ctypes import c_int64, c_void_p
from itertools import accumulate
from typing import Protocol

from llvmlite import ir

from lookup_cli.kernels.ggml.hook import CLAIM_FIELDS
from lookup_cli.kernels.ir.code import Code, Module
from lookup_cli.kernels.ir.isa import InstructionSet
from lookup_cli.kernels.ir.prefetching import spread_prefetches
from lookup_cli.kernels.ir.values import F32, I32, I64, POINTER, VOID, Array, Struct, Value
from lookup_cli.kernels.matmul import activations
from lookup_cli.kernels.matmul.tiles import write_tile
from lookup_cli.kernels.matmul.weight_blocks import Block, FileBlock, Format, Recoding


def recoding_of(format_: Format) -> Recoding:
    def moved(block: FileBlock) -> Iterator[Value]:
        for offset, size in zip(accumulate((0, *format_.units)), format_.units, strict=False):
            yield block.read(offset, ir.IntType(8 * size))

    return format_.recoding or Recoding(sum(format_.units), moved)


def write_packing(module: Module, isa: InstructionSet, format_: Format) -> Code:
    """Write two functions, and return the first. `size` is a row's number of packed blocks.

    pack_tile(rows, stride, number of rows, size, tile, ahead, pace) prefetches as a tile does.
    pack(rows, stride, number of rows, size, tiles)
    """
    pack_tile = _write_tile_packing(module, isa, format_)
    code = Code(module, "pack", [POINTER, I64, I64, I64, POINTER])
    rows, stride, num_rows, num_blocks, tiles = code.args
    for first in code.range(0, num_rows, isa.tile_rows):
        source, tile = rows + first * stride, tiles + first * num_blocks * sum(format_.units)
        ahead = source + isa.tile_rows * stride
        pack_tile(source, stride, num_rows - first, num_blocks, tile, ahead, code.integer(64))
    code.finish()
    return pack_tile


def _write_tile_packing(module: Module, isa: InstructionSet, format_: Format) -> Code:
    code = Code(module, "pack_tile", [POINTER, I64, I64, I64, POINTER, POINTER, I64])
    rows, stride, num_rows, num_blocks, tile, ahead, pace = code.args
    recoding, next_ahead = recoding_of(format_), code.variable(ahead)
    sizes, num_read = format_.units * recoding.num_blocks, recoding.size * isa.lanes
    for part in code.range(0, isa.tile[0]):
        # The last row stands in for those that a matrix lacks.
        numbers = [(part * isa.lanes + lane).at_most(num_rows - 1) for lane in range(isa.lanes)]
        starts, source = [number * stride for number in numbers], code.variable(rows)
        for number in code.range(0, num_blocks, recoding.num_blocks):
            first = source.value.pinned()  # Or LLVM would keep a pointer for each row.
            block = FileBlock(code, isa, [first + start for start in starts], recoding.size)
            packed = Block(isa, tile + number * (sum(format_.units) * isa.tile_rows), part)
            prefetches = spread_prefetches(next_ahead.value, pace, num_read, len(sizes))
            units = zip(accumulate((0, *sizes)), sizes, recoding.units(block), strict=False)
            for (offset, size, unit), _ in zip(units, prefetches, strict=True):
                packed.place(offset, size).store(unit)
            source.value = first + recoding.size
            next_ahead.value += pace * num_read >> 6
    return code.finish()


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
