"""IQ1, IQ2 and IQ3, whose files hold the numbers of points in a grid.

Looking a point up costs far more than multiplying with it. So packing looks each up, and writes its
weights as small codes, which takes more room and rounds nothing.

Points are handled as *nibble words*: eight codes, with weight j in the low half of byte j, and
weight j + 4 in the high half.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from operator import or_

import numpy as np

from lookup_cli.kernels.ir.values import I8, I16, I32, I64, Array, Value, vector
from lookup_cli.kernels.matmul.weight_blocks import (
    Block,
    Byte,
    Codes,
    FileBlock,
    Recoding,
    once_a_block,
    words,
)

_NIBBLES = 0x11111111
_IQ2_SIZES = (8, 25, 43, 0) * 2  # Bit 2 of a code belongs to another weight.
_IQ2_BITS = (0, 1, 3)  # The bits of a code that count: two of size, and the sign.
_PARITY = [-128 * (number.bit_count() % 2) for number in range(16)]

# The numbers of four points: a word of their low bytes, and any word of their high bytes.
Numbers = tuple[Value, Value | None]
# Yields a block's 32 nibble words.
Points = Callable[[FileBlock], Iterator[Value]]


@functools.cache
def _grid(name: str) -> bytes:
    """Return each point as a nibble word. A code is the weight's rank among the grid's values."""
    from gguf import quants

    kind = getattr(quants, name)
    kind.init_grid()
    points = kind.grid[0, 0]
    ranks = np.searchsorted(np.unique(points), points)
    places = np.arange(points.shape[1])
    return bytes((ranks << places % 4 * 8 + places // 4 * 4).sum(axis=1).astype("<u4").tobytes())


def _look_up(block: FileBlock, grid: str, numbers: Iterable[Numbers]) -> Iterator[Value]:
    """Yield the point for each number.

    The numbers pass through memory, and each lane loads its own point. That takes half as long as a
    gather instruction on Zen 3. All are stored first, since a load waits for a recent store.
    """
    code, lanes, all_numbers = block.code, block.isa.lanes, list(numbers)
    size = 1 if all_numbers[0][1] is None else 2
    # Within each 128 bits, as the processor's shuffles go, four lanes' numbers come together.
    order = [
        (point, lane)
        for first in range(0, 4, 4 // size)
        for four in range(0, lanes, 4)
        for point in range(first, first + 4 // size)
        for lane in range(four, four + 4)
    ]
    places = [4 * (lane + lanes * byte) + point for point, lane in order for byte in range(size)]
    room = code.stack(len(places) * len(all_numbers))
    for n, (low, high) in enumerate(all_numbers):
        both = low.view(I8).shuffled(places, None if high is None else high.view(I8))
        (room + n * len(places)).store(both)
    table, room = Array(code.table(grid, _grid(grid)), I32), room.pinned()
    for start, point in itertools.product(range(len(all_numbers)), range(4)):
        found = code.constant(vector(I32, lanes), 0)
        for lane in range(lanes):
            offset = start * len(places) + size * order.index((point, lane))
            if offset % 4 == 0:  # Loads are scarce, so each brings several numbers.
                word = (room + offset).load(I32).to(I64, signed=False).pinned()
            elif offset % 4 == 2:
                word = (word >> 16).pinned()
            number = word >> offset % 2 * 8
            number = number & 256**size - 1 if offset % 4 + size < 4 else number
            found = found.with_element(lane, table[number])
        yield found.pinned()


def _in_pairs(halves: Iterator[Value], shift: int) -> Iterator[Value]:
    return (low | high << shift for low, high in zip(halves, halves, strict=True))


def _to_bytes(word: Value, first: int, width: int) -> Value:
    """Give each byte one of the four fields of `width` bits that start at bit `first`."""
    word = word >> first if first else word
    if width == 1:
        return (word & 15) * 0x204081 & 0x01010101
    two, one = (1 << 2 * width) - 1, ((1 << width) - 1) * 0x10001
    word = word & two | word << 16 - 2 * width & two << 16
    return word & one | word << 8 - width & one << 8


def _with_eighth_sign(block: FileBlock, sevens: Value) -> Value:
    """Where the file has seven signs, the eighth makes the number of minuses even."""
    return sevens | block.isa.look_up(_PARITY, (sevens ^ sevens >> 4) & 0x0F0F0F0F)


def _signed(points: Iterator[Value], all_signs: Iterable[Value]) -> Iterator[Value]:
    """Put the eight signs in each byte into the top bits of one point's nibbles."""
    for signs in all_signs:
        for byte in range(4):
            own = signs.view(I8).shuffled(
                [at // 4 * 4 + byte for at in range(4 * signs.type.count)]
            )
            # Each nibble keeps its own sign, and the addition carries that up to its top bit.
            yield next(points) | (own.view(I32) & 0x88442211) + 0x00446677 & 8 * _NIBBLES


def _top_nibbles(group_words: Sequence[Value]) -> Value:
    return reduce(or_, (word >> 28 << 4 * group for group, word in enumerate(group_words)))


def _odd_scale(start: int) -> Callable[[Block, int], Byte]:
    """The scale is 2s + 1, for the group's nibble s."""
    return lambda block, group: (_odd(block.read(start + group // 8 * 4), group % 8 * 4, 4), 0)


def _odd(word: Value, first: int, width: int) -> Value:
    doubled = word >> first - 1 if first else word << 1
    return doubled & (2 << width) - 2 | 1


def _signed_values(sizes: Sequence[int]) -> list[int]:
    return [max(sizes) + sign * size for sign in (1, -1) for size in sizes]


def _iq3(
    type_id: int,
    size: int,
    points: Points,
    scales: Callable[[FileBlock], Value],
    sizes: Sequence[int],
    unit: float,
) -> Codes:
    """A weight is one of 16 values, and takes a nibble."""

    def units(block: FileBlock) -> Iterator[Value]:
        yield from (block.read(0, I16), scales(block))
        yield from points(block)

    def codes(block: Block, i: int) -> Value:
        return block.isa.look_up(_signed_values(sizes), block.bits(6 + i // 2 * 4, i % 2 * 4, 4))

    return Codes(
        type_id,
        256,
        (2, *words(33)),
        codes,
        lambda block: block.half(0) * unit,
        largest=max(sizes),
        zero=max(sizes),
        scale=_odd_scale(2),
        recoding=Recoding(size, units),
    )


def _iq3_xxs(block: FileBlock) -> Iterator[Value]:
    halves = _look_up(block, "IQ3_XXS", ((block.read(2 + 4 * n), None) for n in range(16)))
    sevens = (_to_bytes(block.read(66 + 4 * n), 0, 7) for n in range(8))
    return _signed(_in_pairs(halves, 4), (_with_eighth_sign(block, word) for word in sevens))


def _iq3_s(block: FileBlock) -> Iterator[Value]:
    numbers = (
        (block.read(2 + 4 * n), _to_bytes(block.read(66 + n // 8 * 4), n % 8 * 4, 1))
        for n in range(16)
    )
    points = _in_pairs(_look_up(block, "IQ3_S", numbers), 4)
    return _signed(points, (block.read(74 + 4 * n) for n in range(8)))


def _iq2(
    type_id: int, size: int, points: Points, scales: Callable[[FileBlock], list[Value]], group: int
) -> Codes:
    """A weight is one of 6 values, and takes three bits.

    Of each four nibble words, three are stored. Their unused bits hold the fourth.
    """
    num_scale_words = 32 // group
    start = 2 + 4 * num_scale_words

    def units(block: FileBlock) -> Iterator[Value]:
        yield from (block.read(0, I16), *scales(block))
        found = points(block)
        for _ in range(8):
            *stored, fourth = itertools.islice(found, 4)
            for word, bit in zip(stored, _IQ2_BITS, strict=True):
                yield word | _moved(fourth, bit, 2)

    @once_a_block
    def fourth(block: Block, number: int) -> Value:
        stored = (block.read(start + 12 * number + 4 * n) for n in range(3))
        return reduce(or_, map(_moved, stored, (2, 2, 2), _IQ2_BITS))

    def codes(block: Block, i: int) -> Value:
        number, n = divmod(i // 2, 4)
        word = fourth(block, number) if n == 3 else block.read(start + 12 * number + 4 * n)
        return block.isa.look_up(_signed_values(_IQ2_SIZES), block.bits_of(word, i % 2 * 4, 4))

    return Codes(
        type_id,
        256,
        (2, *words(num_scale_words + 24)),
        codes,
        lambda block: block.half(0) * 0.125,
        largest=43,
        zero=43,
        group=group,
        scale=_odd_scale(2),
        recoding=Recoding(size, units),
    )


def _moved(word: Value, old: int, new: int) -> Value:
    """Move one bit of each nibble, and clear the others."""
    return (word << new - old if new > old else word >> old - new) & _NIBBLES << new


def _iq2_xxs(block: FileBlock) -> Iterator[Value]:
    points = _look_up(block, "IQ2_XXS", ((block.read(2 + 8 * n), None) for n in range(8)))
    sevens = (_to_bytes(block.read(6 + 8 * n), 0, 7) for n in range(8))
    return _signed(points, (_with_eighth_sign(block, word) for word in sevens))


def _iq2_xs(block: FileBlock) -> Iterator[Value]:
    """Each 16 bits have a number of nine bits, and seven signs."""
    count = 4 * block.isa.lanes
    evens = [at // 4 * 4 + at % 2 * 2 + at // 2 % 2 * count for at in range(count)]
    pairs = [[block.read(2 + 8 * n + at).view(I8) for at in (0, 4)] for n in range(8)]
    lows, highs = (
        [one.shuffled([at + byte for at in evens], other).view(I32) for one, other in pairs]
        for byte in (0, 1)
    )
    points = _look_up(
        block, "IQ2_XS", zip(lows, (high & 0x01010101 for high in highs), strict=True)
    )
    return _signed(points, (_with_eighth_sign(block, high >> 1 & 0x7F7F7F7F) for high in highs))


def _iq2_s(block: FileBlock) -> Iterator[Value]:
    numbers = (
        (block.read(2 + 4 * n), _to_bytes(block.read(66 + n // 4 * 4), n % 4 * 8, 2))
        for n in range(8)
    )
    return _signed(_look_up(block, "IQ2_S", numbers), (block.read(34 + 4 * n) for n in range(8)))


def _iq1(
    type_id: int,
    size: int,
    header: Callable[[FileBlock], list[Value]],
    points: Points,
    scale: Callable[[Block, int], Byte],
    shift_bit: Callable[[int], int],
    group: int,
) -> Codes:
    """A weight is -1, 0 or 1, and takes two bits. Each eight are shifted by an eighth either way.

    The `header` starts with the factor, and ends with a word in which `shift_bit` of the eight's
    number is set for a shift down.
    """
    start = 6 if group == 32 else 14

    def units(block: FileBlock) -> Iterator[Value]:
        yield from header(block)
        yield from _in_pairs(points(block), 2)

    @once_a_block
    def shift(block: Block, bit: int) -> Value:
        return ((block.read(start - 4) << 31 - bit).signed_shift(31) ^ -1) & 0x02020202

    def codes(block: Block, i: int) -> Value:
        eighths = block.bits(start + i // 4 * 4, i % 2 * 4 + i // 2 % 2 * 2, 2, to=3)
        return eighths | shift(block, shift_bit(i // 2))

    return Codes(
        type_id,
        256,
        (2, *words(start // 4 + 16)),
        codes,
        lambda block: block.half(0) * 0.125,
        largest=9,
        zero=9,
        group=group,
        scale=scale,
        recoding=Recoding(size, units),
    )


def _iq1_s_header(block: FileBlock) -> list[Value]:
    """Each group's nibble has three bits of scale, and its shift."""
    halves = [block.read(34 + group // 2 * 4) << (group + 1) % 2 * 16 for group in range(8)]
    return [block.read(0, I16), _top_nibbles(halves)]


def _iq1_s(block: FileBlock) -> Iterator[Value]:
    numbers = (
        (block.read(2 + 4 * n), _to_bytes(block.read(34 + n // 2 * 4), n % 2 * 16, 3))
        for n in range(8)
    )
    return _look_up(block, "IQ1_S", numbers)


def _iq1_m_header(block: FileBlock) -> list[Value]:
    """The factor's nibbles lie above the scales, and the shifts above the points' numbers."""
    scales = [block.read(48), block.read(52)]
    factor = _top_nibbles([word << shift for word in scales for shift in (16, 0)])
    shifts = reduce(or_, (_moved(block.read(32 + 4 * n), 3, n) for n in range(4)))
    return [factor.to(I16), *scales, shifts]


def _iq1_m(block: FileBlock) -> Iterator[Value]:
    numbers = (
        (block.read(4 * n), _to_bytes(block.read(32 + n // 2 * 4) & 7 * _NIBBLES, n % 2 * 16, 4))
        for n in range(8)
    )
    return _look_up(block, "IQ1_S", numbers)


# fmt: off
GRID_FORMATS = {
    "IQ3_XXS": _iq3(
        18, 98, _iq3_xxs, lambda b: _top_nibbles([b.read(66 + 4 * g) for g in range(8)]),
        sizes=(2, 6, 10, 14, 18, 22, 26, 31), unit=0.5,
    ),
    "IQ3_S": _iq3(21, 110, _iq3_s, lambda b: b.read(106), sizes=range(1, 16, 2), unit=1),
    "IQ2_XXS": _iq2(
        16, 66, _iq2_xxs, lambda b: [_top_nibbles([b.read(6 + 8 * g) for g in range(8)])], group=32,
    ),
    "IQ2_XS": _iq2(17, 74, _iq2_xs, lambda b: [b.read(66), b.read(70)], group=16),
    "IQ2_S": _iq2(22, 82, _iq2_s, lambda b: [b.read(74), b.read(78)], group=16),
    "IQ1_S": _iq1(
        19, 50, _iq1_s_header, _iq1_s, lambda b, g: (_odd(b.read(2), 4 * g, 3), 0),
        shift_bit=lambda eight: eight // 4 * 4 + 3, group=32,
    ),
    "IQ1_M": _iq1(
        29, 56, _iq1_m_header, _iq1_m,
        lambda b, g: (_odd(b.read(2 + g // 8 * 4), g // 4 % 2 * 16 + g % 4 * 3, 3), 0),
        shift_bit=lambda eight: eight % 8 * 4 + eight // 8, group=16,
    ),
}
# fmt: on
