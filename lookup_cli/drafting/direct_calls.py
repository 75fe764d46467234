"""Calling a kernel without numba's look at its arguments, which can cost more than its work."""

from collections.abc import Callable
from typing import Any

import numba


def direct(kernel: Any, *example: object) -> Callable[..., Any]:
    """Return the kernel as compiled for these arguments. Later ones must have the same types."""
    compiled: Callable[..., Any] = kernel.compile(tuple(map(numba.typeof, example)))
    return compiled
