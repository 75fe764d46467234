"""Calling a kernel without numba's type dispatch, which can cost more than the kernel's work."""

from collections.abc import Callable
from typing import Any

import numba


def direct(kernel: Any, *example: object) -> Callable[..., Any]:
    """Return the kernel as compiled for these arguments. Later calls must pass the same types."""
    compiled: Callable[..., Any] = kernel.compile(tuple(map(numba.typeof, example)))
    return compiled
