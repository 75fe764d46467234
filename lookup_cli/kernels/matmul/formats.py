"""The weight types. An entry says where a packed block keeps each number."""

from collections.abc import Callable, Iterator

from lookup_cli.kernels.ir.values import F16, F32, I8, I16, I32, Value
from lookup_cli.kernels.matmul.grid_formats import GRID_FORMATS
from lookup_cli.kernels.matmul.weight_blocks import (
    Block,
    Byte,
    Codes,
    FileBlock,
    Floats,
    Format,
    Recoding,
    once_a_block,
    words,
)

_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# FP4's values, doubled, and raised by 12.
_FP4_CODES = [12 + sign * value for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12)]


def _half(offset: int) -> Callable[[Block], Value]:
    return lambda block: block.half(offset)


def _nibbles(block: Block, start: int, i: int) -> Value:
    """Sixteen bytes, whose low halves are the first 16 of 32 weights."""
    return block.bits(start + 4 * (i % 4), i // 4 % 2 * 4, 4)


def _with_fifth_bits(start: int) -> Recoding:
    """Bit 4i + j of the word at `start` moves to bit i of byte j, for `Block.bits` to reach."""

    def units(block: FileBlock) -> Iterator[Value]:
        yield from (block.read(offset, I16) for offset in range(0, start, 2))
        word = block.read(start)
        for distance, mask in ((3, 0x0A0A0A0A), (6, 0x00CC00CC), (12, 0xF0F0), (8, 0xFF00)):
            swapped = (word >> distance ^ word) & mask
            word ^= swapped | swapped << distance
        yield word
        yield from (block.read(start + 4 * n) for n in range(1, 5))

    return Recoding(start + 20, units)


def _k_nibbles(block: Block, start: int, i: int) -> Value:
    return block.bits(start + 32 * (i // 16) + 4 * (i % 8), i // 8 % 2 * 4, 4)


def _k_pairs(block: Block, start: int, i: int, to: int = 0) -> Value:
    return block.bits(start + 32 * (i // 32) + 4 * (i % 8), i // 8 % 4 * 2, 2, to)


def _k_sixes(which: int) -> Callable[[Block, int], Byte]:
    """Twelve bytes hold eight scales (0) and eight mins (1), of six bits each."""

    def read(block: Block, group: int) -> Byte:
        start = 4 + 4 * which
        if group < 4:
            return block.bits(start, 0, 6), group
        return block.bits(12, 4 * which, 4) | block.bits(start, 6, 2, to=4), group % 4

    return read


def _less_32(word: Value) -> Value:
    return (word.view(I8) - 32).view(I32)


def _q3_scale(block: Block, group: int) -> Byte:
    low = block.bits(96 + group // 4 % 2 * 4, group // 8 * 4, 4)
    return _less_32(low | block.bits(104, group // 4 * 2, 2, to=4)), group % 4


def _q6_codes(block: Block, i: int) -> Value:
    low = block.bits(64 * (i // 32) + 4 * (i % 16), i // 16 % 2 * 4, 4)
    return low | _k_pairs(block, 128, i, to=4)


def _iq4_scale(block: Block, group: int) -> Byte:
    high = block.read(2, I16).to(I32, signed=False) >> 2 * group & 3
    return (block.read(4) >> 4 * group & 15 | high << 4) - 32, 0


def _halved_power_of_two(block: Block) -> Value:
    exponent = block.read(0, I8).to(I32, signed=False)
    subnormal = exponent.like(1 << 21) << (exponent & 1)
    return (exponent < 2).choose(subnormal, exponent - 1 << 23).view(F32)


def _e4m3(block: Block, offset: int) -> Value:
    """As a half, its exponent is 8 too low. That holds for subnormals too."""
    return (block.read(offset, I8).to(I16) << 7 & ~0x4000).view(F16).to(F32) * 256


def _nvfp4_units(block: FileBlock) -> Iterator[Value]:
    """Each 16 weights have a float of their own, so they become a block of their own."""
    scales = block.read(0).view(I8)
    scales = scales.equals(0x7F).choose(scales.like(0), scales & 0x7F).view(I32)  # As ggml does.
    for n in range(4):
        yield from ((scales >> 8 * n).to(I8), block.read(4 + 8 * n), block.read(8 + 8 * n))


def _fields_first(count: int, width: int) -> list[int]:
    """The order of `count` weights of `width` bits, when a word gives one from each byte."""
    each = 8 // width
    return [at - at % (4 * each) + at % 4 * each + at // 4 % each for at in range(count)]


@once_a_block
def _base_3_fractions(block: Block, i: int) -> Value:
    """A byte is a fraction of five digits in base 3. Tripling it brings the next digit to the top.

    It is kept 128 too low, for signed comparisons. Tripling keeps that, since it wraps.
    """
    if i % 5 == 0:
        return block.read(i // 5 * 4).view(I8) ^ -128
    earlier = _base_3_fractions(block, i - 1)
    return earlier + earlier + earlier


def _base_3_digits(block: Block, i: int) -> Value:
    fractions = _base_3_fractions(block, i)
    return (-((fractions > -43).to(I8) + (fractions > 42).to(I8))).view(I32)


# The file has three runs of 32, 16 and 4 bytes. Each digit of a run holds as many weights.
_BASE_3_ORDER = [
    first + digit * length + word + byte
    for first, length, num_digits in ((0, 32, 5), (160, 16, 5), (240, 4, 4))
    for word in range(0, length, 4)
    for digit in range(num_digits)
    for byte in range(4)
]

# fmt: off
FORMATS: dict[str, Format] = {
    "F32": Floats(0, 4, lambda b, at: b.read(at).view(F32)),
    "F16": Floats(1, 2, Block.half),
    "BF16": Floats(30, 2, lambda b, at: (b.read(at, I16).to(I32, signed=False) << 16).view(F32)),
    "F8_E4M3": Floats(43, 1, _e4m3),
    "Q8_0": Codes(
        8, 32, (2, *words(8)), lambda b, i: b.read(2 + 4 * i), _half(0), largest=128, zero=128,
    ),
    "Q4_0": Codes(
        2, 32, (2, *words(4)), lambda b, i: _nibbles(b, 2, i), _half(0), largest=8, zero=8,
    ),
    "Q4_1": Codes(
        3, 32, (2, 2, *words(4)), lambda b, i: _nibbles(b, 4, i), _half(0), largest=15,
        min_factor=lambda b: -b.half(2),
    ),
    "Q5_0": Codes(
        6, 32, (2, *words(5)), lambda b, i: _nibbles(b, 6, i) | b.bits(2, i, 1, to=4), _half(0),
        largest=16, zero=16, recoding=_with_fifth_bits(2),
    ),
    "Q5_1": Codes(
        7, 32, (2, 2, *words(5)), lambda b, i: _nibbles(b, 8, i) | b.bits(4, i, 1, to=4), _half(0),
        largest=31, min_factor=lambda b: -b.half(2), recoding=_with_fifth_bits(4),
    ),
    "IQ4_NL": Codes(
        20, 32, (2, *words(4)), lambda b, i: b.isa.look_up(_IQ4_VALUES, _nibbles(b, 2, i)),
        _half(0), largest=127, zero=128,
    ),
    "MXFP4": Codes(
        39, 32, (1, *words(4)),
        lambda b, i: b.isa.look_up(_FP4_CODES, _nibbles(b, 1, i)),
        _halved_power_of_two, largest=12, zero=12,
    ),
    "NVFP4": Codes(
        40, 16, (1, *words(2)),
        lambda b, i: b.isa.look_up(_FP4_CODES, b.bits(1 + i % 2 * 4, i // 2 * 4, 4)),
        lambda b: _e4m3(b, 0) * 0.5, largest=12, zero=12, group=16,
        recoding=Recoding(36, _nvfp4_units, num_blocks=4),
    ),
    "Q1_0": Codes(
        41, 128, (2, *words(4)), lambda b, i: b.bits(2 + i // 8 * 4, i % 8, 1, to=1), _half(0),
        largest=1, zero=1, group=64, order=_fields_first(128, 1),
    ),
    "Q2_0": Codes(
        42, 64, (2, *words(4)), lambda b, i: b.bits(2 + i // 4 * 4, i % 4 * 2, 2), _half(0),
        largest=2, zero=1, order=_fields_first(64, 2),
    ),
    "TQ1_0": Codes(
        34, 256, (*words(13), 2), _base_3_digits, _half(52), largest=1, zero=1, group=64,
        order=_BASE_3_ORDER,
    ),
    "TQ2_0": Codes(
        35, 256, (*words(16), 2), lambda b, i: _k_pairs(b, 0, i), _half(64), largest=2, zero=1,
        group=64,
    ),
    "Q2_K": Codes(
        10, 256, (*words(20), 2, 2), lambda b, i: _k_pairs(b, 16, i), _half(80), largest=3,
        group=16, scale=lambda b, g: (b.bits(g // 4 * 4, 0, 4), g % 4),
        min=lambda b, g: (b.bits(g // 4 * 4, 4, 4), g % 4), min_factor=_half(82),
    ),
    "Q3_K": Codes(
        11, 256, (*words(27), 2),
        lambda b, i: _k_pairs(b, 32, i) | b.bits(4 * (i % 8), i // 8, 1, to=2),
        _half(108), largest=4, zero=4, group=16, scale=_q3_scale,
    ),
    "Q4_K": Codes(
        12, 256, (2, 2, *words(35)), lambda b, i: _k_nibbles(b, 16, i), _half(0), largest=15,
        scale=_k_sixes(0), min=_k_sixes(1), min_factor=_half(2),
    ),
    "Q5_K": Codes(
        13, 256, (2, 2, *words(43)),
        lambda b, i: _k_nibbles(b, 48, i) | b.bits(16 + 4 * (i % 8), i // 8, 1, to=4),
        _half(0), largest=31, scale=_k_sixes(0), min=_k_sixes(1), min_factor=_half(2),
    ),
    "Q6_K": Codes(
        14, 256, (*words(52), 2), _q6_codes, _half(208), largest=32, zero=32,
        group=16, scale=lambda b, g: (b.read(192 + g // 4 * 4), g % 4),
    ),
    "IQ4_XS": Codes(
        23, 256, (2, 2, *words(33)),
        lambda b, i: b.isa.look_up(_IQ4_VALUES, _nibbles(b, 8 + 16 * (i // 8), i)),
        _half(0), largest=127, zero=128, scale=_iq4_scale,
    ),
    **GRID_FORMATS,
}
# fmt: on
