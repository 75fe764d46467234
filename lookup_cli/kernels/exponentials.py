"""Exponentials from plain arithmetic, so that every instruction set gives the same bits."""

import math

from lookup_cli.kernels.values import F32, I32, Value

LOG2_E = math.log2(math.e)
# Taylor's series for 2**x. From -0.5 to 0.5 it is off by less than a float's last two bits.
_TERMS = [math.log(2) ** n / math.factorial(n) for n in range(7)]


def power_of_two(exponent: Value, *, times_two_to: int = 0) -> Value:
    """The exponent must be at most 60. One below -60 counts as that."""
    exponent = exponent.at_least(-60)
    whole = exponent.nearest()
    fraction, result = exponent - whole, exponent.like(_TERMS[-1] * 2**times_two_to)
    for term in reversed(_TERMS[:-1]):
        result = result.fma(fraction, term * 2**times_two_to)
    return (result.view(I32) + (whole.to(I32) << 23)).view(F32)


def tanh(x: Value) -> Value:
    power = power_of_two((x * (2 * LOG2_E)).at_most(60))
    return (power - 1) / (power + 1)
