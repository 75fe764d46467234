"""What LLVM makes of the Arm kernels. Their arithmetic is simulated in the other kernel tests."""

import pytest

from lookup_cli.kernels.attention.cache_rows import Head
from lookup_cli.kernels.attention.cell_blocks import CellBlocks
from lookup_cli.kernels.matmul.formats import FORMATS
from lookup_cli.kernels.matmul.tiles import write_tile
from lookup_cli.kernels.matmul.weight_blocks import Codes
from tests.rig.arm_listings import functions, instructions, loop_of, spills


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.sweep
def test_the_largest_tile_spills_nothing_and_multiplies_by_element(name):
    loop = loop_of(functions(write_tile, FORMATS[name], 8)["tile_8"])
    product, each = ("sdot", 4) if isinstance(FORMATS[name], Codes) else ("fmla", 1)
    by_element = [line for line in loop if product in line and line.endswith("]")]
    assert len(by_element) >= 16 * FORMATS[name].block // each and not spills(loop)


@pytest.mark.parametrize("head", [Head(1, 128, 256, True), Head(8, 128, 136, True)], ids=str)
def test_attentions_products_spill_no_vector(head):
    for name, text in functions(CellBlocks, head, head).items():
        if name.startswith(("score", "mix")):
            lines = instructions(text)
            assert sum(line.endswith("]") and "smlal" in line for line in lines) >= 16
            assert not [line for line in spills(lines) if "\tq" in line], name
