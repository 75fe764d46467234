"""Turning the file's rows into packed tiles: while a model loads, or each time that they run."""

from collections.abc import Iterator
from itertools import accumulate

from llvmlite import ir

from lookup_cli.kernels.code import Code, Module
from lookup_cli.kernels.isa import InstructionSet
from lookup_cli.kernels.prefetching import spread_prefetches
from lookup_cli.kernels.values import I64, POINTER, Value
from lookup_cli.kernels.weight_blocks import Block, FileBlock, Format, Recoding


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
