"""Exponentials from plain arithmetic, so that every instruction set gives the same bits."""

import math
from collections.abc import Sequence

from lookup_cli.kernels.values import F32, I32, Value

LOG2_E = math.log2(math.e)
# Taylor's series for 2**x. From -0.5 to 0.5 it is off by less than a float's last two bits.
_TERMS = [math.log(2) ** n / math.factorial(n) for n in range(7)]
# A fit over the same range, which is off by 3e-6 at most.
QUICK_TERMS = [0.99999919, 0.693121947, 0.240249822, 0.0559172065, 0.00956052956]
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest whole number in a float's lowest bits.


def power_of_two(
    exponent: Value, *, times_two_to: int = 0, terms: Sequence[float] = _TERMS
) -> Value:
    """The exponent must be at most 60. One below -100 counts as that."""
    exponent = exponent.at_least(-100)
    shifted = exponent + _ROUNDER
    fraction, result = exponent - (shifted - _ROUNDER), exponent.like(terms[-1] * 2**times_two_to)
    for term in reversed(terms[:-1]):
        result = result.fma(fraction, term * 2**times_two_to)
    return (result.view(I32) + (shifted.view(I32) << 23)).view(F32)


def tanh(x: Value) -> Value:
    power = power_of_two((x * (2 * LOG2_E)).at_most(60))
    return (power - 1) / (power + 1)
