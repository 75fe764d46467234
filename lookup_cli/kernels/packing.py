"""Interleaving the rows of each tile, as formats.py reads them."""

from itertools import accumulate

from llvmlite import ir

from lookup_cli.kernels.code import Code, Module
from lookup_cli.kernels.formats import Codes, Format
from lookup_cli.kernels.isa import InstructionSet
from lookup_cli.kernels.values import I64, POINTER


def write_packing(module: Module, isa: InstructionSet, format_: Format) -> None:
    """pack(rows, bytes in a row, number of rows, packed). A last tile's spare rows stay as is."""
    code = Code(module, "pack", [POINTER, I64, I64, POINTER])
    rows, row_size, num_rows, packed = code.args
    tile_rows, block_size = isa.tile[0] * isa.lanes, sum(format_.units)
    repacked = format_.repacked if isinstance(format_, Codes) else {}
    for first in code.range(0, num_rows, tile_rows):
        for start in code.range(0, row_size, block_size):
            block = packed + first * row_size + start * tile_rows
            for row in code.range(0, (num_rows - first).at_most(tile_rows)):
                source = rows + (first + row) * row_size + start
                (source + tile_rows * row_size).prefetch()
                for offset, size in zip(
                    accumulate((0, *format_.units)), format_.units, strict=False
                ):
                    unit = (source + offset).load(ir.IntType(8 * size))
                    unit = repacked[offset](unit) if offset in repacked else unit
                    (block + row * size + offset * tile_rows).store(unit)
    code.finish()
