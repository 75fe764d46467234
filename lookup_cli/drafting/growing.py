"""Arrays that grow at their end."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def with_room(array: NDArray[Any], size: int) -> NDArray[Any]:
    """Return `array`, or a copy padded with zeros, so that it has at least `size` rows."""
    if size <= len(array):
        return array
    larger = np.zeros((max(size, 2 * len(array)), *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger
