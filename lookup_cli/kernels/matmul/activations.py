"""Rounding a token's activations to bytes, in the blocks of the weights that they will meet.

A block's record is its bytes, the float that they are multiples of, and the sums of each group
that a weight type needs for its zero or its mins.
"""

from lookup_cli.kernels.ir.code import Code, Module
from lookup_cli.kernels.ir.isa import InstructionSet
from lookup_cli.kernels.ir.values import F32, I8, I16, I32, I64, POINTER, Value, vector
from lookup_cli.kernels.matmul.weight_blocks import Codes, Floats, Format

LARGEST = 127
LOW_BITS = 7  # Of a group's sum, where it is kept as two bytes.
# Adding a whole number of up to 22 bits to this float's bits adds it to the float, exactly.
FLOAT_BASE, _FLOAT_BASE_BITS = 1.5 * 2**23, 0x4B400000
_TINY = 1e-30  # Below this a block counts as zeros, since its inverse could overflow.


def record_size(format_: Format, isa: InstructionSet) -> int:
    if isinstance(format_, Floats):
        return 4 * format_.block
    if isa.by_element and format_.num_groups == 1:
        return start_offset(format_) + 4 * isa.lanes
    return start_offset(format_)


def sums_offset(format_: Codes) -> int:
    return format_.block + 4


def start_offset(format_: Codes) -> int:
    """Of the vector that the sums start from, in the records that have one."""
    return sums_offset(format_) + (2 if format_.min else 4) * format_.num_groups


def half_group_limit(format_: Codes) -> int | None:
    """Return the most that the sizes of half a group's activations may sum to, if that can bind.

    Without VNNI, half of a group's products are summed in 16 bits. With the large codes of IQ2 and
    IQ3_XXS, that would overflow if nearly all its activations were as large as the block's largest.
    Real ones hardly ever are. Such a block gets a coarser step, on every instruction set.
    """
    count, room = format_.group // 2, 32767 // format_.largest
    if not format_.has_zero or count * LARGEST <= room:
        return None
    return room - count // 2 - 1  # Rounding adds up to a half to each.


def write_rounding(module: Module, isa: InstructionSet, format_: Format) -> Code:
    """round(floats, records, number of blocks)"""
    code = Code(module, "round", [POINTER, POINTER, I64])
    floats, records, num_blocks = code.args
    for block in code.range(0, num_blocks):
        source, record = (
            floats + block * (4 * format_.block),
            records + block * record_size(format_, isa),
        )
        if isinstance(format_, Floats):
            record.store(source.load(vector(F32, format_.block)))
        else:
            _round_block(code, isa, format_, source, record)
    return code.finish()


def _round_block(
    code: Code, isa: InstructionSet, format_: Codes, source: Value, record: Value
) -> None:
    size = format_.group
    starts = range(0, format_.block, size)
    if format_.order:
        floats = source.load(vector(F32, format_.block))
        groups = [floats.shuffled(format_.order[at : at + size]) for at in starts]
    else:
        groups = [(source + 4 * at).load(vector(F32, size)) for at in starts]
    # As whole numbers, magnitudes keep their order, and a NaN wins.
    top = code.constant(vector(I32, size), 0)
    for group in groups:
        top = top.at_least(group.view(I32) & 0x7FFFFFFF)
    top = top.reduced("smax")
    if limit := half_group_limit(format_):
        top = top.at_least((_largest_half_group(groups) * (LARGEST / limit)).view(I32))
    top = top.view(F32)
    inverse = (top > _TINY).choose(top.like(LARGEST) / top, 0)
    (record + format_.block).store(top / LARGEST)
    write_sums = _sums_for_element_tiles if isa.by_element else _sums_for_tiles
    for number, group in enumerate(groups):
        whole = (group * inverse).nearest().to(I32)
        (record + size * number).store(whole.to(I8))
        write_sums(isa, format_, record, number, whole)


def _largest_half_group(groups: list[Value]) -> Value:
    top = groups[0].zeros(vector(I32, 2))
    for group in groups:
        sizes = (group.view(I32) & 0x7FFFFFFF).view(F32)
        while (half := sizes.type.count // 2) >= 4:
            sizes = sizes.shuffled(range(half)) + sizes.shuffled(range(half, 2 * half))
        top = top.at_least((sizes.shuffled((0, 2)) + sizes.shuffled((1, 3))).view(I32))
    return top.reduced("smax").view(F32)


def _sums_for_tiles(
    isa: InstructionSet, format_: Codes, record: Value, number: int, whole: Value
) -> None:
    """Write what tiles.py needs of one group, whose rounded activations are `whole`."""
    sums = record + sums_offset(format_)
    if format_.min:
        (sums + 2 * number).store(whole.reduced("add").to(I16))
    elif format_.min_factor:
        sums.store(whole.reduced("add").to(F32))
    elif isa.has_byte_dots:
        (sums + 4 * number).store(whole.reduced("add") * -format_.offset(isa))
    elif not format_.is_signed:
        # Without VNNI, the first two of every four products are summed apart from the last two.
        for half in range(2):
            part = whole.shuffled([at for at in range(format_.group) if at // 2 % 2 == half])
            (sums + 4 * number + 2 * half).store((part.reduced("add") * -format_.zero).to(I16))


def _sums_for_element_tiles(
    isa: InstructionSet, format_: Codes, record: Value, number: int, whole: Value
) -> None:
    """Likewise for tiles.py, which itself takes the zero off a type with many groups."""
    sums, total = record + sums_offset(format_), whole.reduced("add")
    if format_.num_groups == 1:
        start = total * -format_.offset(isa) + _FLOAT_BASE_BITS
        (record + start_offset(format_)).store(start.splat(isa.lanes))
    if format_.min:
        (sums + number).store(total.signed_shift(LOW_BITS).to(I8))
        (sums + format_.num_groups + number).store((total & 2**LOW_BITS - 1).to(I8))
    elif format_.min_factor:
        sums.store(total.to(F32))
